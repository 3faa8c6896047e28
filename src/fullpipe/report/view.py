"""A timeline with what it takes to draw it. Simulated and measured steps are drawn alike."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from fullpipe.schedule import Costs, Kind, Schedule, Timeline, dataflow, memory_over_time, peak_memory


@dataclass(frozen=True)
class TimelineView:
    """A named timeline, with the figures that reports derive from it."""

    name: str
    timeline: Timeline
    costs: Costs  # only the memory is read: times come from the timeline
    note: str = ""

    @cached_property
    def schedule(self) -> Schedule:
        orders = tuple(tuple(event.op for event in events) for events in self.timeline.events)
        return Schedule(self.timeline.placement, orders, self.name, self.timeline.slices)

    def label(self, unit: int) -> str:
        """Returns the label for an op's `microbatch` index: "3", or with slices "3.1"."""
        return ".".join(map(str, self.microbatch_and_slice(unit).values()))

    def microbatch_and_slice(self, unit: int) -> dict[str, int]:
        """Splits an op's `microbatch` index, which counts slices, into its named parts."""
        microbatch, slice = divmod(unit, self.timeline.slices) if unit >= 0 else (unit, 0)
        return {"microbatch": microbatch, "slice": slice} if self.timeline.slices > 1 else {"microbatch": microbatch}

    @cached_property
    def chunks(self) -> int:
        return self.schedule.chunks

    @cached_property
    def chunk_of(self) -> tuple[int, ...]:
        """For each stage, the number of earlier stages on its rank."""
        placement = self.timeline.placement
        return tuple(placement[:stage].count(rank) for stage, rank in enumerate(placement))

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(op.kind for order in self.schedule.orders for op in order)

    @cached_property
    def peak_memory(self) -> tuple[float, ...]:
        """Each rank's peak of activations, where 1 is one micro-batch's on all of the rank's stages."""
        curves = memory_over_time(self.timeline, self.costs)
        drawn = (max((level for _, level in curve), default=0.0) for curve in curves)
        return tuple(map(max, peak_memory(self.schedule, self.costs), drawn))

    @cached_property
    def messages(self) -> dict[tuple[int, int], int]:
        """The number of messages in a step, both ways together, for each pair of ranks that has any."""
        schedule, counts = self.schedule, Counter[tuple[int, int]]()
        for message in dataflow(schedule).producers:
            low, high = sorted((message.source, message.target))
            if low != high and (schedule.trains or not message.is_gradient):
                counts[low, high] += schedule.units
        return dict(counts)
