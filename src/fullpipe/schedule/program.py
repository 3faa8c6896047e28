"""What every lowering pass takes: a program, and the frozen description of the step that it is for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fullpipe.schedule.costs import Costs
from fullpipe.schedule.instructions import AwaitReceive, Instruction, Send
from fullpipe.schedule.ops import Op, Schedule, Trunk
from fullpipe.schedule.timeline import Event

Code = tuple[Instruction, ...]  # one rank's instructions


class Window(NamedTuple):
    """The part of PipeDream-2BW's endless 1F1B that runs as one step."""

    num_microbatches: int  # of this step; the schedule's later ones are the warm-up of the next
    is_warmed_up: bool  # whether the previous step has already run this step's warm-up forwards


@dataclass(frozen=True)
class StepSpec:
    """Everything that decides a step's program. With the defaults, lowering adds only the messages between stages."""

    schedule: Schedule  # of the data-parallel replica that has the most micro-batches
    costs: Costs  # they decide how well transfers overlap compute, never whether the program is correct
    forward_only: bool = False
    num_microbatches: int | None = None  # of this replica, if it has fewer than the schedule
    trunk: Trunk = ()  # the units of shared prefixes that any replica has
    own_trunk: Trunk = ()  # and those that this one has, if `num_microbatches` is given
    tied_ranks: Sequence[Sequence[int]] = ()  # each entry lists pipeline ranks that share a weight
    all_gather_weights: bool = False  # FSDP
    reduce_gradients: bool = False  # over the replicas
    lockstep: bool = False  # whether ops hold collectives among the replicas, and so need Enter and Leave
    lockstep_spans_messages: bool = False  # whether an op's messages lie inside its Enter and Leave, to overlap those
    overlap_gain: float | None = None  # the share of their time that two paired ops save; None pairs no ops
    post_validation: bool = False
    window: Window | None = None


@dataclass(frozen=True)
class Program:
    """Each rank's ops with all its communication spelled out. `instructions[r]` is what rank r runs, in order."""

    schedule: Schedule
    instructions: tuple[Code, ...]
    # What earlier passes leave for later ones: the timed ops by their end, and each pair's second op by its first.
    events: tuple[Event, ...] = field(default=(), compare=False, repr=False)
    pairs: Mapping[Op, Op] = field(default_factory=dict, compare=False, repr=False)
    # For a `Window`, each rank's instructions of the schedule that run in the step before and in the step after.
    prologue: tuple[Code, ...] = ()
    epilogue: tuple[Code, ...] = ()

    def map_ranks(self, rewrite: Callable[[Code], Iterable[Instruction]]) -> "Program":
        return replace(self, instructions=tuple(tuple(rewrite(code)) for code in self.instructions))


def describe_instruction(rank: int, code: Sequence[Instruction], index: int) -> str:
    return f"{code[index]} (rank {rank}, instruction {index})"


def insert_before(code: Code, additions: Mapping[int, Sequence[Instruction]]) -> Code:
    """Returns `code` with `additions[i]` put in front of index i. The index `len(code)` appends."""
    return tuple(new for index in range(len(code) + 1) for new in (*additions.get(index, ()), *code[index : index + 1]))


def index_before_inputs(code: Code, index: int) -> int:
    """Returns the index of the first `AwaitReceive` for the op at `index`, or that index if the op awaits none."""
    while index and isinstance(code[index - 1], AwaitReceive):
        index -= 1
    return index


def index_after_outputs(code: Code, op_index: int) -> int:
    """Returns the index that follows the op at `op_index` and its sends, which go first since a peer waits for them."""
    index = op_index + 1
    while index < len(code) and isinstance(code[index], Send):
        index += 1
    return index
