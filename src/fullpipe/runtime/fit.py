"""`Pipeline.fit`. Its three modes share one `TrainingLoop`, and differ only in when a step's update is committed.

    synchronous      step 1 | totals, update 1 | record 1 | step 2 | totals, update 2 | record 2
    post-validation  step 1 | speculative update 1 | step 2's forwards, commit 1, the rest | record 1 | ...
    PipeDream-2BW    step 1, step 2's start | step 2, update 1, step 3's start | record 1 | step 3, update 2 ...

A record is yielded before the next update is begun, so the caller only ever sees committed weights.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from fullpipe.runtime.batching import Batch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.loop import TrainingLoop
from fullpipe.runtime.pipedream import PipeDreamLoop
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate

# A rollback costs about twice what a successful speculation saves, so speculation pauses while rollbacks are frequent.
_HISTORY_STEPS, _MAX_RECENT_ROLLBACKS = 6, 1


def fit(engine: Engine, config: OptimizerConfig, batches: Iterable[Batch], speculates: bool) -> Iterator[StepRecord]:
    """Takes one optimizer step for each batch, and yields its record. `speculates` turns on post-validation."""
    if engine.layout.schedule.weight_versions > 1:
        yield from PipeDreamLoop(engine, config, batches)
    else:
        yield from _FlushingLoop(engine, config, batches, speculates)


class _FlushingLoop(TrainingLoop):
    """Steps on one version of the weights, with post-validation (Qi et al., 2024) while that pays."""

    def __init__(self, engine: Engine, config: OptimizerConfig, batches: Iterable[Batch], speculates: bool) -> None:
        super().__init__(engine, config, batches, prefetch=int(speculates))
        self._speculates = speculates
        self._unused = frozenset[str]()  # the weights without a gradient in the latest step
        self._needed_rollback: deque[bool] = deque(maxlen=_HISTORY_STEPS)

    def _run_step(self) -> PendingUpdate:
        sums = self._engine.run(self._peek())
        assert sums is not None
        return PendingUpdate(self._engine, self._config, sums, self._peek(), self._speculates)

    def _finish_update(self, update: PendingUpdate) -> PendingUpdate | None:
        next_update = None
        if self._speculates and self._peek(1).is_runnable() and sum(self._needed_rollback) <= _MAX_RECENT_ROLLBACKS:
            next_update = self._run_speculatively(update)
        if next_update is None:
            self._sync_loss_report(update)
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
        batch = self._peek(1)
        try:
            sums = self._engine.run(batch, try_commit)
        except BaseException:
            update.rollback()
            raise
        return None if sums is None else PendingUpdate(self._engine, self._config, sums, batch, speculates=True)
