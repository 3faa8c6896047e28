"""The one executor, which walks a rank's instructions and knows no schedule or feature by name."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from fullpipe.distributed.transport import Transport
from fullpipe.launch.watchdog import ACTIVITY, NOTE_PREFIX
from fullpipe.schedule import AwaitReceive, CommitUpdate, Event, Instruction, Message, Op, Receive, Send
from fullpipe.schedule.instructions import Transfer
from fullpipe.stages.work import Tensors, Work

RunNested = Callable[[Sequence[Instruction]], object]
# A handler takes an instruction, and a function that runs any instructions that are nested in that one.
Handler = Callable[[Any, RunNested], None]


class Executor:
    """Runs ops, messages and `CommitUpdate` itself, and passes any other instruction to the handler of its type."""

    def __init__(self, device: torch.device, transport: Transport, handlers: Mapping[type, Handler]) -> None:
        self._device = device
        self._transport = transport
        self._handlers = handlers
        self.timer = OpTimer(device)  # of the latest run
        # Tensors between their producer and their consumer. Two ops on one rank meet here, and nothing is sent.
        self.mailbox: dict[Message, Tensors] = {}

    def run(self, instructions: Sequence[Instruction], work: Work, commit: Callable[[], bool] | None = None) -> bool:
        """Runs the instructions, calling `commit` at `CommitUpdate`. Returns False if that asked for a rollback."""
        self.timer = OpTimer(self._device)
        return self._walk(instructions, work, commit)

    def _walk(self, instructions: Sequence[Instruction], work: Work, commit: Callable[[], bool] | None) -> bool:
        run_nested = partial(self._walk, work=work, commit=commit)
        for instruction in instructions:
            ACTIVITY.op = instruction
            try:
                if isinstance(instruction, Op):
                    started = self.timer.start()
                    self._compute(instruction, work)
                    self.timer.stop(instruction, started)
                elif isinstance(instruction, Transfer):
                    self._transfer(instruction, work)
                elif not isinstance(instruction, CommitUpdate):
                    self._handlers[type(instruction)](instruction, run_nested)
                elif commit and not commit() and instruction.on_rollback is not None:
                    self.run(instruction.on_rollback, work)
                    self.mailbox.clear()
                    return False
            except Exception as error:
                error.add_note(f"{NOTE_PREFIX}{instruction}")
                raise
        return True

    def _transfer(self, instruction: Transfer, work: Work) -> None:
        kind, message = type(instruction), instruction.message
        if kind is Send:
            self._transport.send(message, self.mailbox.pop(message), work.specs(message, sending=True))
        elif kind is Receive:
            self._transport.receive(message, work.specs(message, sending=False))
        elif kind is AwaitReceive:
            self.mailbox[message] = self._transport.await_receive(message)
        else:
            self._transport.free_send(message)

    def _compute(self, op: Op, work: Work) -> None:
        inputs, outputs = work.flow.messages_of(op)
        results = work.compute(op, list(map(self.mailbox.pop, inputs)))
        self.mailbox.update(zip(outputs, results, strict=False))  # at either end of the model nothing is handed on


class OpTimer:
    """A stopwatch for ops that starts when it is made. On a GPU it uses CUDA events, to avoid a host-device sync."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._origin = self._mark()
        self._spans: list[tuple[Op, Any, Any]] = []

    def start(self) -> tuple[Any, int]:
        """Marks the start of an op, and returns the token to pass to `stop`."""
        return self._mark(), len(self._spans)

    def stop(self, op: Op, started: tuple[Any, int]) -> None:
        """Marks the end of `op`. If the op that it is paired with ended meanwhile, it counts from that one's end."""
        start, num_spans = started
        self._spans.append((op, start if num_spans == len(self._spans) else self._spans[-1][2], self._mark()))

    def events(self) -> tuple[Event, ...]:
        """Returns each op's start and end in seconds. On a GPU this waits for the ops to finish."""
        return tuple(Event(op, self._seconds(start), self._seconds(end)) for op, start, end in self._spans)

    def _mark(self) -> Any:
        if not self._is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, mark: Any) -> float:
        if not self._is_cuda:
            return float(mark - self._origin)
        if not mark.query():
            mark.synchronize()
        return float(self._origin.elapsed_time(mark)) / 1000
