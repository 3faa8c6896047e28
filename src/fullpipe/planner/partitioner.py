"""Searches for the best partition, and the least recomputation, under one fixed schedule."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations, pairwise, product
from typing import NamedTuple

import numpy as np

from fullpipe.config import SELECTIVE
from fullpipe.costs.partition import StageRecompute, limit_recompute
from fullpipe.planner.evaluator import ScheduleEvaluator
from fullpipe.planner.plan import Balance
from fullpipe.schedule import peak_memory

Partition = tuple[int, ...]
ByStage = Sequence[StageRecompute]

# Work is counted, not timed, so that all ranks agree.
_ALL_UP_TO = 3000  # partitions
_MOVERS = 12  # the stages that may give or take a block in one round
_OPS = 150_000  # that the rounds of one search may simulate


class Score(NamedTuple):
    """The key by which partitions are compared. Lower is better."""

    memory: float  # the overflow, or under balance="memory" the peak
    seconds: float
    unevenness: float


@dataclass(frozen=True)
class Partitioner:
    """A search over how many blocks each stage gets and recomputes, for ranks with `capacity` bytes."""

    evaluator: ScheduleEvaluator
    capacity: float = math.inf
    balance: Balance = "time"

    def scores(self, partitions: Sequence[Partition], recompute: ByStage) -> list[Score]:
        """Scores many partitions at once under the same recomputation."""
        table = self.evaluator.cost_table(partitions, [recompute] * len(partitions))
        if self.balance == "memory":
            memory = self.evaluator.peak_bytes(table).max(0)
        elif math.isfinite(self.capacity):
            over = np.maximum(0, self.evaluator.peak_bytes(table) - self.capacity)
            memory = over.max(0) + over.mean(0) / 100  # of two ranks that overflow alike, one must be mended first
        else:
            memory = np.zeros(len(partitions))
        seconds = self.evaluator.step_time(table).seconds
        # Rounding lets sums that differ only in their order tie.
        columns = [[float(f"{x:.9g}") for x in column] for column in (memory, seconds, (table.load**2).sum(0))]
        return list(map(Score, *columns))

    def score(self, partition: Partition, recompute: ByStage) -> Score:
        return self.scores([partition], recompute)[0]

    def best_partition(self, start: Partition, recompute: ByStage) -> Partition:
        """Returns the best partition that a search from `start` finds.

        If none fits, it is the fastest: time given up for a smaller overflow would buy nothing.
        """
        found = self._search(start, recompute)
        if self.balance == "time" and self._overflows(found, recompute):
            return replace(self, capacity=math.inf)._search(start, recompute)
        return found

    def _overflows(self, partition: Partition, recompute: ByStage) -> bool:
        table = self.evaluator.cost_table([partition], [recompute])
        return math.isfinite(self.capacity) and bool(self.evaluator.peak_bytes(table).max() > self.capacity)

    def _search(self, start: Partition, recompute: ByStage) -> Partition:
        """Tries all partitions if they are few, and otherwise moves blocks from `start` while that helps."""
        blocks, stages = sum(start), len(start)
        exhaustive = math.comb(blocks + stages - 1, stages - 1) <= _ALL_UP_TO
        for _ in range(1 if exhaustive else max(2, _OPS // (self.evaluator.schedule.ops + 2000))):
            others = _all_partitions(blocks, stages) if exhaustive else self._neighbours(start, recompute)
            partitions = [start, *filter(self.keeps_bonds, others)]
            scores = self.scores(partitions, recompute)
            ranked = (partitions[index] for index in sorted(range(len(scores)), key=scores.__getitem__))
            best = next(other for other in ranked if other == start or self.within_limit(other, recompute))
            if best == start:
                break
            start = best
        return start

    def least_recomputation(self, partition: Partition) -> tuple[StageRecompute, ...]:
        """Returns for each stage the quickest recomputation with which its rank fits, or else peaks lowest."""
        none = (0,) * len(partition)
        if not self._overflows(partition, none):
            return none
        evaluator = self.evaluator
        options: list[StageRecompute] = [*range(max(partition) + 1)]
        options += [SELECTIVE] if evaluator.stage_costs.profile.selective else []
        table = evaluator.cost_table([partition] * len(options), [[option] * len(partition) for option in options])
        seconds = np.array([table.load[stages].sum(0) for stages in evaluator.stages_of])
        chosen = np.lexsort((seconds, np.maximum(evaluator.peak_bytes(table), self.capacity)))[:, 0]
        return tuple(map(limit_recompute, (options[chosen[rank]] for rank in evaluator.schedule.placement), partition))

    def keeps_bonds(self, partition: Partition) -> bool:
        """Returns whether the partition separates no segments that must share a stage."""
        bonds = self.evaluator.stage_costs.profile.bonds
        cuts = accumulate(partition[:-1]) if bonds else ()
        return not any(min(bond) <= cut < max(bond) for cut in cuts for bond in bonds)

    def within_limit(self, partition: Partition, recompute: ByStage) -> bool:
        """Returns whether every rank's activations stay within the user's `memory_limit`."""
        schedule, stage_costs = self.evaluator.schedule, self.evaluator.stage_costs
        if (limit := stage_costs.config.schedule.memory_limit) is None:
            return True
        return (
            max(peak_memory(schedule, stage_costs.simulator_costs(partition, schedule.placement, recompute))) <= limit
        )

    def _neighbours(self, partition: Partition, recompute: ByStage) -> Iterator[Partition]:
        """Yields partitions with a block moved from a full rank to an empty one, or with a few such moves."""
        placement = self.evaluator.schedule.placement
        table = self.evaluator.cost_table([partition], [recompute])
        loads = table.load[:, 0]
        pressure = np.array([loads[stages].sum() for stages in self.evaluator.stages_of])
        if self.balance == "memory" or math.isfinite(self.capacity):
            peaks = self.evaluator.peak_bytes(table)[:, 0]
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
    """Yields every way to deal `blocks` to `stages`, empty stages included."""
    for bars in combinations(range(blocks + stages - 1), stages - 1):
        yield tuple(right - left - 1 for left, right in pairwise((-1, *bars, blocks + stages - 1)))
