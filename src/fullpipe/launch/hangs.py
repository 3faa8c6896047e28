"""Tell from the ranks' beats whether the job hangs, and which rank holds the others up."""

from collections.abc import Mapping

from fullpipe.launch.failure import Failure
from fullpipe.launch.watchdog import HEARTBEAT_SECONDS, Heartbeat

SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS


class HangDetector:
    def __init__(self) -> None:
        self.heartbeats: dict[int, Heartbeat] = {}
        self._silence: dict[int, float] = {}

    def observe(self, statuses: Mapping[int, Heartbeat], seconds: float) -> None:
        """Take in the latest beats, `seconds` after the last call."""
        self._silence = {rank: silence + seconds for rank, silence in self._silence.items()}
        for rank, status in statuses.items():
            if status != self.heartbeats.get(rank):
                self.heartbeats[rank], self._silence[rank] = status, 0.0

    def silent_ranks(self) -> list[int]:
        return sorted(rank for rank, silence in self._silence.items() if silence >= SILENCE_SECONDS)

    def find_hang(self) -> Failure | None:
        """A job hangs if no rank has moved for the timeout, and one of them is where it should."""
        silent = self.silent_ranks()
        live = {rank: status for rank, status in sorted(self.heartbeats.items()) if rank not in silent}
        limit = min((status.limit for status in self.heartbeats.values() if status.timeout_applies), default=None)
        if limit is None or any(status.stalled_seconds < limit for status in live.values()):
            return None
        if not any(status.timeout_applies for status in live.values()) and not any(
            self.heartbeats[rank].timeout_applies and self._silence[rank] >= limit for rank in silent
        ):
            return None
        tail = f"no progress for {limit:g} s (the timeout)"
        if frozen := [rank for rank in silent if not self.heartbeats[rank].finished]:
            place = self.heartbeats[frozen[0]].phase
            seen = f", last seen in {place}" if place else ""
            return Failure(f"rank {frozen[0]} hangs: it is frozen or unreachable{seen}; {tail}", frozen_rank=frozen[0])
        return Failure(f"{self._describe_stuck_rank()}; {tail}")

    def _describe_stuck_rank(self) -> str:
        statuses = sorted(self.heartbeats.items())
        busy = [(rank, status) for rank, status in statuses if not status.waiting or status.finished]
        if not busy:
            places = ", ".join(f"rank {rank} in {status.phase or status.source_line}" for rank, status in statuses[:8])
            return f"the ranks wait for each other, as when they make different calls: {places}"
        rank, status = min(busy, key=lambda pair: (pair[1].finished, not pair[1].timeout_applies))
        if status.finished:
            return f"rank {rank} finished while other ranks still wait for it"
        where = f"in {status.phase}" if status.phase else "outside the pipeline's calls"
        return f"rank {rank} hangs {where}, at {status.source_line}"
