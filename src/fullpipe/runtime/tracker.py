"""What the training loop keeps track of: the batches that are coming, and the record of each step that is done."""

import math
import time
from collections import deque
from collections.abc import Iterable

from fullpipe.runtime.batching import Batch, Intake
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.update import Rule, Update


class StepTracker:
    def __init__(self, engine: Engine, rule: Rule, batches: Iterable[Batch], ahead: int) -> None:
        """Ranks can compare the batches that are read `ahead` without waiting for each other."""
        self._engine, self._rule, self._batches, self._ahead = engine, rule, iter(batches), ahead
        self._coming: deque[Intake] = deque()
        self._taken = engine.step
        self.since = time.perf_counter()

    def peek(self, later: int = 0) -> Intake:
        """The batch of the first step that has no record yet, or of one that many steps `later`."""
        while len(self._coming) <= later + self._ahead:
            self._coming.append(self._engine.take(next(self._batches, None), self._taken, self._rule.objective))
            self._taken += 1
        return self._coming[later]

    def has_more(self, later: Update | None) -> bool:
        """Whether there is a step to take. `later` is its update, if it has run already."""
        if self.peek().has_alarm():
            self.finish(later)
            self._engine.raise_alarm(self.peek())
        return self.peek().is_sound()

    def share_report(self, update: Update, later: Update | None = None) -> None:
        """It may raise on all ranks, so the sums that are under way end first."""
        if update.totals.has_report:
            self.finish(later)
            update.share_report()

    def close(self, update: Update) -> StepRecord:
        """Count a step whose update stands."""
        totals, rate = update.totals, self._rule.optimizer.param_groups[0].get("lr")
        lr = math.nan if rate is None else float(rate)  # transformers' Adafactor has none by default
        if self._rule.scheduler is not None:
            self._rule.scheduler.step()
        self._engine.step += 1
        intake = self._coming.popleft()
        self._engine.sum_metrics(intake, totals.has_metrics)
        seconds, step = time.perf_counter() - self.since, self._engine.step
        tokens, real, labelled = intake.tokens()
        return StepRecord(
            step,
            totals.loss,
            totals.norm,
            not totals.finite,
            lr,
            tokens,
            seconds,
            totals.bubble,
            totals.peak_memory,
            dict(self._engine.metrics),
            self._engine.load.imbalance(totals.load) if self._engine.load else None,
            real,
            labelled,
            totals.accuracy,
            totals.busy,
        )

    def finish(self, update: Update | None = None) -> None:
        """Let the sums that are under way end, so that the process may."""
        for intake in self._coming:
            intake.wait()
        if update is not None:
            update.wait()
