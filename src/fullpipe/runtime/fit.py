"""The one training loop. Its three modes differ only in when a step's update is committed.

    synchronous      step 1 | totals, update 1 | record 1 | step 2 | totals, update 2 | record 2
    post-validation  step 1 | speculative update 1 | step 2's forwards, commit 1, the rest | record 1 | ...
    PipeDream-2BW    step 1, step 2's start | step 2, update 1, step 3's start | record 1 | step 3, update 2 ...

A record is yielded before the next update is begun, so the caller only ever sees committed weights.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator

from fullpipe.runtime.batching import Batch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.pipedream import PipeDreamLoop
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.tracker import StepTracker
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate

# A rollback costs about twice what a successful speculation saves, so speculation pauses while rollbacks are frequent.
_HISTORY_STEPS, _MAX_RECENT_ROLLBACKS = 6, 1


def fit(
    engine: Engine, config: OptimizerConfig, batches: Iterable[Batch], post_validation: bool
) -> Iterator[StepRecord]:
    """Takes one optimizer step for each batch, and yields its record."""
    is_pipedream = engine.layout.schedule.weight_versions > 1
    tracker = StepTracker(engine, config, batches, prefetch=int(is_pipedream or post_validation))
    loop = (
        PipeDreamLoop(engine, config, tracker)
        if is_pipedream
        else _FlushingLoop(engine, config, tracker, post_validation)
    )
    next_update = None  # the next step's, if that step ran while this step's update was committed
    while tracker.has_next_step(next_update):
        update = next_update or loop.run_step()
        next_update = loop.finish_update(update)
        try:
            yield tracker.record_step(update)
        except GeneratorExit:
            tracker.drain(next_update)
            raise
        if update.totals.stop:
            return tracker.drain(next_update)
        tracker.step_started = time.perf_counter()  # the caller's time between two records counts for neither
    tracker.drain()
    tracker.peek().raise_if_invalid()


class _FlushingLoop:
    """Steps on one version of the weights, with post-validation (Qi et al., 2024) while that pays."""

    def __init__(self, engine: Engine, config: OptimizerConfig, tracker: StepTracker, post_validation: bool) -> None:
        self._engine = engine
        self._config = config
        self._tracker = tracker
        self._post_validation = post_validation
        self._unused = frozenset[str]()  # the weights without a gradient in the latest step
        self._needed_rollback: deque[bool] = deque(maxlen=_HISTORY_STEPS)

    def run_step(self) -> PendingUpdate:
        """Runs the next batch forward and backward, and returns its update."""
        batch = self._tracker.peek()
        sums = self._engine.run(batch, training=True)
        assert sums is not None
        return PendingUpdate(self._engine, self._config, sums, batch)

    def finish_update(self, update: PendingUpdate) -> PendingUpdate | None:
        """Applies `update` for good. Returns the next step's update if that step ran meanwhile."""
        next_update = None
        speculates = self._post_validation and self._tracker.peek(1).is_runnable()
        if speculates and sum(self._needed_rollback) <= _MAX_RECENT_ROLLBACKS:
            next_update = self._run_speculatively(update)
        if next_update is None:
            self._tracker.sync_loss_report(update)
            update.apply()
        self._needed_rollback.append(not update.needs_no_rollback(self._unused))
        self._unused = update.totals.unused
        return next_update

    def _run_speculatively(self, update: PendingUpdate) -> PendingUpdate | None:
        """Applies `update` speculatively and runs the next step on it. Returns None if that step was abandoned."""

        def try_commit() -> bool:
            is_right = update.needs_no_rollback(self._unused) and not update.totals.stop
            if is_right:
                update.commit()
            return is_right

        update.speculative_step(self._unused)
        batch = self._tracker.peek(1)
        try:
            sums = self._engine.run(batch, training=True, commit=try_commit)
        except BaseException:
            update.rollback()
            raise
        return None if sums is None else PendingUpdate(self._engine, self._config, sums, batch)
