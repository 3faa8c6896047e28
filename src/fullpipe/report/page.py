"""Timelines as one HTML page that needs no network. The page's markup, style and script are in templates/."""

import math
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fullpipe.formatting import format_duration, format_number
from fullpipe.report.palette import MEANINGS, kinds_in, op_colour
from fullpipe.report.view import TimelineView
from fullpipe.schedule import Kind, memory_over_time


def to_html(views: Sequence[TimelineView], title: str, notes: Sequence[str] = (), seconds: bool = False) -> str:
    """Returns a page with these timelines on one time axis, whose unit is `seconds` or else has no name."""
    return render("page.html", views, title, notes, seconds)


def render(
    template: str, views: Sequence[TimelineView], title: str, notes: Sequence[str], seconds: bool, **more: Any
) -> str:
    """Renders page.html, or a template that extends it, with the timelines and the further variables `more`.

    A template's block `summary` is above the timelines, and `after` below them.
    """
    environment = Environment(loader=PackageLoader("fullpipe.report"), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    end = max(view.timeline.makespan for view in views) or 1.0
    # Seven digits resolve the shortest op of the longest step, and more would only swell the file.
    decimals = 7 - math.floor(math.log10(end))
    data = {
        "seconds": seconds,
        "end": end,
        "opening": _initial_axis_end(views) or end,
        "memory": max(max(view.peak_memory) for view in views) or 1.0,
        "kinds": [{"name": kind, "meaning": MEANINGS[kind]} for kind in Kind],
        "views": [_view_data(view, decimals) for view in views],
    }
    return environment.get_template(template).render(
        title=title,
        notes=notes,
        views=views,
        legend=[(kind, MEANINGS[kind], op_colour(kind).fill) for kind in kinds_in(views)],
        chunked=any(view.chunks > 1 for view in views),
        microbatches=max(view.schedule.microbatches for view in views),
        data=data,
        short=format_number,
        duration=lambda value: format_duration(value, seconds),
        percent="{:.1%}".format,
        **more,
    )


def _initial_axis_end(views: Sequence[TimelineView]) -> float:
    """Returns where the axis ends at first. A step far longer than the rest is cut, or it would squeeze them."""
    *rest, longest = sorted(view.timeline.makespan for view in views)
    return 1.05 * rest[-1] if len(rest) > 1 and longest > 1.5 * rest[-1] else longest


def _view_data(view: TimelineView, decimals: int) -> dict[str, Any]:
    """Returns a timeline for the page's script, in columns, which are far smaller than an object for each op."""
    codes = {kind: code for code, kind in enumerate(Kind)}
    ranks = []
    for events, levels in zip(view.timeline.events, memory_over_time(view.timeline, view.costs), strict=True):
        parts = [view.microbatch_and_slice(event.op.microbatch) for event in events]
        columns = {
            "kind": [codes[event.op.kind] for event in events],
            "stage": [event.op.stage for event in events],
            "microbatch": [part["microbatch"] for part in parts],
            "slice": [part["slice"] for part in parts if "slice" in part] or None,
            "start": [round(event.start, decimals) for event in events],
            "end": [round(event.end, decimals) for event in events],
            "level": [round(level, 3) for _, level in levels],
        }
        ranks.append(columns)
    paints = [[op_colour(kind, chunk, view.chunks) for kind in Kind] for chunk in range(view.chunks)]
    return {
        "end": view.timeline.makespan,
        "chunkOf": view.chunk_of,
        "paints": [[{"fill": tint.fill, "ink": tint.ink} for tint in chunk] for chunk in paints],
        "ranks": ranks,
    }
