"""Timelines as one SVG picture, one below another on one time axis."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from fullpipe.formatting import format_duration, format_number
from fullpipe.report.palette import MEANINGS, Colour, kinds_in, op_colour
from fullpipe.report.view import TimelineView
from fullpipe.schedule import VOCAB_KINDS, Kind

_WIDTH, _LEFT, _RIGHT = 960, 62, 16
_PLOT = _WIDTH - _LEFT - _RIGHT
_HEADING, _FOOT, _LINE = 34, 38, 20
_DIGIT = 6  # the width of one, in a label
_STYLE = (
    "text{font:12px system-ui,Helvetica,Arial,sans-serif}.h{font-size:14px;font-weight:600}"
    ".n text{font-size:10px;text-anchor:middle}"
)
_INK, _MUTED, _IDLE = "#14202b", "#5b6773", "#eceff2"


def to_svg(views: Sequence[TimelineView], seconds: bool = False) -> str:
    """Returns an SVG picture of the timelines, whose unit of time is `seconds` or else has no name."""
    end = max(view.timeline.makespan for view in views) or 1.0
    parts: list[str] = []
    top = 0
    for view in views:
        row = 22 if len(view.timeline.events) <= 16 else 14
        parts += [_heading(view, top + 25, seconds), *_rank_rows(view, top + _HEADING, row, _PLOT / end)]
        top += _HEADING + row * len(view.timeline.events)
    kinds = kinds_in(views)
    lines = [[_legend_entry(kind) for kind in kinds if kind not in VOCAB_KINDS] + [(_IDLE, "idle")]]
    if passes := [_legend_entry(kind) for kind in kinds if kind in VOCAB_KINDS]:
        lines.append(passes)
    parts += _axis(end, top + 2, seconds)
    for index, keys in enumerate(lines):
        parts += _legend(keys, top + 44 + index * _LINE)
    numbers = "micro-batch.slice" if views[0].timeline.slices > 1 else "micro-batches"
    note = "paler: a later chunk" if any(view.chunks > 1 for view in views) else f"numbers are {numbers}"
    parts.append(f'<text x="{_WIDTH - _RIGHT}" y="{top + 44}" text-anchor="end">{note}</text>')
    height = top + _FOOT + _LINE * len(lines)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" role="img" fill="{_MUTED}">',
            f"<title>Timeline of {_escape(', '.join(view.name for view in views))}</title><style>{_STYLE}</style>",
            f'<rect width="{_WIDTH}" height="{height}" rx="8" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _heading(view: TimelineView, y: int, seconds: bool) -> str:
    timeline = view.timeline
    figures = (
        f"step {format_duration(timeline.makespan, seconds)} · bubble {timeline.bubble:.1%} · "
        f"peak memory {format_number(max(view.peak_memory))}"
    )
    name = f'<tspan class="h" fill="{_INK}">{_escape(view.name)}</tspan>'
    return f'<text x="{_LEFT}" y="{y}">{name}<tspan dx="12">{figures}</tspan></text>'


def _rank_rows(view: TimelineView, top: int, row: int, scale: float) -> Iterator[str]:
    """Yields the SVG elements for each rank's ops. Ops of one colour share a path, which keeps the file small."""
    boxes: defaultdict[Colour, list[str]] = defaultdict(list)
    labels: defaultdict[str, list[str]] = defaultdict(list)
    length, height = view.timeline.makespan * scale, row - 2
    for rank, events in enumerate(view.timeline.events):
        y = top + rank * row
        baseline = y + height // 2 + 4
        yield f'<text x="{_LEFT - 8}" y="{baseline}" text-anchor="end">rank {rank}</text>'
        yield f'<rect x="{_LEFT}" y="{y}" width="{_round(length)}" height="{height}" fill="{_IDLE}"/>'
        for op, start, end in events:
            left, right = _LEFT + start * scale, _LEFT + end * scale
            if right - left >= 4:
                right -= 1
            elif (left := round(left)) == (right := round(right)):
                continue
            tint = op_colour(op.kind, view.chunk_of[op.stage], view.chunks)
            boxes[tint].append(f"M{_round(left)} {y}H{_round(right)}v{height}H{_round(left)}z")
            if right - left >= _DIGIT * len(label := view.label(op.microbatch)):
                labels[tint.ink].append(f'<text x="{_round((left + right) / 2)}" y="{baseline}">{label}</text>')
    for tint, shapes in boxes.items():
        yield f'<path fill="{tint.fill}" d="{"".join(shapes)}"/>'
    for ink, texts in labels.items():
        yield f'<g class="n" fill="{ink}">{"".join(texts)}</g>'


def _axis(end: float, y: int, seconds: bool) -> Iterator[str]:
    power = 10.0 ** math.floor(math.log10(end) - 1)
    step = next(power * factor for factor in (1, 2, 5, 10) if end / (power * factor) <= 12)
    yield f'<path d="M{_LEFT} {y + 0.5}h{_PLOT}" stroke="#b6bec6"/>'
    for index in range(math.floor(end / step + 1e-9) + 1):
        x = _round(_LEFT + index * step / end * _PLOT)
        yield f'<path d="M{x} {y}v5" stroke="#b6bec6"/>'
        yield f'<text x="{x}" y="{y + 18}" text-anchor="middle">{format_duration(index * step, seconds)}</text>'


def _legend_entry(kind: Kind) -> tuple[str, str]:
    return op_colour(kind).fill, f"{kind} {MEANINGS[kind]}"


def _legend(keys: Sequence[tuple[str, str]], y: int) -> Iterator[str]:
    """Yields the SVG elements of one line of the legend, from (colour, text) pairs."""
    x = _LEFT
    for fill, text in keys:
        yield f'<rect x="{x}" y="{y - 10}" width="12" height="12" rx="2" fill="{fill}"/>'
        yield f'<text x="{x + 17}" y="{y}">{text}</text>'
        x += 36 + round(6.3 * len(text))


def _round(pixels: float) -> str:
    return f"{round(pixels, 1):g}"


def _escape(text: str) -> str:
    """Returns text that is safe in XML, which cannot hold control characters even when they are escaped."""
    return escape(re.sub(r"[\x00-\x1f]", " ", text))
