"""The best partition, and the least recomputation, under one order of ops."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations, pairwise, product
from typing import NamedTuple

import numpy as np

from fullpipe.planner.evaluator import Array, ScheduleEvaluator, cost_table
from fullpipe.planner.plan import Balance
from fullpipe.planner.prices import BackwardMode, StageCosts
from fullpipe.schedule import peak_memory

Partition = tuple[int, ...]

# Work is counted, not timed, so that all ranks agree.
_ALL_UP_TO = 3000  # partitions
_MOVERS = 12  # the stages that may give or take a block in one round
_OPS = 150_000  # that the rounds of one search may simulate


class Score(NamedTuple):
    """Lower is better."""

    memory: float  # the overflow, or under balance="memory" the peak
    seconds: float
    unevenness: float


@dataclass(frozen=True)
class Partitioner:
    evaluator: ScheduleEvaluator
    prices: StageCosts
    capacity: float = math.inf
    balance: Balance = "time"
    memory_limit: float | None = None  # in whole-rank micro-batches, if the user has set one
    backward_mode: BackwardMode | None = None  # as `StageCosts.costs` takes it

    def scores(self, partitions: Sequence[Partition], again: Array) -> list[Score]:
        price = cost_table(self.prices, partitions, self.evaluator.schedule.placement, again)
        if self.balance == "memory":
            memory = self.evaluator.peak_bytes(price).max(0)
        elif math.isfinite(self.capacity):
            over = np.maximum(0, self.evaluator.peak_bytes(price) - self.capacity)
            memory = over.max(0) + over.mean(0) / 100  # of two ranks that overflow alike, one must be mended first
        else:
            memory = np.zeros(len(partitions))
        seconds, loads = self.evaluator.step_time(price).seconds, price.forward + price.backward + price.weight
        # Rounding lets sums that differ only in their order tie.
        columns = [[float(f"{x:.9g}") for x in column] for column in (memory, seconds, (loads**2).sum(0))]
        return list(map(Score, *columns))

    def best_partition(self, start: Partition, again: Sequence[int]) -> Partition:
        """If no partition fits, the fastest: time given up for a smaller overflow would buy nothing."""
        found = self._search(start, again)
        if self.balance == "time" and self._overflows(found, again):
            return replace(self, capacity=math.inf)._search(start, again)
        return found

    def _overflows(self, partition: Partition, again: Sequence[int]) -> bool:
        price = cost_table(self.prices, [partition], self.evaluator.schedule.placement, again)
        return math.isfinite(self.capacity) and bool(self.evaluator.peak_bytes(price).max() > self.capacity)

    def _search(self, start: Partition, again: Sequence[int]) -> Partition:
        """The best of all partitions where they are few, else what moving blocks one by one leads to."""
        blocks, stages = sum(start), len(start)
        exhaustive = math.comb(blocks + stages - 1, stages - 1) <= _ALL_UP_TO
        for _ in range(1 if exhaustive else max(2, _OPS // (self.evaluator.schedule.ops + 2000))):
            others = _all_partitions(blocks, stages) if exhaustive else self._neighbours(start, again)
            partitions = [start, *filter(self.keeps_bonds, others)]
            scores = self.scores(partitions, again)
            ranked = (partitions[index] for index in sorted(range(len(scores)), key=scores.__getitem__))
            start, before = next(one for one in ranked if one == start or self.within_limit(one, again)), start
            if start == before:
                break
        return start

    def least_recomputation(self, partition: Partition) -> tuple[int, ...]:
        """The fewest blocks of each stage that let its rank fit, or else that leave it the lowest peak."""
        if not self._overflows(partition, none := (0,) * len(partition)):
            return none
        placement, counts = self.evaluator.schedule.placement, np.arange(max(partition) + 1)
        price = cost_table(self.prices, [partition] * len(counts), placement, counts[:, None])
        chosen = np.maximum(self.evaluator.peak_bytes(price), self.capacity).argmin(1)
        return tuple(min(int(chosen[rank]), blocks) for rank, blocks in zip(placement, partition, strict=True))

    def keeps_bonds(self, partition: Partition) -> bool:
        bonds = self.prices.profile.bonds
        cuts = accumulate(partition[:-1]) if bonds else ()
        return not any(min(bond) <= cut < max(bond) for cut in cuts for bond in bonds)

    def within_limit(self, partition: Partition, again: Sequence[int]) -> bool:
        schedule, limit = self.evaluator.schedule, self.memory_limit
        return (
            limit is None
            or max(
                peak_memory(
                    schedule, self.prices.simulator_costs(partition, schedule.placement, again, self.backward_mode)
                )
            )
            <= limit
        )

    def _neighbours(self, partition: Partition, again: Sequence[int]) -> Iterator[Partition]:
        """One block moved from a stage of a full rank to any of an empty one, and two such moves on small cases."""
        placement = self.evaluator.schedule.placement
        price = cost_table(self.prices, [partition], placement, again)
        loads = (price.forward + price.backward + price.weight)[:, 0]
        pressure = np.array([loads[own].sum() for own in self.evaluator.stages_of])
        if self.balance == "memory" or math.isfinite(self.capacity):
            peaks = self.evaluator.peak_bytes(price)[:, 0]
            pressure = peaks if self.balance == "memory" or peaks.max() > self.capacity else pressure
        ranked = sorted(range(len(partition)), key=lambda stage: (pressure[placement[stage]], loads[stage]))
        givers = [stage for stage in ranked if partition[stage]][-_MOVERS:]
        moves = [(giver, taker) for giver, taker in product(givers, ranked[:_MOVERS]) if giver != taker]
        # Several ranks may be equally full, and then no single move helps.
        together = [move for move in zip(reversed(givers), ranked, strict=False) if move[0] != move[1]]
        steps = [[move] for move in moves] + [together[:count] for count in range(2, len(together) + 1)]
        steps += [list(pair) for pair in combinations(moves, 2)] if len(moves) <= 30 else []
        for step in steps:
            moved = list(partition)
            for giver, taker in step:
                moved[giver], moved[taker] = moved[giver] - 1, moved[taker] + 1
            if min(moved) >= 0:
                yield tuple(moved)


def _all_partitions(blocks: int, stages: int) -> Iterator[Partition]:
    for bars in combinations(range(blocks + stages - 1), stages - 1):
        yield tuple(right - left - 1 for left, right in pairwise((-1, *bars, blocks + stages - 1)))
