"""The one training loop, with its prefetched batches and its records. Subclasses say when an update is committed."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator

from fullpipe.runtime.batching import Batch, PendingBatch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate


class TrainingLoop(ABC):
    """An iterable that takes one optimizer step for each batch, and yields its record."""

    def __init__(self, engine: Engine, config: OptimizerConfig, batches: Iterable[Batch], prefetch: int) -> None:
        """`prefetch` batches are read early, so that the ranks can compare them without waiting for each other."""
        self._engine, self._config = engine, config
        self._batches, self._prefetch = iter(batches), prefetch
        self._prefetched: deque[PendingBatch] = deque()
        self._next_step = engine.step
        self._step_started = time.perf_counter()

    def __iter__(self) -> Iterator[StepRecord]:
        next_update = None  # the next step's, if that step ran while this step's update was committed
        while self._has_next_step(next_update):
            update = next_update or self._run_step()
            next_update = self._finish_update(update)
            try:
                yield self._record_step(update)
            except GeneratorExit:
                self._drain(next_update)
                raise
            if update.totals.stop:
                return self._drain(next_update)
            self._step_started = time.perf_counter()  # the caller's time between two records counts for neither
        self._drain()
        self._peek().raise_if_invalid()

    @abstractmethod
    def _run_step(self) -> PendingUpdate:
        """Runs the next batch forward and backward, and returns its update."""

    @abstractmethod
    def _finish_update(self, update: PendingUpdate) -> PendingUpdate | None:
        """Applies `update` for good. Returns the next step's update if that step ran meanwhile."""

    def _peek(self, offset: int = 0) -> PendingBatch:
        """Returns the batch of the first step that has no record yet, or of the step `offset` steps after that one."""
        while len(self._prefetched) <= offset + self._prefetch:
            batch = next(self._batches, None)
            self._prefetched.append(self._engine.prepare_batch(batch, self._next_step, self._config.objective))
            self._next_step += 1
        return self._prefetched[offset]

    def _has_next_step(self, next_update: PendingUpdate | None) -> bool:
        """Returns whether there is a step to take. `next_update` is that step's update, if it has run already."""
        if self._peek().has_background_failure():
            self._drain(next_update)
            self._engine.raise_background_failure(self._peek())
        return self._peek().is_runnable()

    def _sync_loss_report(self, update: PendingUpdate, next_update: PendingUpdate | None = None) -> None:
        """Shares the update's loss report, if it has one. That may raise, so the all-reduces in flight end first."""
        if update.totals.has_loss_report:
            self._drain(next_update)
            update.sync_loss_report()

    def _record_step(self, update: PendingUpdate) -> StepRecord:
        """Advances the step counter and the learning rate scheduler past a committed update, and returns its record."""
        engine, totals = self._engine, update.totals
        rate = self._config.optimizer.param_groups[0].get("lr")
        lr = math.nan if rate is None else float(rate)  # transformers' Adafactor has none by default
        if self._config.scheduler is not None:
            self._config.scheduler.step()
        engine.step += 1
        batch = self._prefetched.popleft()
        engine.sum_metrics(update.local_metrics, totals.has_metrics)
        counts, expert_load = batch.totals, engine.hooks.expert_load
        return StepRecord(
            step=engine.step,
            loss=totals.loss,
            grad_norm=totals.grad_norm,
            skipped=not totals.is_finite,
            lr=lr,
            tokens=round(counts.tokens),
            seconds=time.perf_counter() - self._step_started,
            bubble=totals.bubble,
            peak_memory=totals.peak_memory,
            metrics=dict(engine.metrics),
            expert_imbalance=expert_load.imbalance(totals.expert_tokens) if expert_load else None,
            real_tokens=round(counts.real_tokens),
            labelled_tokens=round(counts.loss_weight),
            token_accuracy=totals.accuracy,
            busy_seconds=totals.busy_seconds,
            shared_tokens=round(counts.shared_tokens),
        )

    def _drain(self, update: PendingUpdate | None = None) -> None:
        """Waits for the all-reduces of the prefetched batches and of `update`, so that the process may exit."""
        for batch in self._prefetched:
            batch.wait()
        if update is not None:
            update.wait()
