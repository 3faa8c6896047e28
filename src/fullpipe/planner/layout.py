"""Resolves a config's schedule, partition and recomputation together."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

from fullpipe.costs.partition import (
    StageRecompute,
    balanced_partition,
    check_partition,
    check_stage_count,
    even_partition,
    limit_recompute,
    recompute_by_stage,
)
from fullpipe.costs.profile import Variant
from fullpipe.errors import FullpipeError
from fullpipe.features.experts.cost import overlap_gain
from fullpipe.features.vocabulary.lowering import add_vocabulary
from fullpipe.planner.evaluator import ScheduleEvaluator
from fullpipe.planner.partitioner import Partition, Partitioner, Score
from fullpipe.planner.plan import Balance, Memory
from fullpipe.planner.stage_costs import StageCosts
from fullpipe.schedule import Costs, Schedule
from fullpipe.schedule.families.custom import has_fixed_size, is_custom, resolve_schedule
from fullpipe.schedule.families.registry import FixedFamily, family_of

_SEARCH_TWICE_UP_TO = 20_000  # ops
_Cuts = tuple[Partition, tuple[StageRecompute, ...]]


class Layout:
    """The schedule, partition and recomputation chosen for `stage_costs.config`. `config` is the resolved config.

    The schedule is made for evenly loaded ranks, and then the cuts are moved to suit it and `capacity`, a rank's
    memory. The ops of vocabulary parallelism load all ranks alike, and are added once the schedule is made.

    With `choose_recompute`, each rank gets the quickest recomputation that fits. A `quick` layout is for ranking
    candidates: its schedule is made once and its cuts are not searched, so it may be slower.
    """

    def __init__(
        self,
        stage_costs: StageCosts,
        *,
        capacity: float = math.inf,
        goal: Balance = "time",
        choose_recompute: bool = False,
        quick: bool = False,
    ) -> None:
        config = stage_costs.config
        self.stage_costs, self.capacity = stage_costs, capacity
        self._goal, self._quick = goal, quick
        self._requested = config.schedule
        # A named schedule's own limit is a number of micro-batches, however little each holds.
        self._counts_microbatches = config.schedule.memory_limit is None and config.schedule.schedule != "auto"
        self.schedule, initial = self._initial_schedule_and_cuts()
        if self.schedule.vocab_parallel and not config.parallel.vocab_parallel:
            raise FullpipeError(
                f"the schedule {self.schedule.name} has the passes of vocabulary parallelism; turn vocab_parallel on, "
                "or take its E, S, C, T and G out."
            )
        self.partition, self.recompute = initial
        self._without_vocabulary = self.schedule
        self.schedule = self.with_vocabulary_passes(self.schedule, quick=True)
        self.evaluator = ScheduleEvaluator(self.schedule, self.costs, stage_costs)
        self.partition, self.recompute = self._best_cuts(choose_recompute)
        has_new_costs = (self.partition, self.recompute) != initial
        self._reschedule(has_new_costs)
        if has_new_costs and (config.memory.offload or any(self.recompute)):  # copies and R ops follow from the costs
            self.evaluator = ScheduleEvaluator(self.schedule, self.costs, stage_costs)
        self.recompute = tuple(map(limit_recompute, self.recompute, self.partition))
        self.config = config.override(
            schedule=self.schedule,
            microbatches=self.schedule.microbatches,
            chunks=self.schedule.chunks,
            partition=self.partition,
            recompute=self.recompute,
        )

    @property
    def costs(self) -> Costs:
        """The stages' costs, as the schedule simulator takes them."""
        return self.stage_costs.simulator_costs(self.partition, self.schedule.placement, self.recompute)

    @property
    def cost_table(self) -> Any:
        """A `StageCost` whose fields are arrays indexed by (stage, 0)."""
        return self.evaluator.cost_table([self.partition], [self.recompute])

    def peak_memory(self) -> tuple[Memory, ...]:
        """Returns what each pipeline rank holds at its peak."""
        return self.evaluator.peak_memory(self.cost_table)

    @property
    def score(self) -> Score:
        return self._score(self.evaluator)

    @property
    def overlap_gain(self) -> float | None:
        """The share of two paired ops' time that overlapping their all-to-alls hides, or None if none are paired."""
        return overlap_gain(self.config, self.cost_table, has_shape=self.stage_costs.profile.boundary_bytes > 0)

    def with_vocabulary_passes(self, schedule: Schedule, quick: bool = False) -> Schedule:
        """Returns `schedule` with the ops of vocabulary parallelism added, if that is on and they are missing."""
        if self.stage_costs.config.parallel.vocab_parallel and not schedule.vocab_parallel:
            return add_vocabulary(schedule, self.costs, self._requested.memory_limit, quick or self._quick)
        return schedule

    def schedule_for(self, microbatches: int) -> Schedule:
        """Returns a schedule with the same placement for a step of this many micro-batches."""
        if microbatches <= self.schedule.microbatches:
            return self.schedule.truncated(microbatches)
        if not has_fixed_size(self._requested.schedule):
            larger = self._build_schedule(microbatches)
            if larger.placement == self.schedule.placement:
                return self.with_vocabulary_passes(larger)
        raise FullpipeError(
            f"the batch holds {microbatches} micro-batches, but the schedule {self.schedule.name} has room for "
            f"{self.schedule.microbatches}; pass at most that many."
        )

    def _initial_schedule_and_cuts(self) -> tuple[Schedule, _Cuts]:
        """Returns the schedule, and the given or balanced partition and recompute counts that it was made for."""
        stage_costs, requested = self.stage_costs, self._requested
        blocks, pp = stage_costs.blocks, stage_costs.config.parallel.pp
        recompute, chunks = stage_costs.config.memory.recompute, requested.chunks
        given = None if requested.partition is None else check_partition(requested.partition, blocks)
        per_stage = given or (recompute if isinstance(recompute, list | tuple) else None)
        if per_stage and chunks is None and requested.schedule in ("auto", "interleaved"):
            chunks = max(1, len(per_stage) // pp)

        @cache
        def cuts_for(placement: tuple[int, ...]) -> _Cuts:
            if given:
                check_stage_count(given, len(placement), pp)
            counts = recompute_by_stage(recompute or False, len(placement), blocks)
            variant = Variant.RECOMPUTED if recompute is True else Variant.PLAIN
            return given or balanced_partition(stage_costs.segment_times[variant], placement), counts

        def costs_for(placement: tuple[int, ...]) -> Costs | None:
            if requested.schedule == "auto" and chunks is None and len(placement) > max(pp, blocks + 1):
                return None  # more stages than there is work to put on them
            partition, counts = cuts_for(placement)
            return stage_costs.simulator_costs(partition, placement, counts, self._counts_microbatches)

        schedule = resolve_schedule(
            requested.schedule, pp, requested.microbatches, chunks, costs_for, requested.memory_limit, requested.slices
        )
        return schedule, cuts_for(schedule.placement)

    def _best_cuts(self, choose_recompute: bool) -> _Cuts:
        """Returns the partition and recompute counts that score best under the current schedule."""
        search = Partitioner(self.evaluator, self.capacity, self._goal)
        start, counts = self.partition, self.recompute
        is_movable = self._requested.partition is None and len(start) > 1 and search.keeps_bonds(start)
        even = even_partition(self.stage_costs.blocks, len(start))
        if is_movable and self.schedule.chunks > 1 and even != start and search.keeps_bonds(even):
            # Ranks may be balanced while their chunks are not, and moving single blocks is slow to mend that.
            unlimited = replace(search, capacity=math.inf)
            if unlimited.score(even, counts) < unlimited.score(start, counts) and search.within_limit(even, counts):
                start = even
        candidates = [(start, counts)]
        if choose_recompute and any(least := search.least_recomputation(start)):
            if self._quick:
                return start, least
            candidates.append((start, least))
        if is_movable and not self._quick:
            candidates = [(search.best_partition(*candidate), candidate[1]) for candidate in candidates]
            if len(candidates) > 1:
                moved = candidates[1][0]
                candidates.append((moved, search.least_recomputation(moved)))
        return min(candidates, key=lambda cuts: search.score(*cuts)) if len(candidates) > 1 else candidates[0]

    def _reschedule(self, has_new_costs: bool) -> None:
        """Makes a cost-dependent schedule again for the final cuts, and keeps it if it is better.

        Only now are several orders of the ops of vocabulary parallelism tried.
        """
        name = self._requested.schedule
        is_fixed = not has_new_costs or is_custom(name) or isinstance(family_of(str(name)), FixedFamily)
        if is_fixed and self.schedule is self._without_vocabulary:
            return
        if self._quick or self.schedule.ops > _SEARCH_TWICE_UP_TO:
            return
        plain = self._without_vocabulary if is_fixed else self._build_schedule(self.schedule.microbatches)
        evaluator = ScheduleEvaluator(self.with_vocabulary_passes(plain), self.costs, self.stage_costs)
        if self._score(evaluator) < self._score(self.evaluator):
            self.schedule, self.evaluator = evaluator.schedule, evaluator

    def _score(self, evaluator: ScheduleEvaluator) -> Score:
        return Partitioner(evaluator, self.capacity, self._goal).score(self.partition, self.recompute)

    def _build_schedule(self, microbatches: int) -> Schedule:
        """Builds the requested schedule for the current costs. The placement stays, as weights may be loaded."""
        current, requested = self.schedule, self._requested

        def costs_for(placement: tuple[int, ...]) -> Costs | None:
            cuts = self.partition, current.placement, self.recompute
            return self.stage_costs.simulator_costs(*cuts, self._counts_microbatches) if placement == cuts[1] else None

        limit = requested.memory_limit
        return resolve_schedule(
            requested.schedule, current.pp, microbatches, current.chunks, costs_for, limit, current.slices
        )
