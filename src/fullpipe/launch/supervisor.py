"""The loop that supervises a job until it ends, and finds the root cause if it fails or hangs."""

import math
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait

from fullpipe.launch.failure import Failure, failure_from_signal
from fullpipe.launch.signals import SignalPipe
from fullpipe.launch.watchdog import HEARTBEAT_SECONDS, Heartbeat, Stopwatch

SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS
SETTLE_SECONDS = SILENCE_SECONDS + HEARTBEAT_SECONDS


class HangDetector:
    """Tracks each rank's latest heartbeat, to tell whether the job hangs and which rank holds the others up."""

    def __init__(self) -> None:
        self.heartbeats: dict[int, Heartbeat] = {}
        self._silence: dict[int, float] = {}

    def observe(self, heartbeats: Mapping[int, Heartbeat], seconds: float) -> None:
        """Records new heartbeats, `seconds` after the previous call."""
        self._silence = {rank: silence + seconds for rank, silence in self._silence.items()}
        for rank, heartbeat in heartbeats.items():
            if heartbeat != self.heartbeats.get(rank):
                self.heartbeats[rank], self._silence[rank] = heartbeat, 0.0

    def silent_ranks(self) -> list[int]:
        return sorted(rank for rank, silence in self._silence.items() if silence >= SILENCE_SECONDS)

    def find_hang(self) -> Failure | None:
        """Returns a failure if no rank has made progress for the timeout, and the timeout applies to one of them."""
        silent = self.silent_ranks()
        live = [beat for rank, beat in self.heartbeats.items() if rank not in silent]
        timed = {rank: beat for rank, beat in self.heartbeats.items() if beat.timeout_applies}
        limit = min((beat.limit for beat in timed.values()), default=None)
        if limit is None or any(beat.stalled_seconds < limit for beat in live):
            return None
        if all(rank in silent and self._silence[rank] < limit for rank in timed):
            return None
        tail = f"no progress for {limit:g} s (the timeout)"
        frozen = [rank for rank in silent if not self.heartbeats[rank].finished]
        if frozen:
            phase = self.heartbeats[frozen[0]].phase
            seen = f", last seen in {phase}" if phase else ""
            return Failure(f"rank {frozen[0]} hangs: it is frozen or unreachable{seen}; {tail}", frozen_rank=frozen[0])
        return Failure(f"{self._describe_stuck_rank()}; {tail}")

    def _describe_stuck_rank(self) -> str:
        beats = sorted(self.heartbeats.items())
        busy = [(rank, beat) for rank, beat in beats if not beat.waiting or beat.finished]
        if not busy:
            phases = ", ".join(f"rank {rank} in {beat.phase or beat.source_line}" for rank, beat in beats[:8])
            return f"the ranks wait for each other, as when they make different calls: {phases}"
        rank, heartbeat = min(busy, key=lambda pair: (pair[1].finished, not pair[1].timeout_applies))
        if heartbeat.finished:
            return f"rank {rank} finished while other ranks still wait for it"
        where = f"in {heartbeat.phase}" if heartbeat.phase else "outside the pipeline's calls"
        return f"rank {rank} hangs {where}, at {heartbeat.source_line}"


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
            pause = HEARTBEAT_SECONDS / 5 if self.secondary_failure else HEARTBEAT_SECONDS
            wait([self.signal_pipe.fileno(), *self.links], pause)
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
