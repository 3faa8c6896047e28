"""The planner's result as one HTML page, above the timeline of its best plan."""

from fullpipe.formatting import format_bytes
from fullpipe.planner.plan import SearchResult
from fullpipe.report import plan_text
from fullpipe.report.page import render
from fullpipe.report.palette import SERIES
from fullpipe.report.view import TimelineView

_NOTE = "The pipeline's own ops, on one replica. Work outside them, such as the optimizer's, is not drawn."


def plan_page(result: SearchResult, command: str) -> str:
    """Returns the HTML page for a search's plans. `command` launches the best, and is shown only if that fits."""
    best = result.plans[0]
    highest = max(max(plan.peak_memory) for _, plan in plan_text.partitions(result))
    # A limit far above every bar would flatten them all.
    top = max(highest, best.capacity) if best.capacity <= 4 * highest else highest
    return render(
        "plan.html",
        [TimelineView(best.schedule.name, best.timeline, best.costs, _NOTE)],
        plan_text.title(result),
        plan_text.notes(result),
        seconds=True,
        answer=result,
        best=best,
        command=command,
        words=plan_text,
        size=format_bytes,
        top=top or 1,
        colours=SERIES,
    )
