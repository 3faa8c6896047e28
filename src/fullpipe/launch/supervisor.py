"""Watch a job until it ends, and find the first cause if it fails.

Our launcher has one supervisor for all its ranks, and under torchrun each rank has its own. They differ only in how
they hear of the ranks and how they pass a signal on.
"""

import math
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait

from fullpipe.launch.failure import Failure, failure_from_signal
from fullpipe.launch.hangs import SILENCE_SECONDS, HangDetector
from fullpipe.launch.signals import SignalPipe
from fullpipe.launch.watchdog import HEARTBEAT_SECONDS, Stopwatch

SETTLE_SECONDS = SILENCE_SECONDS + HEARTBEAT_SECONDS


class Supervisor(ABC):
    def __init__(self, inbox: SignalPipe, links: Sequence[Connection] = ()) -> None:
        self.signal_pipe, self.links, self.detector = inbox, links, HangDetector()
        self.secondary_failure: Failure | None = None  # the first complaint of a lost peer
        self.signals: list[int] = []

    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def poll_ranks(self) -> Iterator[Failure]:
        """Give the detector the beats that have come, and yield the failures."""

    @abstractmethod
    def forward_signal(self, number: int) -> Failure | None:
        """Turn a signal into a request to stop, or into the failure that ends the job."""

    def supervise(self) -> Failure | None:
        """A lost peer counts as the cause only if, after a while, nothing has come that explains it."""
        stopwatch, deadline = Stopwatch(), math.inf
        while not self.finished() and time.monotonic() < deadline:
            wait(
                [self.signal_pipe.fileno(), *self.links],
                HEARTBEAT_SECONDS / 5 if self.secondary_failure else HEARTBEAT_SECONDS,
            )
            self.detector.observe({}, stopwatch.lap())
            for failure in self.poll_ranks():
                if not failure.secondary:
                    return failure
                if not self.secondary_failure:
                    self.secondary_failure, deadline = failure, time.monotonic() + SETTLE_SECONDS
            if cause := self._handle_signals() or self.detector.find_hang():
                return cause
        return self.secondary_failure

    def _handle_signals(self) -> Failure | None:
        for number in self.signal_pipe.read():
            if failure := self.forward_signal(number):
                return failure
            if self.signals and number == signal.SIGINT:
                return failure_from_signal(number)
            self.signals.append(number)
        return None
