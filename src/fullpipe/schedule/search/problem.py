"""The input of the schedule search, and the compact form of orders on which it works.

Each stage takes its micro-batches in order, so an op is known by its *stream* alone: its kind and its stage. With S
stages, the streams are numbered along a micro-batch's path, and the weight gradients follow:

    0 .. S-1    F of stages 0 .. S-1
    S .. 2S-1   B of stages S-1 .. 0
    2S .. 3S-1  W of stages S-1 .. 0, so the W of stream b is stream b + S

Slices count as micro-batches here. Stream S gets its inputs all at once, when stream S-1 has ended a row's last slice.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import add
from typing import Any, NamedTuple

from fullpipe.schedule import Costs, Kind, Op, Schedule, nth_backward_unit
from fullpipe.schedule.memory import memory_changes

Orders = list[list[int]]  # per rank, the stream of each op. A *skeleton* leaves out some or all of the W.

TOLERANCE = 1e-9  # what float drift may add to a memory level, or to a time as a share of it


class SearchResult(NamedTuple):
    makespan: float
    orders: Orders


@dataclass(unsafe_hash=True)  # it never changes, but a frozen class could not set the tables that it derives
class SearchProblem:
    """A placement, a number of micro-batches or slices, costs and a memory limit, for which an order is sought."""

    placement: tuple[int, ...]
    microbatches: int
    costs: Costs
    limit: float
    slices: int = 1
    is_fused: bool = False  # whether each W is free and follows its B, so that the two stand for a BW

    def __post_init__(self) -> None:
        self.pp, self.stages = max(self.placement) + 1, len(self.placement)
        self.ceiling = self.limit + TOLERANCE * 0.499  # the allowance for drift is lost again when a peak is rounded
        self.capacity = self.ceiling - max(self.costs.split_peaks)  # of a skeleton, which leaves room for any B
        # By rank: its stages, and the time that it computes in a step.
        self.rank_stages: list[list[int]] = [[] for _ in range(self.pp)]
        for stage, rank in enumerate(self.placement):
            self.rank_stages[rank].append(stage)
        f, b, w = self.costs.forward, self.costs.backward, self.costs.weight
        self.busy_time = [self.microbatches * sum(f[s] + b[s] + w[s] for s in stages) for stages in self.rank_stages]
        # By stream: the time of an op and, for F and B, its rank and the latency to the next stream.
        self.durations = (*f, *b[::-1], *w[::-1])
        self.ranks = self.placement + self.placement[::-1]
        # A B can start before its gradient is there, by as long as the R for which there is always room.
        leads = [self.costs.recompute_time(s, each.free_blocks) for s, each in enumerate(self.costs.rebuilds)]
        ahead = (*(0.0,) * (self.stages - 1), *(leads[::-1] or (0.0,) * self.stages))
        links = zip(pairwise(self.ranks), ahead, strict=True)
        self.hops = (*(self.costs.comm - lead if here != there else 0.0 for (here, there), lead in links), 0.0)

    @cached_property
    def changes(self) -> tuple[float, ...]:
        """The activation memory that an op of each stream allocates or, if negative, frees."""
        changes = memory_changes(self.costs)
        return (*changes[Kind.F], *changes[Kind.B][::-1], *changes[Kind.W][::-1])

    @cached_property
    def rises(self) -> tuple[float, ...]:
        """How far an op of each stream takes the memory above where it was, at its highest."""
        if not self.costs.rebuilds:
            return self.changes
        return (*self.costs.memory, *self.costs.split_peaks[::-1], *self.changes[2 * self.stages :])

    @cached_property
    def fused(self) -> "SearchProblem":
        """The problem for orders that never split a backward. Under recomputation they hold far less."""
        costs, nothing = self.costs, (0.0,) * self.stages
        rebuilds = tuple(each._replace(split_peak=0.0, deferred=0.0) for each in costs.rebuilds)
        fused = replace(costs, backward=costs.durations()[Kind.BW], weight=nothing, op=0.0, rebuilds=rebuilds)
        return replace(self, costs=fused, is_fused=True)

    @cached_property
    def skeleton_changes(self) -> tuple[float, ...]:
        """The memory change of each stream if every W ran right after its B, which is the least that is possible."""
        return (*self.costs.memory, *(-size for size in self.costs.memory[::-1]), *(0.0,) * self.stages)

    def backward_stream(self, stage: int) -> int:
        return 2 * self.stages - 1 - stage

    def skeleton(self, orders: Orders) -> Orders:
        """Returns the orders without their W ops."""
        weights = 2 * self.stages
        return [[stream for stream in order if stream < weights] for order in orders]

    def drop_cooldown_weights(self, orders: Orders) -> Orders:
        """Returns the orders without the W ops that follow each rank's first F of its last micro-batch."""
        loose = []
        for order in orders:
            end = len(order) - order[::-1].index(order[0])
            loose.append(order[:end] + self.skeleton([order[end:]])[0])
        return loose

    def to_schedule(self, orders: Orders, name: str) -> Schedule:
        stages = range(self.stages)
        kinds, orders = ((Kind.BW,), self.skeleton(orders)) if self.is_fused else ((Kind.B, Kind.W), orders)
        streams = [(Kind.F, s) for s in stages] + [(kind, s) for kind in kinds for s in reversed(stages)]
        forth = range(self.microbatches)
        back = [nth_backward_unit(place, self.slices) for place in forth]
        ops = [iter([Op(kind, stage, m) for m in (forth if kind is Kind.F else back)]) for kind, stage in streams]
        ranks = tuple(tuple(next(ops[stream]) for stream in order) for order in orders)
        return Schedule(self.placement, ranks, name, self.slices)

    def fits(self, orders: Orders) -> bool:
        def peak(order: list[int]) -> float:
            levels = accumulate(map(self.changes.__getitem__, order), initial=0.0)
            return float(max(map(add, levels, map(self.rises.__getitem__, order))))

        return all(peak(order) <= self.ceiling for order in orders)

    @cached_property
    def mirror(self) -> "SearchProblem":
        """The problem with F and B swapped. Its skeletons are this one's read backwards, and hold as much."""
        return self._with_times(forward=self.costs.backward, backward=self.costs.forward)

    @cached_property
    def equal_cost(self) -> "SearchProblem":
        """The problem with ops of one length and no latency, where they interlock with no gap too short to use."""
        ones = (1.0,) * self.stages
        return self._with_times(forward=ones, backward=ones, weight=ones, comm=0.0)

    def _with_times(self, **times: Any) -> "SearchProblem":
        """Returns the problem with other times, and so with no R."""
        return replace(self, costs=replace(self.costs, recompute=(0.0,) * len(self.costs.recompute), **times))

    def reflect(self, orders: Orders) -> Orders:
        """Returns the orders reversed in time, with F and B swapped and no W: a skeleton for `mirror`."""
        last = 2 * self.stages - 1
        return [[last - stream for stream in reversed(order) if stream <= last] for order in orders]
