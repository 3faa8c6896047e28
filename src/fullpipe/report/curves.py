"""A run's metrics as line charts, which stay small however long the run was."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from fullpipe.formatting import format_bytes, format_count, format_number

# A chart's plot, in the units of its SVG in run.html.
WIDTH, HEIGHT = 300, 130

_MOST_POINTS = 300
_MOST_DOTS = 30


def _percent(value: float) -> str:
    return f"{100 * value:.3g}%"


# Title -> how a value is written, and each line's key with its label.
_CHARTS: dict[str, tuple[Callable[[float], str], dict[str, str]]] = {
    "Loss": (format_number, {"loss": "training", "eval_loss": "held out"}),
    "Perplexity": (format_number, {"eval_perplexity": "held out"}),
    "Token accuracy": (_percent, {"token_accuracy": "training", "eval_token_accuracy": "held out"}),
    "Margin": (format_number, {"margin": "training", "eval_margin": "held out"}),
    "Accuracy": (_percent, {"accuracy": "training", "eval_accuracy": "held out"}),
    "Gradient norm": (format_number, {"grad_norm": ""}),
    "Learning rate": ("{:.3g}".format, {"lr": ""}),
    "Tokens a step": (format_count, {"real_tokens": "real", "labelled_tokens": "labelled", "shared_tokens": "shared"}),
    "Tokens a second": (format_count, {"tokens_per_second": ""}),
    "MFU": (_percent, {"mfu": ""}),
    "Bubble": (_percent, {"bubble": ""}),
    "Peak memory": (format_bytes, {"most_memory": "most", "least_memory": "least"}),
}
_NOT_FROM_ZERO = ("Loss", "Perplexity", "Token accuracy", "Margin")

Point = tuple[float, float]


class Line(NamedTuple):
    """One series of a chart, in the plot's coordinates, with its label and its formatted last value."""

    label: str
    last: str
    points: list[Point]
    band: list[Point]  # around the lowest and highest values, where a point stands for several steps
    dotted: bool


class Chart(NamedTuple):
    """A line chart in the plot's coordinates. Ticks are (position, label), and `skipped` marks skipped steps."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    skipped: list[float]


def charts(records: Iterable[Mapping[str, Any]]) -> list[Chart]:
    """Returns a chart for each group of metrics that occurs in `records`, the lines of metrics.jsonl."""
    steps: dict[str, array[float]] = defaultdict(lambda: array("d"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    skipped, last = [], 1
    for record in records:
        last, memory = record["step"], record.get("peak_memory") or [None]
        skipped += [last] if record.get("skipped") else []
        ends = {"most_memory": max(memory), "least_memory": min(memory) if len(memory) > 1 else None}
        for key, value in {**record, **ends}.items():
            if isinstance(value, int | float) and math.isfinite(value):
                steps[key].append(last)
                values[key].append(value)
    found = []
    for title, (format_value, labels) in _CHARTS.items():
        if series := {label: (steps[key], values[key]) for key, label in labels.items() if key in values}:
            found.append(_chart(title, format_value, series, last, skipped if title == "Loss" else []))
    return found


def _chart(
    title: str,
    format_value: Callable[[float], str],
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    last: int,
    skipped: list[int],
) -> Chart:
    """Returns the chart of these series of (steps, values), each averaged down to a bounded number of points."""
    lowest = min(min(values) for _, values in series.values()) if title in _NOT_FROM_ZERO else 0.0
    levels = _ticks(lowest, max(max(values) for _, values in series.values()))

    def at(step: float, value: float) -> Point:
        return round(WIDTH * step / last, 1), round(HEIGHT * ((levels[-1] - value) / (levels[-1] - levels[0])), 1)

    lines = []
    for label, (steps, values) in series.items():
        width = math.ceil(len(steps) / _MOST_POINTS)
        runs = [(fmean(steps[i : i + width]), values[i : i + width]) for i in range(0, len(steps), width)]
        band = [*(at(step, max(run)) for step, run in runs), *(at(step, min(run)) for step, run in reversed(runs))]
        points = [at(step, fmean(run)) for step, run in runs]
        dotted = len(points) <= _MOST_DOTS
        lines.append(Line(label, format_value(values[-1]), points, band if width > 1 else [], dotted))
    whole_steps = [step for step in _ticks(0, last) if step <= last and step == int(step)]
    x_ticks = [(at(step, lowest)[0], format_count(step)) for step in whole_steps]
    y_ticks = [(at(0, level)[1], format_value(level)) for level in levels]
    return Chart(title, lines, x_ticks, y_ticks, sorted({at(step, lowest)[0] for step in skipped}))


def _ticks(low: float, high: float) -> list[float]:
    """Returns a few round numbers that span the range from `low` to `high`."""
    rough = max(high - low, abs(high) / 100, 1e-30) / 4 if high or low else 1.0
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]
