"""The planner's answer as terminal text. Words and signs carry the meaning, and colour only repeats it."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from fullpipe.formatting import format_bytes
from fullpipe.planner.plan import Plan, SearchResult
from fullpipe.report import plan_text as words
from fullpipe.report.tables import aligned_lines, labelled_lines, wrap

_MOST_PLANS = 5
_MOST_RANKS = 8
_BAR = 30


def print_plans(answer: SearchResult, command: str, console: Console) -> None:
    """`command` launches the best plan. It is left out if that plan does not fit."""
    best = answer.plans[0]
    for line in _report(answer, console.width):
        if console.options.ascii_only:
            line.plain = line.plain.replace("×", "x").replace("█", "#").encode("ascii", "replace").decode()
        console.print(line)
    if best.fits:
        console.print(Text(command), soft_wrap=True)


def _report(answer: SearchResult, width: int) -> Iterator[Text]:
    best, plans = answer.plans[0], answer.plans[:_MOST_PLANS]
    yield from _wrap(words.title(answer), width, style="bold")
    for note in words.notes(answer):
        yield from _wrap(note, width)

    yield from _heading(words.plans_heading(answer))
    rows = [list(words.figures(best)), *(list(words.figures(plan).values()) for plan in plans)]
    yield from _table(rows, width, ["dim", *("" if plan.fits else "red" for plan in plans)], left=2)
    yield from _wrap(words.figures_key(plans), width, style="dim")

    yield from _heading("The best plan" if best.fits else "The closest plan")
    yield from map(Text, labelled_lines(words.details(best, answer.unsliced).items(), width))
    yield from _heading("Where the time goes, on the average device")
    yield from _time(best, width)
    yield from _memory(best, width)
    if answer.other_partitions:
        yield from _cuts(answer, width)

    # The last lines stay on the screen, so they say what to do next.
    if best.fits:
        yield from _heading("To launch it")
    else:
        yield from _heading("Nothing fits", "bold red")
        for sentence in words.overflow(answer):
            yield from _wrap(sentence, width)


def _time(plan: Plan, width: int) -> Iterator[Text]:
    causes = words.causes(plan)
    lines = map(Text, aligned_lines([(cause, time, f"{share:.1%}") for cause, time, share in causes], width, left=1))
    for line, (_, _, share) in zip(lines, causes, strict=True):
        cells = round(share * min(_BAR, width - len(line) - 2))
        yield line.append("  " + "█" * cells, "cyan") if cells > 0 else line


def _memory(plan: Plan, width: int) -> Iterator[Text]:
    unit, (headings, *rows) = words.memory_rows(plan)
    yield from _heading(f"Peak memory of each pipeline rank, in {unit}, against {format_bytes(plan.capacity)}")
    peaks, ranks = plan.peak_memory, _shown_ranks([plan])
    styles = ["red" if rank is not None and peaks[rank] > plan.capacity else "" for rank in ranks]
    yield from _table([headings, *(["..."] if rank is None else rows[rank] for rank in ranks)], width, ["dim", *styles])


def _cuts(answer: SearchResult, width: int) -> Iterator[Text]:
    best, partitions = answer.plans[0], words.partitions(answer)
    yield from _heading("The same layout under other partitions")
    texts = [(label, f"{words.per_stage(plan.partition)}\n{words.outcome(plan, best)}") for label, plan in partitions]
    yield from map(Text, labelled_lines(texts, width))
    yield Text()
    plans = [plan for _, plan in partitions]
    rows = [["rank", *(label for label, _ in partitions)]]
    for rank in _shown_ranks(plans):
        rows.append(["..."] if rank is None else [str(rank), *(_peak(plan, rank) for plan in plans)])
    for line in _table(rows, width, ["dim"] + [""] * (len(rows) - 1), left=len(rows[0])):
        line.highlight_regex(r"\(\S+ \S+ over\)", "red")
        yield line


def _peak(plan: Plan, rank: int) -> str:
    peak = sum(plan.memory[rank])
    return format_bytes(peak) + (f" ({format_bytes(peak - plan.capacity)} over)" if peak > plan.capacity else "")


def _shown_ranks(plans: Sequence[Plan]) -> list[int | None]:
    """The ends, the middle and each plan's fullest rank, with None for a run that is left out."""
    pp = len(plans[0].memory)
    kept = set(range(pp)) if pp <= _MOST_RANKS else {0, 1, pp // 2, pp - 2, pp - 1, *map(words.fullest, plans)}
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
