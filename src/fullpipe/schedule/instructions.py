"""The instructions that a program holds beside its ops: point-to-point messages, collectives and host copies."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fullpipe.schedule.ops import Kind, Op


class Message(NamedTuple):
    """The identity of a point-to-point message: a stage's input activations, or the gradient of its output."""

    is_gradient: bool
    stage: int  # the stage that consumes it
    microbatch: int
    source: int  # ranks
    target: int
    vocab_kind: Kind | None = None  # the vocabulary op that consumes it, or else that produces it

    def for_microbatch(self, microbatch: int) -> "Message":
        return Message(self.is_gradient, self.stage, microbatch, self.source, self.target, self.vocab_kind)

    def __str__(self) -> str:
        what = ("gradient" if self.is_gradient else "input") + (f" ({self.vocab_kind})" if self.vocab_kind else "")
        return f"the {what} {self.source}->{self.target} for stage {self.stage}, micro-batch {self.microbatch}"


@dataclass(frozen=True, slots=True)
class Transfer:
    """The base class of the four instructions that move a point-to-point message."""

    message: Message

    def __str__(self) -> str:
        return f"{type(self).__name__} of {self.message}"


class Send(Transfer):
    """Starts sending the message, without blocking."""


class Receive(Transfer):
    """Allocates a buffer and starts receiving the message into it, without blocking."""


class AwaitReceive(Transfer):
    """Blocks until the message has arrived. It stands right before the op that consumes the message."""


class FreeSend(Transfer):
    """Blocks until the message has left, then frees its handle and its send buffer."""


@dataclass(frozen=True, slots=True)
class AllReduceTied:
    """All-reduces the gradients of the tied weights that exactly these pipeline ranks share. It blocks."""

    ranks: tuple[int, ...]


class Action(StrEnum):
    GATHER = "Gather"  # start all-gathering the stage's weights from their FSDP shards
    AWAIT_GATHER = "AwaitGather"
    REDUCE = "Reduce"  # start all-reducing or reduce-scattering the stage's gradients over the replicas
    AWAIT_REDUCE = "AwaitReduce"
    # Between these two, the replicas run an op in lockstep: they all-gather its blocks, or dispatch tokens to experts.
    ENTER = "Enter"
    LEAVE = "Leave"


STARTED_BY = {Action.AWAIT_GATHER: Action.GATHER, Action.AWAIT_REDUCE: Action.REDUCE}


@dataclass(frozen=True, slots=True)
class Collective:
    """A collective among the ranks that hold one stage, one rank in each data-parallel replica."""

    action: Action
    stage: int
    op: Op | None = None  # that is entered or left

    def __str__(self) -> str:
        return f"{self.action} {self.op}" if self.op else f"{self.action}(stage {self.stage})"


class CopyPhase(StrEnum):
    """The four phases of offloading activations to the host and reloading them, in order."""

    OFFLOAD = "Offload"  # start copying to the host
    AWAIT_OFFLOAD = "AwaitOffload"  # and free the device's memory
    RELOAD = "Reload"  # allocate on the device, and start copying back
    AWAIT_RELOAD = "AwaitReload"


@dataclass(frozen=True, slots=True)
class Copy:
    """Runs one phase of offloading the activations that a stage's F saved for a micro-batch."""

    phase: CopyPhase
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.phase}(stage {self.stage}, micro-batch {self.microbatch})"


@dataclass(frozen=True, slots=True)
class Recompute:
    """Runs an R, which rebuilds the activations of a stage's last `blocks` recomputed blocks ahead of its B."""

    op: Op
    blocks: int

    def __str__(self) -> str:
        return str(self.op)


@dataclass(frozen=True, slots=True)
class CommitUpdate:
    """Waits for the previous step's gradient norm, and commits that step's update.

    If the update must be rolled back instead, the executor runs `on_rollback` and abandons the rest of the program.
    """

    on_rollback: "tuple[Instruction, ...] | None"  # None if the update cannot be rolled back

    def __str__(self) -> str:
        return "the wait for the gradient norm of the step before"


@dataclass(frozen=True, slots=True)
class PairedOps:
    """Interleaves a forward op with a backward op, so that each computes during the other's all-to-all.

    Each half is Enter, the op, Leave. A replica that lacks the op's micro-batch has only the Enter and the Leave.
    """

    forward: "tuple[Instruction, ...]"
    backward: "tuple[Instruction, ...]"

    def __str__(self) -> str:
        return " beside ".join(str(getattr(half[0], "op", None)) for half in (self.forward, self.backward) if half)


Instruction = (
    Op
    | Send
    | Receive
    | AwaitReceive
    | FreeSend
    | AllReduceTied
    | Collective
    | Copy
    | Recompute
    | CommitUpdate
    | PairedOps
)
