"""A program: each rank's computation with its communication spelled out."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fullpipe.schedule.ops import Kind, Op, Schedule


class Message(NamedTuple):
    """The input of `stage` for one micro-batch or, if `gradient`, the gradient of its output."""

    is_gradient: bool
    stage: int  # the stage that consumes it
    microbatch: int
    source: int  # ranks
    target: int
    vocab_kind: Kind | None = None  # the vocabulary pass that consumes it, or else that makes it

    def for_microbatch(self, microbatch: int) -> "Message":
        return Message(self.is_gradient, self.stage, microbatch, self.source, self.target, self.vocab_kind)

    def __str__(self) -> str:
        what = ("gradient" if self.is_gradient else "input") + (f" ({self.vocab_kind})" if self.vocab_kind else "")
        return f"the {what} {self.source}->{self.target} for stage {self.stage}, micro-batch {self.microbatch}"


@dataclass(frozen=True, slots=True)
class Transfer:
    """A step in the life of a message."""

    message: Message


class Send(Transfer):
    """Start sending. Does not block."""


class Receive(Transfer):
    """Allocate a buffer and start receiving into it. Does not block."""


class AwaitReceive(Transfer):
    """Block until the message has arrived. Stands right before the op that consumes it."""


class FreeSend(Transfer):
    """Block until the message has left, then drop its handle and its tensor."""


@dataclass(frozen=True, slots=True)
class AllReduceTied:
    """Sum the gradients of the weights that exactly these ranks share. Blocks until all of them join."""

    ranks: tuple[int, ...]


class Action(StrEnum):
    GATHER = "Gather"  # start fetching the stage's weights from the replicas' shards
    AWAIT_GATHER = "AwaitGather"
    REDUCE = "Reduce"  # start summing the stage's gradients over the replicas
    AWAIT_REDUCE = "AwaitReduce"
    # Between these two, the replicas run an op in lockstep: they gather its blocks, or trade tokens for their experts.
    ENTER = "Enter"
    LEAVE = "Leave"


STARTED_BY = {Action.AWAIT_GATHER: Action.GATHER, Action.AWAIT_REDUCE: Action.REDUCE}


@dataclass(frozen=True, slots=True)
class Collective:
    """Something that the ranks which hold one stage, one in each replica, do together."""

    action: Action
    stage: int
    op: Op | None = None  # that is entered or left

    def __str__(self) -> str:
        return f"{self.action} {self.op}" if self.op else f"{self.action}(stage {self.stage})"


class CopyPhase(StrEnum):
    OFFLOAD = "Offload"  # start copying to the host
    AWAIT_OFFLOAD = "AwaitOffload"  # and free the device's memory
    RELOAD = "Reload"  # take memory on the device, and start copying back
    AWAIT_RELOAD = "AwaitReload"


@dataclass(frozen=True, slots=True)
class Copy:
    """A step in the trip that an F's activations make to the host and back."""

    phase: CopyPhase
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.phase}(stage {self.stage}, micro-batch {self.microbatch})"


@dataclass(frozen=True, slots=True)
class CommitUpdate:
    """Wait for the totals of the step before. If its update does not stand, run `otherwise` and end the program."""

    on_rollback: "tuple[Instruction, ...] | None"  # None if nothing can be called off

    def __str__(self) -> str:
        return "the wait for the gradient norm of the step before"


@dataclass(frozen=True, slots=True)
class PairedOps:
    """Two ops, each with its Enter and Leave, that take turns."""

    forward: "tuple[Instruction, ...]"
    backward: "tuple[Instruction, ...]"

    def __str__(self) -> str:
        return " beside ".join(str(getattr(strand[0], "op", None)) for strand in (self.forward, self.backward))


Instruction = (
    Op | Send | Receive | AwaitReceive | FreeSend | AllReduceTied | Collective | Copy | CommitUpdate | PairedOps
)


@dataclass(frozen=True)
class Program:
    schedule: Schedule
    instructions: tuple[tuple[Instruction, ...], ...]  # per rank


def describe_instruction(rank: int, code: Sequence[Instruction], index: int) -> str:
    one = code[index]
    what = f"{type(one).__name__} of {one.message}" if isinstance(one, Transfer) else one
    return f"{what} (rank {rank}, instruction {index})"
