"""The one training loop. Its cases differ only in when a step's update is settled.

    waiting      step 1 | totals, update 1 | record 1 | step 2 | totals, update 2 | record 2
    validating   step 1 | attempt 1 | step 2's forwards, Settle 1, the rest | record 1 | attempt 2 | step 3 ...
    unflushed    step 1, step 2's start | step 2, Settle 1, step 3's start | record 1 | step 3, Settle 2 ...

A record is yielded before the next update is begun, so the caller only ever sees weights that stand.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

from fullpipe.runtime.batching import Batch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.pipedream import PipeDreamLoop
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.tracker import StepTracker
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate

# An attempt that is taken back costs about twice what one that stands saves.
_REMEMBERED, _MOST_NOT_PLAIN = 6, 1


def fit(engine: Engine, rule: OptimizerConfig, batches: Iterable[Batch], validating: bool) -> Iterator[StepRecord]:
    unflushed = engine.layout.schedule.weight_versions > 1
    tracker = StepTracker(engine, rule, batches, ahead=int(unflushed or validating))
    steps = PipeDreamLoop(engine, rule, tracker) if unflushed else _Flushed(engine, rule, tracker, validating)
    later = None  # the next step's update, if that step ran while this one's was settled
    while tracker.has_more(later):
        update = later or steps.run()
        later = steps.settle(update)
        try:
            yield tracker.record_step(update)
        except GeneratorExit:
            tracker.drain(later)
            raise
        if update.totals.stop:
            return tracker.drain(later)
        tracker.step_started = time.perf_counter()  # the caller's time between two records counts for neither
    tracker.drain()
    tracker.peek().has_ended()  # raises if it was refused


class _Flushed:
    """Steps on one version of the weights, with post-validation (Qi et al., 2024) while that pays."""

    def __init__(self, engine: Engine, rule: OptimizerConfig, tracker: StepTracker, validating: bool) -> None:
        self._engine, self._rule, self._tracker, self._validating = engine, rule, tracker, validating
        self._unused = frozenset[str]()  # in the latest step
        self._not_plain: deque[bool] = deque(maxlen=_REMEMBERED)

    def run(self) -> PendingUpdate:
        intake = self._tracker.peek()
        sums = self._engine.run(intake, training=True)
        assert sums is not None
        return PendingUpdate(self._engine, self._rule, sums, intake)

    def settle(self, update: PendingUpdate) -> PendingUpdate | None:
        """Make `update` stand. If the next step ran meanwhile, give that step's own."""
        later = None
        if self._validating and self._tracker.peek(1).is_runnable() and sum(self._not_plain) <= _MOST_NOT_PLAIN:
            later = self._attempt(update)
        if later is None:
            self._tracker.sync_loss_report(update)
            update.apply()
        self._not_plain.append(not update.needs_no_rollback(self._unused))
        self._unused = update.totals.unused
        return later

    def _attempt(self, update: PendingUpdate) -> PendingUpdate | None:
        """Try `update`, and run the next step on it. None if that step was called off."""
        update.speculative_step(self._unused)
        try:
            sums = self._engine.run(self._tracker.peek(1), training=True, settle=partial(self._stands, update))
        except BaseException:
            update.rollback()
            raise
        return None if sums is None else PendingUpdate(self._engine, self._rule, sums, self._tracker.peek(1))

    def _stands(self, update: PendingUpdate) -> bool:
        if stands := update.needs_no_rollback(self._unused) and not update.totals.stop:
            update.commit()
        return stands
