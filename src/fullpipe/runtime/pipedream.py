"""PipeDream-2BW (Narayanan et al., 2021): 1F1B that never flushes, on two versions of the weights.

Step t + 1 starts before step t has ended, so it runs on the weights from before step t's update. That update is made
within step t + 1, just before step t + 2 starts, and overwrites the version that step t ran on.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.runtime.batching import Batch, PendingBatch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.loop import TrainingLoop
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate
from fullpipe.schedule import Message, Op
from fullpipe.stages.weight_store import Version, WeightStore
from fullpipe.stages.work import StageWork, Tensors


class _Step(NamedTuple):
    work: StageWork
    num_microbatches: int
    version: Version
    batch: PendingBatch


class PipeDreamLoop(TrainingLoop):
    def __init__(self, engine: Engine, config: OptimizerConfig, batches: Iterable[Batch]) -> None:
        super().__init__(engine, config, batches, prefetch=1)
        self._executor = engine.make_executor()  # kept, since its mailbox carries tensors from one step into the next
        self._store = engine.local_model.store
        self._store.start()
        self._versions = cycle((self._store.older, self._store.newer))
        self._next = self._prepare_step(self._peek())

    def _run_step(self, previous: PendingUpdate | None = None) -> PendingUpdate:
        """Runs the rest of a step and the warm-up of the next, and between the two applies the `previous` update."""
        engine, executor = self._engine, self._executor
        is_warmed_up = previous is not None
        step, self._next = self._next, self._prepare_step(self._peek(1 + is_warmed_up))
        program = engine.programs.window(step.num_microbatches, self._next.num_microbatches, is_warmed_up)
        commit = partial(self._apply, previous) if previous else None
        try:
            engine.execute(executor, program, _TwoStepWork(self._store, step, self._next), training=True, commit=commit)
        finally:
            self._store.use(self._store.newer)
        executor.mailbox = {
            message.for_microbatch(message.microbatch - step.num_microbatches): tensors
            for message, tensors in executor.mailbox.items()
        }
        return PendingUpdate(engine, self._config, engine.local_sums(step.work, step.batch), step.batch)

    def _finish_update(self, update: PendingUpdate) -> PendingUpdate | None:
        next_update = self._run_step(update) if self._peek(1).is_runnable() else None
        if next_update is None:
            self._apply(update)
        self._sync_loss_report(update, next_update)
        return next_update

    def _apply(self, update: PendingUpdate) -> bool:
        if not update.totals.has_loss_report:  # here that is always a failure, which `_finish_update` raises
            update.apply()
        self._store.advance()
        return True

    def _prepare_step(self, batch: PendingBatch) -> _Step:
        microbatches = batch.microbatches(self._engine.loss_parameters.tracker) if batch.is_runnable() else {}
        work = self._engine.hooks.make_work(microbatches, training=True)
        return _Step(work, len(microbatches), next(self._versions), batch)


class _TwoStepWork:
    """The work of two steps, each on its own version of the weights. The second's micro-batches follow the first's."""

    def __init__(self, store: WeightStore, first: _Step, second: _Step) -> None:
        self._store = store
        self._first, self._second = first, second
        self.flow = first.work.flow

    def specs(self, message: Message, sending: bool) -> list[TensorSpec] | None:
        step, index = self._locate(message.microbatch)
        return step.work.specs(message.for_microbatch(index), sending)

    def compute(self, op: Op, given: Sequence[Tensors]) -> Sequence[Tensors]:
        step, index = self._locate(op.microbatch)
        self._store.use(step.version)
        return step.work.compute(op._replace(microbatch=index), given)

    def _locate(self, microbatch: int) -> tuple[_Step, int]:
        """Returns the step that a micro-batch belongs to, and its index within that step."""
        count = self._first.num_microbatches
        return (self._first, microbatch) if microbatch < count else (self._second, microbatch - count)
