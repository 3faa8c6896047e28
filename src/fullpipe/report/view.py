"""A timeline with what it takes to show it. Simulated and measured steps are shown alike."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from fullpipe.schedule import Costs, Kind, Schedule, Timeline, dataflow, peak_memory


@dataclass(frozen=True)
class TimelineView:
    name: str
    timeline: Timeline
    costs: Costs  # only the memory is read: times come from the timeline
    note: str = ""

    @cached_property
    def schedule(self) -> Schedule:
        orders = tuple(tuple(event.op for event in events) for events in self.timeline.events)
        return Schedule(self.timeline.placement, orders, self.name, self.timeline.slices)

    def label(self, unit: int) -> str:
        """An op's micro-batch, and after a point its slice."""
        return ".".join(map(str, self.microbatch_and_slice(unit).values()))

    def microbatch_and_slice(self, unit: int) -> dict[str, int]:
        microbatch, slice = divmod(unit, self.timeline.slices)
        return {"microbatch": microbatch, "slice": slice} if self.timeline.slices > 1 else {"microbatch": microbatch}

    @cached_property
    def chunks(self) -> int:
        return self.schedule.chunks

    @cached_property
    def chunk_of(self) -> tuple[int, ...]:
        """For each stage, how many earlier stages share its rank."""
        placement = self.timeline.placement
        return tuple(placement[:stage].count(rank) for stage, rank in enumerate(placement))

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(op.kind for order in self.schedule.orders for op in order)

    @cached_property
    def peak_memory(self) -> tuple[float, ...]:
        return peak_memory(self.schedule, self.costs)

    @cached_property
    def messages(self) -> dict[tuple[int, int], int]:
        """For each pair of ranks that talk, the messages between them in a step, both ways together."""
        schedule, counts = self.schedule, Counter[tuple[int, int]]()
        for message in dataflow(schedule).producers:
            low, high = sorted((message.source, message.target))
            if low != high and (schedule.trains or not message.is_gradient):
                counts[low, high] += schedule.units
        return dict(counts)
