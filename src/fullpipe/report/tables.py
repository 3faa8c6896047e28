"""The figures of simulated schedules, as plain text, and the laying out of any text in columns."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from operator import call

from fullpipe.formatting import format_number, pluralize
from fullpipe.report.outcome import SimulationResult, SkippedSchedule

_HEADINGS = ("schedule", "chunks", "step", "bubble", "overhead", "span", "memory", "messages", "gap")
_KEY = (
    "bubble: idle time over the step. overhead: over useful time. span: over the longest rank's span. "
    "memory: the fullest rank's peak, in micro-batches. gap: above the lower bound for the schedule's own "
    "stages and memory limit."
)


def summary_lines(outcome: SimulationResult, width: int) -> list[str]:
    view, timeline = outcome.view, outcome.view.timeline
    limit = "" if outcome.memory_limit is None else f"; the limit is {format_number(outcome.memory_limit)}"
    rows = {
        "step time": format_number(timeline.makespan),
        "lower bound": f"{format_number(outcome.lower_bound)}, a gap of {outcome.gap:.2%}",
        "bubble": f"{timeline.bubble:.2%} of the step is idle",
        "bubble overhead": f"{timeline.bubble_overhead:.2%} of useful time",
        "span bubble": f"{timeline.span_bubble:.2%} of the longest rank's span",
        "peak memory": _memory(view.peak_memory) + limit,
        "messages": _messages(view.messages),
    }
    if steady := outcome.steady:
        rows = {
            "steady step": f"{format_number(outcome.step)}, with no wait between steps; {outcome.bubble:.2%} of it is idle",
            f"{pluralize(steady.steps, 'step')} alone": f"{rows['step time']}; {timeline.bubble:.2%} of that is idle",
            "peak memory": rows["peak memory"],
            "messages": rows["messages"],
        }
    return labelled_lines(rows.items(), width)


def comparison_lines(entries: Sequence[SimulationResult | SkippedSchedule], width: int) -> list[str]:
    """A table, fastest first, with the schedules that do not fit below it."""
    fitting = sorted((entry for entry in entries if isinstance(entry, SimulationResult)), key=SimulationResult.sort_key)
    misfits = [entry for entry in entries if isinstance(entry, SkippedSchedule)]
    rows = [_HEADINGS, *map(_cells, fitting)]
    first = max(len(name) for name in [row[0] for row in rows] + [misfit.name for misfit in misfits])
    lines = aligned_lines([(name.ljust(first), *cells) for name, *cells in rows], math.inf)
    for misfit in misfits:
        lines += wrap(f"does not fit: {misfit.reason}", width, misfit.name.ljust(first + 2))
    steady = " step and bubble are those of the steady state." if any(entry.steady for entry in fitting) else ""
    return [*lines, "", *wrap(_KEY + steady, width)]


def _memory(peaks: Sequence[float]) -> str:
    if len(set(peaks)) == 1:
        return f"{format_number(peaks[0])} on every rank, in micro-batches"
    return f"{', '.join(map(format_number, peaks))} by rank, in micro-batches"


def _messages(messages: Mapping[tuple[int, int], int]) -> str:
    pairs: defaultdict[int, list[str]] = defaultdict(list)
    for (low, high), count in messages.items():
        pairs[count].append(f"{low}-{high}")
    groups = (f"{count} per boundary at {', '.join(names)}" for count, names in pairs.items())
    return f"{sum(messages.values())} in all; {'; '.join(groups)}" if messages else "none"


def _cells(outcome: SimulationResult) -> tuple[str, ...]:
    view, timeline = outcome.view, outcome.view.timeline
    bubbles = (f"{share:.1%}" for share in (outcome.bubble, timeline.bubble_overhead, timeline.span_bubble))
    memory, messages = format_number(max(view.peak_memory)), str(sum(view.messages.values()))
    return view.name, str(view.chunks), format_number(outcome.step), *bubbles, memory, messages, f"{outcome.gap:.1%}"


def wrap(text: str, width: int, label: str = "") -> list[str]:
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)  # a terminal would obey these
    width = max(width, len(label) + 20)
    return textwrap.wrap(text, width, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False)


def labelled_lines(rows: Collection[tuple[str, str]], width: int) -> list[str]:
    margin = max(len(label) for label, _ in rows) + 2
    parts = (("" if index else label, part) for label, text in rows for index, part in enumerate(text.split("\n")))
    return [line for label, part in parts for line in wrap(part, width, label.ljust(margin))]


def aligned_lines(rows: Sequence[Sequence[str]], width: float, left: int = 0) -> list[str]:
    """The first `left` columns are aligned to the left. A row may stop short."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= width else " "
    pads = [str.ljust] * left + [str.rjust] * len(widths)
    return [gap.join(map(call, pads, row, widths)).rstrip() for row in rows]
