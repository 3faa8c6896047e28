"""The work of `fullpipe simulate`, which is imported only when that command runs."""

import json
import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from fullpipe.cli.files import write_output
from fullpipe.errors import FullpipeError
from fullpipe.report import tables, terminal
from fullpipe.report.compare import SimulationSettings, compare, evaluate
from fullpipe.report.simulation_result import SimulationResult, SkippedSchedule, to_json
from fullpipe.report.svg import to_svg
from fullpipe.report.trace import to_trace
from fullpipe.schedule.families import ALL_NAMES, NAMES, csv

# Within these, sums and ratios of times neither overflow nor vanish.
_SMALLEST_COST, LARGEST_COST = 1e-30, 1e30
_Entries = Sequence[SimulationResult | SkippedSchedule]


def run(
    names: Sequence[str], setting: SimulationSettings, as_json: bool, paths: Mapping[str, Path], force: bool
) -> None:
    """Simulates the named schedules, or all, prints the result, and writes the file of each output flag in `paths`.

    The first schedule is the one that is drawn in the terminal, and whose order is written.
    """
    # A user's schedule function may print, and standard output must stay JSON.
    with redirect_stdout(sys.stderr):
        outcomes = [evaluate(name, setting) for name in names or ["auto"]]
    every = ALL_NAMES if setting.steps > 1 else NAMES
    others = [] if names else compare([name for name in every if name != "auto"], setting)
    entries = [*outcomes, *others]
    for flag, path in paths.items():
        write_output(path, _render(flag, entries, setting), force)
    print(json.dumps(to_json(outcomes[0], entries)) if as_json else _text(outcomes[0], entries, setting), flush=True)
    for path in paths.values():
        print(f"wrote {path}", file=sys.stderr)


def parse_costs(text: str) -> tuple[float, ...]:
    """Parses the value of --costs into (F, B, W, COMM), with OP if it is given."""
    try:
        costs = tuple(float(part) for part in text.split(","))
    except ValueError:
        costs = ()
    if len(costs) not in (3, 4, 5):
        raise FullpipeError(f"--costs {text!r} is not 3 to 5 numbers; write F,B,W[,COMM[,OP]], like 1,1.2,0.8,0.1.")
    for cost in costs:
        if not 0 <= cost < math.inf:
            raise FullpipeError(f"--costs {text} holds {cost:g}; use finite numbers, 0 or more.")
        if cost and not _SMALLEST_COST <= cost <= LARGEST_COST:
            raise FullpipeError(f"--costs {text} holds {cost:g}; use 0, or {_SMALLEST_COST} to {LARGEST_COST}.")
    if not any(costs[:3]):
        raise FullpipeError(f"--costs {text} leaves no work to schedule; make F, B or W more than 0.")
    return costs if len(costs) > 3 else (*costs, 0.0)


def _text(lead: SimulationResult, entries: _Entries, setting: SimulationSettings) -> str:
    """Returns the terminal's output: the first schedule's picture and figures, and a table if there are others."""
    width = shutil.get_terminal_size((120, 24)).columns
    capable = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    colour = not os.environ.get("NO_COLOR") and (capable or os.environ.get("FORCE_COLOR", "0") not in ("", "0"))
    chunks = f" with {lead.view.chunks} chunks" if lead.view.chunks > 1 else ""
    blocks = [
        [f"{lead.view.name}{chunks}: {setting}"],
        terminal.draw_timeline(lead.view, width, colour),
        tables.summary_lines(lead, width),
    ]
    if len(entries) > 1:
        blocks.append(tables.comparison_lines(entries, width))
    return "\n\n".join("\n".join(block) for block in blocks)


def _render(flag: str, entries: _Entries, setting: SimulationSettings) -> str:
    """Returns the content of the file that `flag`, such as --svg, asks for."""
    views = [entry.view for entry in entries if isinstance(entry, SimulationResult)]
    if flag == "--csv":
        return csv.dumps(views[0].schedule)
    if flag == "--svg":
        return to_svg(views)
    if flag == "--trace":
        return to_trace(views)
    from fullpipe.report.page import to_html  # Jinja2 takes longer to import than a small simulation takes to run

    misfits = [f"{entry.name} does not fit: {entry.reason}" for entry in entries if isinstance(entry, SkippedSchedule)]
    title = f"{len(views)} schedules compared" if len(views) > 1 else views[0].name
    return to_html(views, title, [f"Simulated with {setting}.", *misfits])
