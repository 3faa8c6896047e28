"""The one executor, which walks a rank's instructions and knows no schedule or feature by name."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from fullpipe.distributed.transport import Transport
from fullpipe.launch.watchdog import ACTIVITY, NOTE_PREFIX, describe_op
from fullpipe.runtime.clock import OpTimer
from fullpipe.schedule import AwaitReceive, CommitUpdate, FreeSend, Instruction, Message, Op, Receive, Send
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
        transport, mailbox = self._transport, self.mailbox
        run_nested = partial(self._walk, work=work, commit=commit)
        for instruction in instructions:
            ACTIVITY.op = instruction
            try:
                match instruction:
                    case Op():
                        started = self.timer.start()
                        self._compute(instruction, work)
                        self.timer.stop(instruction, started)
                    case Send(message):
                        transport.send(message, mailbox.pop(message), work.specs(message, sending=True))
                    case Receive(message):
                        transport.receive(message, work.specs(message, sending=False))
                    case AwaitReceive(message):
                        mailbox[message] = transport.await_receive(message)
                    case FreeSend(message):
                        transport.free_send(message)
                    case CommitUpdate(on_rollback):
                        if commit and not commit() and on_rollback is not None:
                            self.run(on_rollback, work)
                            mailbox.clear()
                            return False
                    case _:
                        self._handlers[type(instruction)](instruction, run_nested)
            except Exception as error:
                error.add_note(NOTE_PREFIX + describe_op(instruction))
                raise
        return True

    def _compute(self, op: Op, work: Work) -> None:
        inputs, outputs = work.flow.messages_of(op)
        results = work.compute(op, list(map(self.mailbox.pop, inputs)))
        self.mailbox.update(zip(outputs, results, strict=False))  # at either end of the model nothing is handed on
