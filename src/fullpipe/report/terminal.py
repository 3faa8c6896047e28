"""Draws a timeline in a terminal. Letters carry the meaning, and colour only repeats it."""

import math
from collections.abc import Sequence

from fullpipe.formatting import format_number
from fullpipe.report.palette import MEANINGS, Colour, op_colour
from fullpipe.report.view import TimelineView
from fullpipe.schedule import Event, Kind

_LETTERS = {kind: str(kind) for kind in Kind} | {Kind.BW: "X"}
_IDLE = "."
_WIDEST_SHORTEST_OP = 6


def draw_timeline(view: TimelineView, width: int, colour: bool) -> list[str]:
    """Returns a line for each rank, then an axis and a legend, none wider than `width`."""
    timeline = view.timeline
    digits = len(str(len(timeline.events) - 1))
    margin = len("rank  ") + digits
    scale, shortest_op_cells = _scale(view, max(1, width - margin))
    cells = _cell(timeline.makespan, scale)
    numbered = shortest_op_cells > len(view.label(view.schedule.units - 1))
    lines = [
        f"rank {rank:>{digits}} {_row(view, events, scale, cells, numbered, colour)}"
        for rank, events in enumerate(timeline.events)
    ]
    lines.append(" " * margin + "0" + f" {format_number(timeline.makespan)}".rjust(cells - 1))
    return lines + _legend(view, width, colour, numbered, sampled=shortest_op_cells < 1)


def _scale(view: TimelineView, cells: int) -> tuple[float, float]:
    """Returns the widths of a unit of time and of the shortest op: whole cells if possible, so equal ops look equal."""
    lengths = [end - start for events in view.timeline.events for _, start, end in events if end > start]
    if not lengths:
        return 0.0, 0.0
    scale, shortest = cells / view.timeline.makespan, min(lengths)
    whole = min(math.floor(shortest * scale), _WIDEST_SHORTEST_OP)
    return (whole / shortest, whole) if whole else (scale, shortest * scale)


def _cell(time: float, scale: float) -> int:
    return math.floor(time * scale + 0.5)


def _row(view: TimelineView, events: Sequence[Event], scale: float, cells: int, numbered: bool, colour: bool) -> str:
    """Returns one rank's line, in which each cell shows what the rank does at the cell's middle."""
    parts, done = [], 0
    for op, start, end in events:
        left, right = _cell(start, scale), _cell(end, scale)
        if right <= left:
            continue
        chunk = view.chunk_of[op.stage]
        letter = _LETTERS[op.kind].lower() if chunk % 2 else _LETTERS[op.kind]
        label = f"{letter}{view.label(op.microbatch)}" if numbered else letter
        text = label.ljust(right - left, " " if colour else "-")[: right - left]
        parts += [_idle(left - done, colour), _painted(text, op_colour(op.kind, chunk, view.chunks), colour)]
        done = right
    return "".join(parts) + _idle(cells - done, colour)


def _legend(view: TimelineView, width: int, colour: bool, numbered: bool, sampled: bool) -> list[str]:
    """Returns the legend's lines. `numbered` says that ops have labels, and `sampled` that short ones may be hidden."""
    items = [(_LETTERS[kind], op_colour(kind), MEANINGS[kind]) for kind in Kind if kind in view.kinds]
    shown = [(f"{_painted(letter, tint, colour)} {text}", len(text) + 2) for letter, tint, text in items]
    notes = [f"{_IDLE} idle"]
    if view.chunks > 1:
        notes.append("lower case: every second chunk")
    if numbered and view.timeline.slices > 1:
        notes.append("1.0: micro-batch 1, slice 0")
    if sampled:
        notes.append("short ops may hide; --html shows all")
    lines, used = [""], 0
    for text, length in shown + [(note, len(note)) for note in notes]:
        if used and used + length > width:
            lines, used = [*lines, ""], 0
        lines[-1] += text + "   "
        used += length + 3
    return [line.rstrip() for line in lines]


def _idle(cells: int, colour: bool) -> str:
    return f"\x1b[2m{_IDLE * cells}\x1b[0m" if colour and cells else _IDLE * cells


def _painted(text: str, tint: Colour, colour: bool) -> str:
    """Returns the text on a background of `tint` in ANSI codes, or unchanged without `colour`."""
    if not colour:
        return text
    # The nearest of the 256 colours that nearly every terminal has.
    red, green, blue = (0 if value < 48 else max(1, (value - 35) // 40) for value in tint.rgb)
    return f"\x1b[38;5;{231 if tint.dark else 16};48;5;{16 + 36 * red + 6 * green + blue}m{text}\x1b[0m"
