"""The loop that supervises a job until it ends, and finds the root cause if it fails."""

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
    """Watches a job's ranks for failures, hangs and signals.

    fullpipe's launcher has one supervisor for all its ranks, and under torchrun each rank has its own. They differ only
    in how they get the heartbeats and how they forward a signal.
    """

    def __init__(self, signal_pipe: SignalPipe, links: Sequence[Connection] = ()) -> None:
        self.signal_pipe, self.links = signal_pipe, links
        self.detector = HangDetector()
        self.secondary_failure: Failure | None = None  # the first complaint of a lost peer
        self.signals: list[int] = []

    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def poll_ranks(self) -> Iterator[Failure]:
        """Gives the detector the heartbeats that have arrived, and yields the failures."""

    @abstractmethod
    def forward_signal(self, number: int) -> Failure | None:
        """Asks the ranks to stop gracefully, or returns the failure with which this signal ends the job."""

    def supervise(self) -> Failure | None:
        """Blocks until the job ends, and returns its failure, if any.

        A lost connection to a peer counts as the cause only if nothing that explains it arrives within a few seconds.
        """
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
