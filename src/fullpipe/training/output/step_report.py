"""A run's report.html: its curves, and its last step as measured beside the same step as predicted."""

from collections.abc import Mapping, Sequence
from typing import Any

from fullpipe.report.curves import Chart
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


def render_run_report(
    title: str,
    description: str,
    measured: Timeline,
    predicted: Timeline,
    costs: Costs,
    charts: Sequence[Chart] = (),
    findings: Sequence[str] = (),
    launches: Sequence[Mapping[str, Any]] = (),
) -> str:
    scale = measured.busy / predicted.busy if predicted.busy else 0.0
    events = tuple(tuple(Event(op, start * scale, end * scale) for op, start, end in rank) for rank in predicted.events)
    views = [
        TimelineView("measured", measured, costs, _MEASURED),
        TimelineView("predicted", Timeline(predicted.placement, events, predicted.slices), costs, _PREDICTED),
    ]
    more = {"charts": charts, "about_step": [description, _MEMORY], "findings": findings, "launches": launches}
    return render("run.html", views, title, [], seconds=True, **more)
