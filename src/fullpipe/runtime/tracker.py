"""The training loop's bookkeeping: the prefetched batches, and the record of each finished step."""

import math
import time
from collections import deque
from collections.abc import Iterable

from fullpipe.runtime.batching import Batch, PendingBatch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate


class StepTracker:
    """A queue of the coming steps' batches, from which each finished step is taken with its `StepRecord`."""

    def __init__(self, engine: Engine, config: OptimizerConfig, batches: Iterable[Batch], prefetch: int) -> None:
        """`prefetch` batches are read early, so that the ranks can compare them without waiting for each other."""
        self._engine = engine
        self._config = config
        self._batches = iter(batches)
        self._prefetch = prefetch
        self._prefetched: deque[PendingBatch] = deque()
        self._next_step = engine.step
        self.step_started = time.perf_counter()

    def peek(self, offset: int = 0) -> PendingBatch:
        """Returns the batch of the first step that has no record yet, or of the step `offset` steps after that one."""
        while len(self._prefetched) <= offset + self._prefetch:
            batch = next(self._batches, None)
            self._prefetched.append(self._engine.prepare_batch(batch, self._next_step, self._config.objective))
            self._next_step += 1
        return self._prefetched[offset]

    def has_next_step(self, next_update: PendingUpdate | None) -> bool:
        """Returns whether there is a step to take. `next_update` is that step's update, if it has run already."""
        if self.peek().has_background_failure():
            self.drain(next_update)
            self._engine.raise_background_failure(self.peek())
        return self.peek().is_runnable()

    def sync_loss_report(self, update: PendingUpdate, next_update: PendingUpdate | None = None) -> None:
        """Shares the update's loss report, if it has one. That may raise, so the all-reduces in flight end first."""
        if update.totals.has_loss_report:
            self.drain(next_update)
            update.sync_loss_report()

    def record_step(self, update: PendingUpdate) -> StepRecord:
        """Advances the step counter and the learning rate scheduler past a committed update, and returns its record."""
        engine, totals = self._engine, update.totals
        rate = self._config.optimizer.param_groups[0].get("lr")
        lr = math.nan if rate is None else float(rate)  # transformers' Adafactor has none by default
        if self._config.scheduler is not None:
            self._config.scheduler.step()
        engine.step += 1
        batch = self._prefetched.popleft()
        engine.sum_metrics(batch, totals.has_metrics)
        counts, expert_load = batch.token_counts(), engine.hooks.expert_load
        return StepRecord(
            step=engine.step,
            loss=totals.loss,
            grad_norm=totals.grad_norm,
            skipped=not totals.is_finite,
            lr=lr,
            tokens=counts.padded,
            seconds=time.perf_counter() - self.step_started,
            bubble=totals.bubble,
            peak_memory=totals.peak_memory,
            metrics=dict(engine.metrics),
            expert_imbalance=expert_load.imbalance(totals.expert_tokens) if expert_load else None,
            real_tokens=counts.real,
            labelled_tokens=counts.labelled,
            token_accuracy=totals.accuracy,
            busy_seconds=totals.busy_seconds,
        )

    def drain(self, update: PendingUpdate | None = None) -> None:
        """Waits for the all-reduces of the prefetched batches and of `update`, so that the process may exit."""
        for batch in self._prefetched:
            batch.wait()
        if update is not None:
            update.wait()
