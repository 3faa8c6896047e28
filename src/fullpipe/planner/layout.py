"""Settle a pipeline's schedule and partition."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from fullpipe.config import PipelineConfig
from fullpipe.costs.partition import Recompute, balanced_partition, check_partition, even_partition, recompute_counts
from fullpipe.errors import FullpipeError
from fullpipe.features.experts.lowering import Pairing, find_pairs
from fullpipe.features.vocabulary.lowering import add_vocabulary
from fullpipe.planner.evaluator import ScheduleEvaluator, cost_table
from fullpipe.planner.partitioner import Partition, Partitioner, Score
from fullpipe.planner.plan import Balance, Memory
from fullpipe.planner.prices import BackwardMode, StageCosts
from fullpipe.schedule import Costs, Schedule
from fullpipe.schedule.families.custom import ScheduleLike, has_fixed_size, is_custom, resolve
from fullpipe.schedule.families.registry import FixedFamily, family_of

_SEARCH_TWICE_UP_TO = 20_000  # ops
_USUAL_GAIN = 0.2  # of a pair of ops, where the tokens' size is not known


class Layout:
    """The order is made for evenly loaded ranks, and then the cuts are moved to suit that order and `capacity`.

    `recompute=None` recomputes as few blocks as lets every rank fit. The passes of vocabulary parallelism load all
    ranks alike, and are worked into an order once it is made.
    """

    config: PipelineConfig

    def __init__(
        self,
        prices: StageCosts,
        schedule: ScheduleLike,
        microbatches: int | None,
        chunks: int | None = None,
        partition: Sequence[int] | None = None,
        memory_limit: float | None = None,
        recompute: Recompute | None = False,
        capacity: float = math.inf,
        goal: Balance = "time",
        quick: bool = False,
    ) -> None:
        """A `quick` one is for ranking. Its order is made once and its cuts are not searched, so it may be slower."""
        blocks, pp = prices.blocks, prices.grid.pp
        self.prices, self._source, self._memory_limit = prices, schedule, memory_limit
        self.capacity, self._goal, self._quick = capacity, goal, quick
        # A schedule's own limit counts micro-batches, whatever their size. A user's is an amount of memory.
        family = None if is_custom(schedule) else family_of(str(schedule))
        backward: BackwardMode = "fused" if isinstance(family, FixedFamily) and not family.splits_backward else "split"
        self._saving = None if memory_limit is None else backward
        given = None if partition is None else check_partition(partition, blocks)
        per_stage = given or (recompute if isinstance(recompute, list | tuple) else None)
        if per_stage and chunks is None and schedule in ("auto", "interleaved"):
            chunks = max(1, len(per_stage) // pp)

        @cache
        def start(placement: tuple[int, ...]) -> tuple[Partition, tuple[int, ...]]:
            if given and len(given) != len(placement):
                raise FullpipeError(
                    f"partition {list(given)} has {len(given)} stages, but this schedule at pp={pp} has "
                    f"{len(placement)}; give one number for each stage."
                )
            again = recompute_counts(recompute or False, len(placement), blocks)
            return given or balanced_partition(prices.segment_times[recompute is True], placement), again

        def price(placement: tuple[int, ...]) -> Costs | None:
            if schedule == "auto" and chunks is None and len(placement) > max(pp, blocks + 1):
                return None  # more stages than there is work to put on them
            return prices.simulator_costs(start(placement)[0], placement, start(placement)[1], self._saving)

        self.schedule = resolve(schedule, pp, microbatches, chunks, price, memory_limit, prices.grid.slices)
        if self.schedule.vocab_parallel and not prices.grid.vocab_parallel:
            raise FullpipeError(
                f"the schedule {self.schedule.name} has the passes of vocabulary parallelism; turn vocab_parallel on, "
                "or take its E, S, C, T and G out."
            )
        self.partition, self.recompute_counts = before = start(self.schedule.placement)
        self._plain, self.schedule = self.schedule, self.with_vocabulary_passes(self.schedule)
        self.evaluator = ScheduleEvaluator(self.schedule, self.costs, prices)
        self._cut(movable=given is None, choose_recomputation=recompute is None)
        if (self.partition, self.recompute_counts) != before:
            self._reorder()
            if prices.grid.offload:  # which activations travel follows from the costs
                self.evaluator = ScheduleEvaluator(self.schedule, self.costs, prices)
        self.recompute_counts = tuple(map(min, self.recompute_counts, self.partition))

    @property
    def costs(self) -> Costs:
        return self.prices.simulator_costs(self.partition, self.schedule.placement, self.recompute_counts, self._saving)

    @property
    def recomputed(self) -> frozenset[int]:
        stages = zip(pairwise([0, *accumulate(self.partition)]), self.recompute_counts, strict=True)
        return frozenset(block for (start, stop), count in stages for block in range(start, stop)[:count])

    @property
    def cost_table(self) -> Any:
        """A `Price` whose fields are indexed by (stage, 0)."""
        return cost_table(self.prices, [self.partition], self.schedule.placement, self.recompute_counts)

    def peak_memory(self) -> tuple[Memory, ...]:
        """What each rank holds at its peak."""
        return self.evaluator.peak_memory(self.cost_table)

    @property
    def score(self) -> Score:
        return self._score(self.evaluator)

    @property
    def overlap_gain(self) -> float | None:
        """The share of two paired ops' time that overlapping their all-to-alls hides, or None if ops are not paired."""
        if not self.prices.grid.pairs_ops:
            return None
        table = self.cost_table
        share = float(table.ep_seconds.sum() / (table.forward + table.backward + table.weight).sum())
        return min(share, 1 - share) if self.prices.profile.boundary_bytes else _USUAL_GAIN

    def paired_ops(self, schedule: Schedule) -> Pairing | None:
        """Under expert parallelism, the ops that take turns. They hide the lesser of their traffic and their work."""
        if not self.prices.grid.pairs_ops:
            return None
        price = self.cost_table
        share = float(price.ep_seconds.sum() / (price.forward + price.backward + price.weight).sum())
        return find_pairs(
            schedule, self.costs, min(share, 1 - share) if self.prices.profile.boundary_bytes else _USUAL_GAIN
        )

    def with_vocabulary_passes(self, schedule: Schedule) -> Schedule:
        """With the passes of vocabulary parallelism, if that is on."""
        if self.prices.grid.vocab_parallel and not schedule.vocab_parallel:
            return add_vocabulary(schedule, self.costs, self._memory_limit, self._quick)
        return schedule

    def _cut(self, movable: bool, choose_recomputation: bool) -> None:
        cutter = Partitioner(self.evaluator, self.prices, self.capacity, self._goal, self._memory_limit, self._saving)
        movable = movable and len(self.partition) > 1 and cutter.keeps_bonds(self.partition)
        if (
            movable
            and self.schedule.chunks > 1
            and cutter.keeps_bonds(plain := even_partition(self.prices.blocks, len(self.partition)))
            and plain != self.partition
        ):
            # Ranks may be balanced while their chunks are not, and moving single blocks is slow to mend that.
            scores = [
                replace(cutter, capacity=math.inf).scores([one], self.recompute_counts)[0]
                for one in (self.partition, plain)
            ]
            self.partition = (
                plain if scores[1] < scores[0] and cutter.within_limit(plain, self.recompute_counts) else self.partition
            )
        options = [(self.partition, self.recompute_counts)]
        if choose_recomputation and any(again := cutter.least_recomputation(self.partition)):
            options.append((self.partition, again))
        if movable and not self._quick:
            options = [(cutter.best_partition(partition, again), again) for partition, again in options]
            if len(options) > 1:
                options.append((options[1][0], cutter.least_recomputation(options[1][0])))
        if len(options) > 1:
            scores = [cutter.scores([partition], again)[0] for partition, again in options]
            options = [options[scores.index(min(scores))]]
        self.partition, self.recompute_counts = options[0]

    def _reorder(self) -> None:
        """An order that follows from costs may be better made again for the new ones."""
        fixed = is_custom(self._source) or isinstance(family_of(str(self._source)), FixedFamily)
        if (fixed and self.schedule is self._plain) or self.schedule.ops > _SEARCH_TWICE_UP_TO or self._quick:
            return
        plain = self._plain if fixed else self._resolve(self.schedule.microbatches)
        order = ScheduleEvaluator(self.with_vocabulary_passes(plain), self.costs, self.prices)
        if self._score(order) < self._score(self.evaluator):
            self.schedule, self.evaluator = order.schedule, order

    def _score(self, order: ScheduleEvaluator) -> Score:
        return Partitioner(order, self.prices, self.capacity, self._goal).scores(
            [self.partition], self.recompute_counts
        )[0]

    def _resolve(self, microbatches: int) -> Schedule:
        own = self.schedule
        return resolve(self._source, own.pp, microbatches, own.chunks, self._price_own, self._memory_limit, own.slices)

    def schedule_for(self, microbatches: int) -> Schedule:
        own = self.schedule
        if microbatches <= own.microbatches:
            return own.truncated(microbatches)
        if not has_fixed_size(self._source) and (schedule := self._resolve(microbatches)).placement == own.placement:
            return self.with_vocabulary_passes(schedule)
        raise FullpipeError(
            f"the batch holds {microbatches} micro-batches, but the schedule {own.name} has room for "
            f"{own.microbatches}; pass at most that many."
        )

    def _price_own(self, placement: tuple[int, ...]) -> Costs | None:
        """The weights are loaded, so no other placement will do."""
        return self.costs if placement == self.schedule.placement else None
