"""Prints the planner's result in a terminal. Words and signs carry the meaning, and colour only repeats it."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from fullpipe.formatting import format_bytes
from fullpipe.planner.plan import Plan, SearchResult
from fullpipe.report import plan_text
from fullpipe.report.tables import aligned_lines, labelled_lines, wrap

_MOST_PLANS = 5
_MOST_RANKS = 8
_BAR = 30


def print_plans(result: SearchResult, command: str, console: Console) -> None:
    """Prints the report on a search's plans, and then `command`, which launches the best, if that one fits."""
    best = result.plans[0]
    for line in _report_lines(result, console.width):
        if console.options.ascii_only:
            line.plain = line.plain.replace("×", "x").replace("█", "#").encode("ascii", "replace").decode()
        console.print(line)
    if best.fits:
        console.print(Text(command), soft_wrap=True)


def _report_lines(result: SearchResult, width: int) -> Iterator[Text]:
    best, plans = result.plans[0], result.plans[:_MOST_PLANS]
    yield from _wrap(plan_text.title(result), width, style="bold")
    for note in plan_text.notes(result):
        yield from _wrap(note, width)

    yield from _heading(plan_text.plans_heading(result))
    rows = [list(plan_text.table_row(best)), *(list(plan_text.table_row(plan).values()) for plan in plans)]
    yield from _table(rows, width, ["dim", *("" if plan.fits else "red" for plan in plans)], left=2)
    yield from _wrap(plan_text.table_legend(plans), width, style="dim")

    yield from _heading("The best plan" if best.fits else "The closest plan")
    yield from map(Text, labelled_lines(plan_text.details(best, result.unsliced).items(), width))
    yield from _heading("Where the time goes, on the average device")
    yield from _time_lines(best, width)
    yield from _memory_lines(best, width)
    if result.other_partitions:
        yield from _partition_lines(result, width)

    # The last lines stay on the screen, so they say what to do next.
    if best.fits:
        yield from _heading("To launch it")
    else:
        yield from _heading("Nothing fits", "bold red")
        for sentence in plan_text.explain_overflow(result):
            yield from _wrap(sentence, width)


def _time_lines(plan: Plan, width: int) -> Iterator[Text]:
    causes = plan_text.time_breakdown(plan)
    lines = map(Text, aligned_lines([(cause, time, f"{share:.1%}") for cause, time, share in causes], width, left=1))
    for line, (_, _, share) in zip(lines, causes, strict=True):
        cells = round(share * min(_BAR, width - len(line) - 2))
        yield line.append("  " + "█" * cells, "cyan") if cells > 0 else line


def _memory_lines(plan: Plan, width: int) -> Iterator[Text]:
    unit, (headings, *rows) = plan_text.memory_rows(plan)
    yield from _heading(f"Peak memory of each pipeline rank, in {unit}, against {format_bytes(plan.capacity)}")
    peaks, ranks = plan.peak_memory, _shown_ranks([plan])
    styles = ["red" if rank is not None and peaks[rank] > plan.capacity else "" for rank in ranks]
    yield from _table([headings, *(["..."] if rank is None else rows[rank] for rank in ranks)], width, ["dim", *styles])


def _partition_lines(result: SearchResult, width: int) -> Iterator[Text]:
    best, partitions = result.plans[0], plan_text.partitions(result)
    yield from _heading("The same layout under other partitions")
    texts = [
        (label, f"{plan_text.format_per_stage(plan.partition)}\n{plan_text.compare_to_best(plan, best)}")
        for label, plan in partitions
    ]
    yield from map(Text, labelled_lines(texts, width))
    yield Text()
    plans = [plan for _, plan in partitions]
    rows = [["rank", *(label for label, _ in partitions)]]
    for rank in _shown_ranks(plans):
        rows.append(["..."] if rank is None else [str(rank), *(_peak_cell(plan, rank) for plan in plans)])
    for line in _table(rows, width, ["dim"] + [""] * (len(rows) - 1), left=len(rows[0])):
        line.highlight_regex(r"\(\S+ \S+ over\)", "red")
        yield line


def _peak_cell(plan: Plan, rank: int) -> str:
    peak = sum(plan.memory[rank])
    return format_bytes(peak) + (f" ({format_bytes(peak - plan.capacity)} over)" if peak > plan.capacity else "")


def _shown_ranks(plans: Sequence[Plan]) -> list[int | None]:
    """Returns the ranks to list: the ends, the middle and each plan's fullest. None marks a run left out."""
    pp, fullest = len(plans[0].memory), (plan.fullest_rank for plan in plans)
    kept = set(range(pp)) if pp <= _MOST_RANKS else {0, 1, pp // 2, pp - 2, pp - 1, *fullest}
    shown: list[int | None] = []
    for rank in range(pp):
        if rank in kept or {rank - 1, rank + 1} <= kept:
            shown.append(rank)
        elif shown[-1] is not None:
            shown.append(None)
    return shown


def _heading(text: str, style: str = "bold") -> list[Text]:
    return [Text(), Text(text, style)]


def _wrap(text: str, width: int, style: str = "") -> list[Text]:
    return [Text(line, style) for line in wrap(text, width)]


def _table(rows: Sequence[Sequence[str]], width: int, styles: Sequence[str], left: int = 0) -> list[Text]:
    return [Text(line, style) for line, style in zip(aligned_lines(rows, width, left), styles, strict=True)]
