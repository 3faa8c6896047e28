"""A schedule as data: the rank of each stage, and the order in which each rank runs its ops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

PIPEDREAM_2BW = "pipedream-2bw"  # 1F1B's order, but the steps run into each other, and gradients are one step old

# For each unit of shared prefixes, the micro-batches that may read it. None do if this replica lacks the unit.
Trunk = tuple[range, ...]


class Kind(StrEnum):
    F = "F"  # forward
    B = "B"  # the gradient of a stage's input
    W = "W"  # the gradient of a stage's weights
    BW = "BW"  # both at once
    R = "R"  # the part of a B's recomputation that runs before its gradient is there. No order lists it.
    # Under vocabulary parallelism. C counts as the last stage's, and each rank runs the others as its first stage's.
    E = "E"  # look up the rows of the rank's part of the embedding
    S = "S"  # its part of the logits, their softmax, and that one's input gradient
    C = "C"  # combine the parts into the loss and the gradient of the head's input
    T = "T"  # the gradient of its part of the head
    G = "G"  # the gradient of its part of the embedding


VOCAB_KINDS = (Kind.E, Kind.S, Kind.C, Kind.T, Kind.G)
FORWARD_KINDS = frozenset({Kind.F, Kind.E, Kind.S, Kind.C})


class Op(NamedTuple):
    """One stage's forward or backward computation on one micro-batch, or on one sequence slice of it."""

    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}(stage {self.stage}, micro-batch {self.microbatch})"


@dataclass(frozen=True)
class Schedule:
    """A pipeline schedule, in which `placement[s]` is the rank of stage s and `orders[r]` lists rank r's ops in order.

    With K `slices`, ops count slices: slice k of micro-batch m is number m × K + k. On each stage a slice's F follows
    that of the slice before, and its B that of the slice after.

    The `trunk` holds prefixes that several micro-batches share, in units whose numbers are negative indices into it.
    On each stage such a unit goes forward before its readers, and backward after them.
    """

    placement: tuple[int, ...]
    orders: tuple[tuple[Op, ...], ...]
    name: str = "custom"
    slices: int = 1
    trunk: Trunk = ()

    @property
    def weight_versions(self) -> int:
        """How many versions of the weights are in use at once. With two, a step starts before the last has ended."""
        return 2 if self.name == PIPEDREAM_2BW else 1

    @property
    def pp(self) -> int:
        return len(self.orders)

    @property
    def stages(self) -> int:
        return len(self.placement)

    @property
    def chunks(self) -> int:
        """The most stages that one rank has, which Megatron calls virtual pipeline stages."""
        return max(map(self.placement.count, range(self.pp)))

    @property
    def ops(self) -> int:
        """The number of ops on all ranks."""
        return sum(map(len, self.orders))

    @property
    def microbatches(self) -> int:
        return 1 + max((op.microbatch for order in self.orders for op in order), default=-1) // self.slices

    @property
    def units(self) -> int:
        """The number of micro-batches, or of their slices, that pass each stage."""
        return self.microbatches * self.slices

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(op.kind for order in self.orders for op in order)

    @property
    def trains(self) -> bool:
        return not self.kinds <= FORWARD_KINDS

    @property
    def vocab_parallel(self) -> bool:
        return not self.kinds.isdisjoint(VOCAB_KINDS)

    def truncated(self, microbatches: int, trunk: Trunk = ()) -> "Schedule":
        """Returns the schedule with only its first micro-batches, and this part of its trunk. That adds no deadlock."""
        units = set(unit_numbers(trunk, microbatches * self.slices))
        return replace(self._keep(lambda op: op.microbatch in units), trunk=trunk)

    def forward_only(self) -> "Schedule":
        return self._keep(lambda op: op.kind in FORWARD_KINDS)

    def _keep(self, is_kept: Callable[[Op], bool]) -> "Schedule":
        return replace(self, orders=tuple(tuple(filter(is_kept, order)) for order in self.orders))


def unit_numbers(trunk: Trunk, units: int) -> Iterator[int]:
    """Yields the numbers of the trunk's units that have readers, and then those of `units` others."""
    yield from (unit for unit, readers in enumerate(trunk, -len(trunk)) if readers)
    yield from range(units)  # which a faulty schedule may make too many for a list


def nth_backward_unit(n: int, slices: int) -> int:
    """Returns the unit that is n-th to go backward: micro-batches in order, each from its last slice to its first."""
    return n + slices - 1 - 2 * (n % slices)
