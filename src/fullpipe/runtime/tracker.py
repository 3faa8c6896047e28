"""What the training loop keeps track of: the batches that are coming, and the record of each step that is done."""

import math
import time
from collections import deque
from collections.abc import Iterable

from fullpipe.runtime.batching import Batch, PendingBatch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.update import OptimizerConfig, PendingUpdate


class StepTracker:
    def __init__(self, engine: Engine, rule: OptimizerConfig, batches: Iterable[Batch], ahead: int) -> None:
        """Ranks can compare the batches that are read `ahead` without waiting for each other."""
        self._engine, self._config, self._batches, self._ahead = engine, rule, iter(batches), ahead
        self._prefetched: deque[PendingBatch] = deque()
        self._next_step = engine.step
        self.step_started = time.perf_counter()

    def peek(self, later: int = 0) -> PendingBatch:
        """The batch of the first step that has no record yet, or of one that many steps `later`."""
        while len(self._prefetched) <= later + self._ahead:
            self._prefetched.append(
                self._engine.prepare_batch(next(self._batches, None), self._next_step, self._config.objective)
            )
            self._next_step += 1
        return self._prefetched[later]

    def has_more(self, later: PendingUpdate | None) -> bool:
        """Whether there is a step to take. `later` is its update, if it has run already."""
        if self.peek().has_background_failure():
            self.drain(later)
            self._engine.raise_background_failure(self.peek())
        return self.peek().is_runnable()

    def sync_loss_report(self, update: PendingUpdate, later: PendingUpdate | None = None) -> None:
        """It may raise on all ranks, so the sums that are under way end first."""
        if update.totals.has_loss_report:
            self.drain(later)
            update.sync_loss_report()

    def record_step(self, update: PendingUpdate) -> StepRecord:
        """Count a step whose update stands."""
        totals, rate = update.totals, self._config.optimizer.param_groups[0].get("lr")
        lr = math.nan if rate is None else float(rate)  # transformers' Adafactor has none by default
        if self._config.scheduler is not None:
            self._config.scheduler.step()
        self._engine.step += 1
        intake = self._prefetched.popleft()
        self._engine.sum_metrics(intake, totals.has_metrics)
        seconds, step = time.perf_counter() - self.step_started, self._engine.step
        tokens, real, labelled = intake.token_counts()
        return StepRecord(
            step,
            totals.loss,
            totals.grad_norm,
            not totals.is_finite,
            lr,
            tokens,
            seconds,
            totals.bubble,
            totals.peak_memory,
            dict(self._engine.metrics),
            self._engine.load.imbalance(totals.expert_tokens) if self._engine.load else None,
            real,
            labelled,
            totals.accuracy,
            totals.busy_seconds,
        )

    def drain(self, update: PendingUpdate | None = None) -> None:
        """Let the sums that are under way end, so that the process may."""
        for intake in self._prefetched:
            intake.wait()
        if update is not None:
            update.wait()
