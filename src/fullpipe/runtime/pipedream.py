"""PipeDream-2BW (Narayanan et al., 2021): 1F1B that never flushes, on two versions of the weights.

Step t + 1 starts before step t has ended, so it runs on the weights from before step t's update. That update is made
within step t + 1, just before step t + 2 starts, and overwrites the version that step t ran on.
"""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.runtime.batching import PendingBatch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.tracker import StepTracker
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate
from fullpipe.schedule import Message, Op
from fullpipe.stages.weight_store import Version, WeightStore
from fullpipe.stages.work import StageWork, Tensors


class _Step(NamedTuple):
    work: StageWork
    microbatches: int
    version: Version
    intake: PendingBatch


class PipeDreamLoop:
    def __init__(self, engine: Engine, rule: OptimizerConfig, tracker: StepTracker) -> None:
        self._engine, self._rule, self._tracker = engine, rule, tracker
        self._executor, self._store = engine.make_executor(), engine.local_model.store
        self._store.start()
        self._versions = cycle((self._store.older, self._store.newer))
        self._next = self._step(tracker.peek())

    def run(self, before: PendingUpdate | None = None) -> PendingUpdate:
        """The rest of a step and the start of the next, with the update of the step `before` in between."""
        engine, executor, rank, begun = self._engine, self._executor, self._engine.mesh.pp_rank, before is not None
        step, self._next = self._next, self._step(self._tracker.peek(1 + begun))
        code = engine.programs.window(step.microbatches, self._next.microbatches, begun)[rank]
        both = _TwoSteps(self._store, step, self._next)
        try:
            engine.execute(executor, code, both, True, partial(self._apply, before) if before else None)
        finally:
            self._store.use(self._store.newer)
        executor.mailbox = {
            key.for_microbatch(key.microbatch - step.microbatches): one for key, one in executor.mailbox.items()
        }
        return PendingUpdate(engine, self._rule, engine.local_sums(step.work, step.intake), step.intake)

    def settle(self, update: PendingUpdate) -> PendingUpdate | None:
        later = self.run(update) if self._tracker.peek(1).is_runnable() else None
        if later is None:
            self._apply(update)
        self._tracker.sync_loss_report(update, later)
        return later

    def _apply(self, update: PendingUpdate) -> bool:
        if not update.totals.has_loss_report:  # here that is always a failure, which `settle` raises
            update.apply()
        self._store.advance()
        return True

    def _step(self, intake: PendingBatch) -> _Step:
        findings = self._engine.loss_parameters.tracker
        microbatches = intake.microbatches(findings)[0] if intake.is_runnable() else []
        return _Step(
            self._engine.make_work(microbatches, training=True), len(microbatches), next(self._versions), intake
        )


class _TwoSteps:
    """The work of two steps, whose micro-batches count on from the first to the second."""

    def __init__(self, store: WeightStore, step: _Step, later: _Step) -> None:
        self._store, self._step, self._later, self.flow = store, step, later, step.work.flow

    def specs(self, message: Message, sending: bool) -> list[TensorSpec] | None:
        step, index = self._find(message.microbatch)
        return step.work.specs(message.for_microbatch(index), sending)

    def compute(self, op: Op, given: Sequence[Tensors]) -> Sequence[Tensors]:
        step, index = self._find(op.microbatch)
        self._store.use(step.version)
        return step.work.compute(op._replace(microbatch=index), given)

    def _find(self, index: int) -> tuple[_Step, int]:
        own = self._step.microbatches
        return (self._step, index) if index < own else (self._later, index - own)
