"""A run's report.html: its curves, its last step as measured and as predicted, and its stragglers."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from fullpipe.report.page import render
from fullpipe.report.view import TimelineView
from fullpipe.schedule import Costs, Event, Timeline

_MEASURED = (
    "Each rank timed its own ops, on a clock that it started with the step. "
    "The optimizer's update comes after this, and is not shown."
)
_PREDICTED = (
    "The simulator's step, from costs estimated before the run. Those have no unit, so they are scaled until total "
    "compute time equals the measured total: this predicts the step's shape and its bubble, and not its speed."
)
_MEMORY = "In both views memory is counted from the order of ops, and was not read from the device."
_STRAGGLER_RATIO = 1.3  # the estimated costs of two stages can be apart by a quarter
_MIN_STEPS = 3


def render_run_report(
    title: str, description: str, measured: Timeline, predicted: Timeline, costs: Costs, **sections: Any
) -> str:
    """Returns the HTML page, with the predicted timeline scaled to the measured compute time."""
    scale = measured.busy / predicted.busy if predicted.busy else 0.0
    events = tuple(tuple(Event(op, start * scale, end * scale) for op, start, end in rank) for rank in predicted.events)
    views = [
        TimelineView("measured", measured, costs, _MEASURED),
        TimelineView("predicted", Timeline(predicted.placement, events, predicted.slices), costs, _PREDICTED),
    ]
    sections = {"charts": (), "findings": (), "launches": (), "about_step": [description, _MEMORY], **sections}
    return render("run.html", views, title, [], seconds=True, **sections)


def describe_stragglers(
    busy: Sequence[Sequence[float]], predicted: Timeline, rows: Sequence[int], hosts: Sequence[str]
) -> list[str]:
    """Returns a sentence for each rank that, relative to the others, is much slower than predicted.

    `busy` has each step's compute seconds by global rank, and `rows` each replica's rows in a step.
    """
    if len(busy) < _MIN_STEPS:
        return []
    pp = len(predicted.events)
    ranks_per_stage = len(hosts) // pp
    ratios = {}
    for rank, seconds in enumerate(zip(*busy, strict=True)):
        cost = sum(end - start for _, start, end in predicted.events[rank // ranks_per_stage])
        cost *= rows[rank % ranks_per_stage * len(rows) // ranks_per_stage]
        if cost:
            ratios[rank] = median(seconds) / cost
    lines = []
    for rank, ratio in ratios.items():
        usual = median([other for peer, other in ratios.items() if peer != rank] or [ratio])
        if usual and ratio >= _STRAGGLER_RATIO * usual:
            advice = ", or its stage cost more than was estimated; try --partition" * (pp > 1)
            lines.append(
                f"Rank {rank} on {hosts[rank]} is slower than predicted: beside the other ranks, its ops took "
                f"{ratio / usual:.1f} times as long. Its device may be slow or shared{advice}."
            )
    return lines
