"""Plain-text tables: the figures of simulated schedules, and helpers that wrap and align any text."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from operator import call

from fullpipe.formatting import format_number, pluralize
from fullpipe.report.simulation_result import SimulationResult, SkippedSchedule

_HEADINGS = ("schedule", "chunks", "step", "bubble", "overhead", "span", "memory", "messages", "gap")
_LEGEND = (
    "bubble: idle time over the step. overhead: over useful time. span: over the longest rank's span. "
    "memory: the fullest rank's peak, in micro-batches. gap: above the lower bound for the schedule's own "
    "stages and memory limit."
)


def summary_lines(result: SimulationResult, width: int) -> list[str]:
    """Returns one simulated schedule's step time, bubble, memory and messages as labelled lines."""
    view, timeline = result.view, result.view.timeline
    limit = "" if result.memory_limit is None else f"; the limit is {format_number(result.memory_limit)}"
    peaks = [format_number(peak) for peak in view.peak_memory]
    memory = f"{peaks[0]} on every rank" if len(set(view.peak_memory)) == 1 else f"{', '.join(peaks)} by rank"
    rows = {
        "step time": format_number(timeline.makespan),
        "lower bound": f"{format_number(result.lower_bound)}, a gap of {result.gap:.2%}",
        "bubble": f"{timeline.bubble:.2%} of the step is idle",
        "bubble overhead": f"{timeline.bubble_overhead:.2%} of useful time",
        "span bubble": f"{timeline.span_bubble:.2%} of the longest rank's span",
        "peak memory": f"{memory}, in micro-batches{limit}",
        "messages": _describe_messages(view.messages),
    }
    if steady := result.steady:
        step = format_number(result.step)
        rows = {
            "steady step": f"{step}, with no wait between steps; {result.bubble:.2%} of it is idle",
            f"{pluralize(steady.steps, 'step')} alone": f"{rows['step time']}; {timeline.bubble:.2%} of that is idle",
            "peak memory": rows["peak memory"],
            "messages": rows["messages"],
        }
    return labelled_lines(rows.items(), width)


def comparison_lines(entries: Sequence[SimulationResult | SkippedSchedule], width: int) -> list[str]:
    """Returns a table of simulated schedules, the fastest first, with those that do not fit below it."""
    fitting = sorted((entry for entry in entries if isinstance(entry, SimulationResult)), key=SimulationResult.sort_key)
    skipped = [entry for entry in entries if isinstance(entry, SkippedSchedule)]
    rows = [_HEADINGS, *map(_table_row, fitting)]
    first = max(len(name) for name in [row[0] for row in rows] + [entry.name for entry in skipped])
    lines = aligned_lines([(name.ljust(first), *cells) for name, *cells in rows], math.inf)
    for entry in skipped:
        lines += wrap(f"does not fit: {entry.reason}", width, entry.name.ljust(first + 2))
    steady = " step and bubble are those of the steady state." if any(entry.steady for entry in fitting) else ""
    return [*lines, "", *wrap(_LEGEND + steady, width)]


def _describe_messages(messages: Mapping[tuple[int, int], int]) -> str:
    pairs: defaultdict[int, list[str]] = defaultdict(list)
    for (low, high), count in messages.items():
        pairs[count].append(f"{low}-{high}")
    groups = (f"{count} per boundary at {', '.join(names)}" for count, names in pairs.items())
    return f"{sum(messages.values())} in all; {'; '.join(groups)}" if messages else "none"


def _table_row(result: SimulationResult) -> tuple[str, ...]:
    view, timeline = result.view, result.view.timeline
    bubbles = (f"{share:.1%}" for share in (result.bubble, timeline.bubble_overhead, timeline.span_bubble))
    memory, messages = format_number(max(view.peak_memory)), str(sum(view.messages.values()))
    return view.name, str(view.chunks), format_number(result.step), *bubbles, memory, messages, f"{result.gap:.1%}"


def wrap(text: str, width: int, label: str = "") -> list[str]:
    """Returns the text's lines within `width`, indented beside `label`, with control characters removed."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)  # a terminal would obey these
    width = max(width, len(label) + 20)
    return textwrap.wrap(text, width, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False)


def labelled_lines(rows: Collection[tuple[str, str]], width: int) -> list[str]:
    """Returns (label, text) rows as lines, with the texts wrapped in a column beside their labels."""
    margin = max(len(label) for label, _ in rows) + 2
    parts = (("" if index else label, part) for label, text in rows for index, part in enumerate(text.split("\n")))
    return [line for label, part in parts for line in wrap(part, width, label.ljust(margin))]


def aligned_lines(rows: Sequence[Sequence[str]], width: float, left: int = 0) -> list[str]:
    """Returns rows of cells as lines, the first `left` columns aligned left and the rest right. Rows may be short."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= width else " "
    pads = [str.ljust] * left + [str.rjust] * len(widths)
    return [gap.join(map(call, pads, row, widths)).rstrip() for row in rows]
