"""The result of `fullpipe simulate` for one schedule, and its JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fullpipe.report.view import TimelineView

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SteadyState:
    """The number of overlapping steps that were simulated, and the time of one in a long run."""

    steps: int
    step: float  # what one more adds to a long run


@dataclass(frozen=True)
class SimulationResult:
    """A simulated schedule's timeline, with its lower bound and memory limit."""

    view: TimelineView
    lower_bound: float  # no order of these stages is faster, within `memory_limit`
    memory_limit: float | None
    steady: SteadyState | None = None

    @property
    def step(self) -> float:
        """The time of a step: the steady state's if steps overlap, and otherwise the makespan."""
        return self.steady.step if self.steady else self.view.timeline.makespan

    @property
    def bubble(self) -> float:
        """The share of `step` for which the average rank is idle."""
        timeline = self.view.timeline
        return max(0.0, 1 - timeline.busy / self.steady.steps / self.step) if self.steady else timeline.bubble

    @property
    def gap(self) -> float:
        """The share by which the makespan exceeds the lower bound."""
        return max(0.0, self.view.timeline.makespan / self.lower_bound - 1) if self.lower_bound else 0.0

    def sort_key(self) -> tuple[float, float]:
        """Returns a key that sorts by step time and, where that differs only by rounding, by memory."""
        return float(f"{self.step:.9g}"), max(self.view.peak_memory)


@dataclass(frozen=True)
class SkippedSchedule:
    name: str
    reason: str


def to_json(shown: SimulationResult, compared: Sequence[SimulationResult | SkippedSchedule]) -> dict[str, Any]:
    """Returns the figures and ops of the `shown` schedule and, if several were compared, the figures of each."""
    schedule = shown.view.schedule
    steps = shown.steady.steps if shown.steady else 1
    sizes = {"microbatches": schedule.microbatches // steps, "steps": steps, "slices": schedule.slices}
    result = {"version": FORMAT_VERSION, "pp": schedule.pp, **sizes, **_summary(shown)}
    if len(compared) > 1:
        result["schedules"] = [_summary(entry) for entry in compared]
    result["orders"] = [
        [{"kind": str(op.kind), "stage": op.stage, **shown.view.microbatch_and_slice(op.microbatch)} for op in order]
        for order in schedule.orders
    ]
    return result


def _summary(entry: SimulationResult | SkippedSchedule) -> dict[str, Any]:
    if isinstance(entry, SkippedSchedule):
        return {"schedule": entry.name, "fits": False, "reason": entry.reason}
    view, timeline = entry.view, entry.view.timeline
    return {
        "schedule": view.name,
        "fits": True,
        "chunks": view.chunks,
        "makespan": timeline.makespan,
        "bubble": timeline.bubble,
        "bubble_overhead": timeline.bubble_overhead,
        "span_bubble": timeline.span_bubble,
        **({"steady_step": entry.step, "steady_bubble": entry.bubble} if entry.steady else {}),
        "lower_bound": entry.lower_bound,
        "gap": entry.gap,
        "memory_limit": None if entry.memory_limit == math.inf else entry.memory_limit,
        "peak_memory": list(view.peak_memory),
        "messages": sum(view.messages.values()),
        "messages_per_boundary": [{"ranks": list(ranks), "messages": count} for ranks, count in view.messages.items()],
        "placement": list(timeline.placement),
    }
