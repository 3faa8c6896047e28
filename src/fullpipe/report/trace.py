"""Timelines in Chrome's trace format, which Perfetto opens: a process for each view, a thread for each rank."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from fullpipe.report.view import TimelineView
from fullpipe.schedule import memory_over_time


def to_trace(views: Sequence[TimelineView], seconds: bool = False) -> str:
    """Returns the timelines as a Chrome trace. A unit of time is shown as a millisecond, unless times are `seconds`."""
    nanoseconds = 1e9 if seconds else 1e6
    events = [event for pid, view in enumerate(views, start=1) for event in _events(view, pid, nanoseconds)]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, separators=(",", ":")) + "\n"


def _events(view: TimelineView, pid: int, nanoseconds: float) -> Iterator[dict[str, Any]]:
    """Yields one timeline's trace events. `nanoseconds` is the length of its unit of time."""
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": view.name}}
    ranks = len(view.timeline.events)
    memory = memory_over_time(view.timeline, view.costs)
    for rank, (events, levels) in enumerate(zip(view.timeline.events, memory, strict=True)):
        # Perfetto takes thread ids to be unique over all processes.
        thread = {"pid": pid, "tid": pid * 100_000 + rank}
        label = f"rank {rank:0{len(str(ranks - 1))}}"
        yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": label}}
        for op, start, end in events:
            # Ends are rounded, not lengths: Perfetto drops events that overlap by a nanosecond.
            first, last = round(start * nanoseconds), round(end * nanoseconds)
            times = {"ts": first / 1000, "dur": (last - first) / 1000}
            args = {"stage": op.stage, **view.microbatch_and_slice(op.microbatch)}
            name = f"{op.kind} {view.label(op.microbatch)}"
            yield {"ph": "X", "name": name, "cat": op.kind, **thread, **times, "args": args}
        for time, level in levels:
            at = round(time * nanoseconds) / 1000
            yield {"ph": "C", "name": f"{label} memory", "pid": pid, "ts": at, "args": {"micro-batches": level}}
