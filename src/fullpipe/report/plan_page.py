"""The planner's answer as one HTML page, above the timeline of its best plan."""

from fullpipe.formatting import format_bytes
from fullpipe.planner.plan import SearchResult
from fullpipe.report import plan_text as words
from fullpipe.report.page import render
from fullpipe.report.palette import SERIES
from fullpipe.report.view import TimelineView

_NOTE = "The pipeline's own ops, on one replica. Work outside them, such as the optimizer's, is not drawn."


def plan_page(answer: SearchResult, command: str) -> str:
    """`command` launches the best plan. It is left out if that plan does not fit."""
    best = answer.plans[0]
    highest = max(max(plan.peak_memory) for _, plan in words.partitions(answer))
    # A limit far above every bar would flatten them all.
    top = max(highest, best.capacity) if best.capacity <= 4 * highest else highest
    return render(
        "plan.html",
        [TimelineView(best.schedule.name, best.timeline, best.costs, _NOTE)],
        words.title(answer),
        words.notes(answer),
        seconds=True,
        answer=answer,
        best=best,
        command=command,
        words=words,
        size=format_bytes,
        top=top or 1,
        colours=SERIES,
    )
