"""A contest is one piece of work, the entrants that do it, and the rows of the table that compare them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from benchmarks.timing import alternate, ratios, spread

HEADER = ("Feature", "Interface", "Input", "Timed", "Against", "Its seconds", "fullpipe's", "Times as fast", "Results")
# What a clock covers.
WORK, COMMAND, AFTER_IMPORTS = "the work", "whole command", "after imports"


class Run(NamedTuple):
    seconds: Mapping[str, float]  # by clock
    result: Any


Entrant = Callable[[], Run]


class Row(NamedTuple):
    feature: str
    interface: str
    clock: str
    ours: Entrant


@dataclass(frozen=True)
class Contest:
    """`compare` gets two results, raises unless they show the same work, and says how well they agree.

    `peers` has the peer at each of its settings. To save time only those in `fastest` run, if it names any.
    """

    size: str
    input: str
    rows: Sequence[Row]
    peers: Mapping[str, Entrant]
    compare: Callable[[Any, Any], str]
    fastest: Sequence[str] = ()


def run_contest(contest: Contest, rows: Sequence[Row], rounds: int, every_setting: bool) -> list[tuple[str, ...]]:
    """Runs the entrants in turn, and returns the table's line for each row, against the peer that is fastest there."""
    names = contest.peers if every_setting or not contest.fastest else contest.fastest
    peers = {name: contest.peers[name] for name in names}
    entrants = {f"fullpipe, {row.interface}": row.ours for row in rows} | peers
    title = f"{rows[0].feature}, {contest.size}"
    runs = alternate(
        {name: partial(_logged, f"{title}: {name}", entrant) for name, entrant in entrants.items()}, rounds
    )
    lines = []
    for row in rows:
        own = runs[f"fullpipe, {row.interface}"]
        ours = [run.seconds[row.clock] for run in own]
        theirs = {name: [run.seconds[row.clock] for run in runs[name]] for name in peers}
        best = min(peers, key=lambda name: median(theirs[name]))
        figures = f"{median(theirs[best]):.3g}", f"{median(ours):.3g}", spread(ratios(theirs[best], ours), ".2f")
        agreement = contest.compare(own[0].result, runs[best][0].result)
        lines.append((row.feature, row.interface, contest.input, row.clock, best, *figures, agreement))
    return lines


def require_equal(what: str, ours: Any, theirs: Any) -> str:
    if ours != theirs:
        raise AssertionError(f"the {what} differ: {ours!r:.300} against {theirs!r:.300}")
    return f"equal {what}"


def _logged(title: str, entrant: Entrant) -> Run:
    run = entrant()
    print(title, *(f"{clock} {seconds:.3f} s" for clock, seconds in run.seconds.items()), sep="; ", file=sys.stderr)
    return run
