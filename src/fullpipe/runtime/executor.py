"""The one executor: it walks a rank's instructions and knows no schedule by name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.transport import Transport
from fullpipe.features.experts.overlap import together
from fullpipe.features.offload.activations import Offloader
from fullpipe.launch.watchdog import ACTIVITY, NOTE_PREFIX, describe_op
from fullpipe.runtime.clock import OpTimer
from fullpipe.runtime.weights import Weights
from fullpipe.schedule import (
    Action,
    AllReduceTied,
    AwaitReceive,
    Collective,
    CommitUpdate,
    Copy,
    FreeSend,
    Instruction,
    Message,
    Op,
    PairedOps,
    Receive,
    Send,
)
from fullpipe.stages.work import Tensors, Work


class Lockstep(Protocol):
    """Has collectives within an op, which a replica that lacks the op must still post."""

    def enter(self, op: Op) -> None: ...

    def leave(self) -> None: ...


class Executor:
    def __init__(
        self, mesh: Mesh, transport: Transport, weights: Weights, offloader: Offloader, lockstep: Sequence[Lockstep]
    ) -> None:
        self._lockstep = lockstep
        self._device, self._transport, self._weights, self._offloader = mesh.device, transport, weights, offloader
        self.timer = OpTimer(mesh.device)  # of the latest run
        # Tensors between their producer and their consumer. Two ops on one rank meet here, and nothing is sent.
        self.mailbox: dict[Message, Tensors] = {}

    def run(self, instructions: Sequence[Instruction], work: Work, settle: Callable[[], bool] = lambda: True) -> bool:
        """Returns False if `settle` called the program off."""
        self.timer = OpTimer(self._device)
        return self._walk(instructions, work, settle)

    def _walk(self, instructions: Sequence[Instruction], work: Work, settle: Callable[[], bool]) -> bool:
        transport, mailbox, clock = self._transport, self.mailbox, self.timer
        for instruction in instructions:
            ACTIVITY.op = instruction
            try:
                match instruction:
                    case Op():
                        start = clock.begin()
                        self._compute(instruction, work)
                        clock.note(instruction, start)
                    case Send(message):
                        transport.send(message, mailbox.pop(message), work.specs(message, sending=True))
                    case Receive(message):
                        transport.receive(message, work.specs(message, sending=False))
                    case AwaitReceive(message):
                        mailbox[message] = transport.await_receive(message)
                    case FreeSend(message):
                        transport.free_send(message)
                    case Collective(Action.ENTER, _, Op() as op):
                        for one in self._lockstep:
                            one.enter(op)
                    case Collective(Action.LEAVE):
                        for one in reversed(self._lockstep):
                            one.leave()
                    case PairedOps(forward, backward):
                        walk = partial(self._walk, work=work, settle=settle)
                        together(partial(walk, forward), partial(walk, backward), self._device)
                    case Collective():
                        self._weights.run_collective(instruction)
                    case Copy():
                        self._offloader.run(instruction)
                    case AllReduceTied(ranks):
                        self._weights.all_reduce_tied(ranks)
                    case CommitUpdate(otherwise):
                        if not settle() and otherwise is not None:
                            self.run(otherwise, work)
                            mailbox.clear()
                            return False
            except Exception as error:
                error.add_note(NOTE_PREFIX + describe_op(instruction))
                raise
        return True

    def _compute(self, op: Op, work: Work) -> None:
        inputs, outputs = work.flow.messages_of(op)
        made = work.compute(op, list(map(self.mailbox.pop, inputs)))
        self.mailbox.update(zip(outputs, made, strict=False))  # at either end nothing is handed on
