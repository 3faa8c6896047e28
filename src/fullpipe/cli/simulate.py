"""The flags of `fullpipe simulate`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from fullpipe.cli.errors import one_line_errors
from fullpipe.cli.files import check_outputs
from fullpipe.cli.options import JOB_FLAGS
from fullpipe.declaring import check_flags
from fullpipe.errors import FullpipeError
from fullpipe.launch.preflight import announce
from fullpipe.schedule.families import custom
from fullpipe.schedule.families.limits import check_num_ops

EXAMPLE = "Example: fullpipe simulate --schedule zbv --pp 4 --microbatches 8 --html zbv.html"

_AT_ONCE = 32  # ranks × micro-batches, up to which the result comes as soon as a first line would
_DEFAULT_PP = 4
_HELP = {name: flag.help for name, flag in JOB_FLAGS.items()}
_cost, _output = partial(Option, rich_help_panel="Costs"), partial(Option, rich_help_panel="Output")

Schedules = Annotated[
    list[str] | None, Option(help=f"{_HELP['schedule']} Repeat it to compare.", show_default="compare all")
]
Costs = Annotated[
    str,
    _cost(
        help="Times for one micro-batch on one rank: forward, input gradient, weight gradient. Then, if given, "
        "one hop, and what starting any op costs the host.",
        metavar="F,B,W,COMM,OP",
    ),
]


def simulate(
    schedule: Schedules = None,
    pp: Annotated[int | None, Option(help=_HELP["pp"], show_default="a CSV's own, or 4")] = None,
    microbatches: Annotated[int | None, Option(help=_HELP["microbatches"], show_default="a CSV's own, or 8")] = None,
    chunks: Annotated[int | None, Option(help=_HELP["chunks"], show_default="the schedule's own")] = None,
    slices: Annotated[int, Option(help=_HELP["slices"])] = 1,
    steps: Annotated[int, Option(help="Optimizer steps, with no wait between them, as `fit` runs them.")] = 1,
    costs: Costs = "1,1,1,0",
    memory_limit: Annotated[float | None, _cost(help=_HELP["memory_limit"], show_default="the schedule's own")] = None,
    w_memory: Annotated[float, _cost(help="The share of a micro-batch's activations that stays from B until W.")] = 0.5,
    head: Annotated[float, _cost(help="The time of the head's forward and backward for one micro-batch.")] = 0.0,
    vocab_parallel: Annotated[bool, Option("--vocab-parallel", help=_HELP["vocab_parallel"])] = False,
    json: Annotated[bool, _output("--json", help="Print one JSON object, and no text.")] = False,
    html: Annotated[Path | None, _output(help="Write an interactive page.", metavar="FILE")] = None,
    svg: Annotated[Path | None, _output(help="Write a picture.", metavar="FILE")] = None,
    trace: Annotated[Path | None, _output(help="Write a trace for Perfetto.", metavar="FILE")] = None,
    csv: Annotated[Path | None, _output(help="Write the order of ops.", metavar="FILE")] = None,
    force: Annotated[bool, _output("--force", help="Replace files that exist.")] = False,
) -> None:
    """Draw and time a schedule, or compare them all. Needs no model and no GPU."""
    from fullpipe.cli import simulation
    from fullpipe.report.compare import SimulationSettings

    with one_line_errors():
        asked = {"--html": html, "--svg": svg, "--trace": trace, "--csv": csv}
        paths = {flag: path for flag, path in asked.items() if path is not None}
        check_outputs(paths, force)
        if not 0 <= w_memory <= 1:
            raise FullpipeError(f"--w-memory {w_memory:g} is not a share; use a number from 0 to 1.")
        if not 0 <= head <= simulation.LARGEST_COST:
            raise FullpipeError(f"--head {head:g} is out of range; use 0 to {simulation.LARGEST_COST}.")
        for flag, count in (("--steps", steps), ("--slices", slices)):
            if count < 1:
                raise FullpipeError(f"{flag} {count} is too small; use 1 or more.")
        check_flags({}, {"pp": pp, "chunks": chunks, "slices": slices})
        names = list(dict.fromkeys(map(custom.normalize_name, schedule or ())))
        # Sizes that are not given come from the first CSV, if there is one.
        file = next(filter(custom.has_fixed_size, names), None)
        fixed = custom.resolve_schedule(file, pp, microbatches, slices=slices) if file else None
        if pp is None:
            pp = fixed.pp if fixed else _DEFAULT_PP
        if microbatches is None:
            microbatches = fixed.microbatches if fixed else custom.DEFAULT_MICROBATCHES
        check_num_ops(pp, microbatches, chunks or 1, slices, steps)
        vocab_parallel = (vocab_parallel and pp > 1) or bool(fixed and fixed.vocab_parallel)
        times = simulation.parse_costs(costs)
        setting = SimulationSettings(
            pp, microbatches, chunks, times, w_memory, memory_limit, steps, head, vocab_parallel, slices
        )
        if pp * microbatches * slices * steps > _AT_ONCE:
            announce(f"simulating {', '.join(names) or 'every schedule'} with {setting} ...")
        simulation.run(names, setting, json, paths, force)
