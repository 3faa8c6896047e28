"""The record of when each op ran, which the simulator and the executor both produce."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fullpipe.schedule.ops import Op


class Event(NamedTuple):
    op: Op
    start: float
    end: float


def sorted_by_end(events: Iterable[Event]) -> tuple[Event, ...]:
    """Sorts stably, so that ops that end together, as those of no cost do, stay in causal order."""
    return tuple(sorted(events, key=lambda event: event.end))


@dataclass(frozen=True)
class Timeline:
    """The timed ops of one step. `events[r]` are rank r's ops in order, on a clock that starts with the step."""

    placement: tuple[int, ...]
    events: tuple[tuple[Event, ...], ...]
    slices: int = 1  # of a micro-batch, as in `Schedule`

    @property
    def makespan(self) -> float:
        """The time at which the last op ends."""
        return max((events[-1].end for events in self.events if events), default=0.0)

    @property
    def busy(self) -> float:
        """The time that a rank spends computing, averaged over ranks."""
        return sum(event.end - event.start for events in self.events for event in events) / len(self.events)

    @property
    def bubble(self) -> float:
        """The share of the step for which the average rank idles."""
        return _idle_share(self.busy, self.makespan)

    @property
    def bubble_overhead(self) -> float:
        """The average rank's idle time divided by its computing time."""
        busy = self.busy
        return max(0.0, self.makespan - busy) / busy if busy else 0.0

    @property
    def span_bubble(self) -> float:
        """The idle share of the longest span from a rank's first op to its last, which presumes that steps overlap."""
        span = max((events[-1].end - events[0].start for events in self.events if events), default=0.0)
        return _idle_share(self.busy, span)


def _idle_share(busy: float, total: float) -> float:
    return max(0.0, total - busy) / total if total else 0.0
