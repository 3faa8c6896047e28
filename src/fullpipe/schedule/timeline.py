"""When each op ran. The simulator and the executor both give one."""

from dataclasses import dataclass
from typing import NamedTuple

from fullpipe.schedule.ops import Op


class Event(NamedTuple):
    op: Op
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """`events[r]` are rank r's ops in order, on a clock that starts with the step."""

    placement: tuple[int, ...]
    events: tuple[tuple[Event, ...], ...]
    slices: int = 1  # of a micro-batch, as in `Schedule`

    @property
    def makespan(self) -> float:
        return max((events[-1].end for events in self.events if events), default=0.0)

    @property
    def busy(self) -> float:
        """The time that a rank spends computing, averaged over ranks."""
        return sum(event.end - event.start for events in self.events for event in events) / len(self.events)

    @property
    def bubble(self) -> float:
        """Idle time over the whole step."""
        return _idle_share(self.busy, self.makespan)

    @property
    def bubble_overhead(self) -> float:
        """Idle time over useful time."""
        busy = self.busy
        return max(0.0, self.makespan - busy) / busy if busy else 0.0

    @property
    def span_bubble(self) -> float:
        """Idle time over the longest single rank's span, which presumes that steps overlap."""
        span = max((events[-1].end - events[0].start for events in self.events if events), default=0.0)
        return _idle_share(self.busy, span)


def _idle_share(busy: float, total: float) -> float:
    return max(0.0, total - busy) / total if total else 0.0
