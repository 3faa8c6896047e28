"""Hang detection from the ranks' heartbeats."""

from collections.abc import Mapping

from fullpipe.launch.failure import Failure
from fullpipe.launch.watchdog import HEARTBEAT_SECONDS, Heartbeat

SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS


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
        """Returns the ranks whose heartbeats have stopped arriving."""
        return sorted(rank for rank, silence in self._silence.items() if silence >= SILENCE_SECONDS)

    def find_hang(self) -> Failure | None:
        """Returns a failure if no rank has made progress for the timeout, and the timeout applies to one of them."""
        silent = self.silent_ranks()
        live = {rank: heartbeat for rank, heartbeat in sorted(self.heartbeats.items()) if rank not in silent}
        limit = min(
            (heartbeat.limit for heartbeat in self.heartbeats.values() if heartbeat.timeout_applies), default=None
        )
        if limit is None or any(heartbeat.stalled_seconds < limit for heartbeat in live.values()):
            return None
        if not any(heartbeat.timeout_applies for heartbeat in live.values()) and not any(
            self.heartbeats[rank].timeout_applies and self._silence[rank] >= limit for rank in silent
        ):
            return None
        tail = f"no progress for {limit:g} s (the timeout)"
        frozen = [rank for rank in silent if not self.heartbeats[rank].finished]
        if frozen:
            phase = self.heartbeats[frozen[0]].phase
            seen = f", last seen in {phase}" if phase else ""
            return Failure(f"rank {frozen[0]} hangs: it is frozen or unreachable{seen}; {tail}", frozen_rank=frozen[0])
        return Failure(f"{self._describe_stuck_rank()}; {tail}")

    def _describe_stuck_rank(self) -> str:
        heartbeats = sorted(self.heartbeats.items())
        busy = [(rank, heartbeat) for rank, heartbeat in heartbeats if not heartbeat.waiting or heartbeat.finished]
        if not busy:
            phases = ", ".join(
                f"rank {rank} in {heartbeat.phase or heartbeat.source_line}" for rank, heartbeat in heartbeats[:8]
            )
            return f"the ranks wait for each other, as when they make different calls: {phases}"
        rank, heartbeat = min(busy, key=lambda pair: (pair[1].finished, not pair[1].timeout_applies))
        if heartbeat.finished:
            return f"rank {rank} finished while other ranks still wait for it"
        where = f"in {heartbeat.phase}" if heartbeat.phase else "outside the pipeline's calls"
        return f"rank {rank} hangs {where}, at {heartbeat.source_line}"
