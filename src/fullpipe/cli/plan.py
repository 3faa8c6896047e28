"""The command `fullpipe plan` and its flags."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fullpipe.cli.errors import one_line_errors
from fullpipe.cli.files import check_outputs
from fullpipe.cli.options import JOB_FLAGS, MODEL_HELP, given_flags, parse_partition, with_option_flags
from fullpipe.costs.hardware.cluster_file import ClusterSpec, read_cluster
from fullpipe.costs.hardware.devices import DEFAULT_DEVICE, NAMES
from fullpipe.declaring import DATA, GENERAL, LORA, METHOD, OPTIMIZER, Option, at_least, check_flags, declared_options
from fullpipe.errors import FullpipeError
from fullpipe.options import options_used_by
from fullpipe.planner.plan import SEARCHED, Balance, Job
from fullpipe.training.options import TrainOptions

EXAMPLE = "Example: fullpipe plan --model llama3-70b --device h100 --gpus 512 --seq-len 8192 --batch-size 512"

_PINS, _HARDWARE = "Pins (what is left out is searched)", "Hardware (in place of the device's own)"

_FLAGS = {
    "device": Option(
        f"One of {', '.join(NAMES)}; or local, to measure this machine.", GENERAL, kind=str, default_text=DEFAULT_DEVICE
    ),
    "gpus": Option(
        "Devices in all.",
        GENERAL,
        at_least(1),
        kind=int,
        default_text="pp × tp × dp if --pp is given, or else one node's",
    ),
    **{name: JOB_FLAGS[name]._replace(panel=GENERAL) for name in ("seq_len", "batch_size")},
    **options_used_by("plan"),
    "balance": Option(
        "Cut for the shortest step, or for the lowest peak of memory.", METHOD, kind=Balance, default=Job.balance
    ),
    "document_length": Option(
        "Tokens in the document that the average token of a packed row lies in.",
        DATA,
        kind=float,
        default_text="the row's",
    ),
    "labelled_share": Option("The share of the tokens that have a label.", DATA, kind=float, default=1),
    "prefix_share": Option(
        "The share of a replica's tokens that repeat another row's prefix.", DATA, kind=float, default=0
    ),
    "data": JOB_FLAGS["data"]._replace(panel=DATA, default=None, default_text="the three figures above"),
    "objective": JOB_FLAGS["objective"]._replace(panel=DATA),
}
_FLAGS |= {name: option._replace(panel=METHOD) for name, option in _FLAGS.items() if option.panel in (LORA, OPTIMIZER)}
_FLAGS["dtype"] = _FLAGS["dtype"]._replace(default_text="bf16; for local, as in train")
# What the search chooses has no default to show.
_FLAGS |= {
    name: JOB_FLAGS[name]._replace(panel=_PINS, default=None, default_text=None)
    for name in (*SEARCHED, "recompute_blocks")
}
_figure = partial(Option, panel=_HARDWARE, kind=str, metavar="RATE")
_FIGURES = {
    "cluster": _figure("A TOML file with a device and its figures.", kind=Path, metavar="FILE"),
    "memory": _figure("One device's memory, such as 80GB.", metavar="SIZE"),
    "flops": _figure("Its dense peak in bf16, such as 989TFLOPS."),
    "fp32_flops": _figure("Its peak in fp32."),
    "memory_bandwidth": _figure("Its memory's speed, such as 3.35TB/s."),
    "gpus_per_node": _figure("Devices in a node.", kind=int, metavar="COUNT"),
    "inside_bandwidth": _figure("Inside a node, one way, such as 450GB/s."),
    "inside_latency": _figure("Inside a node, such as 3us.", metavar="TIME"),
    "between_bandwidth": _figure("Between nodes, per device, such as 400Gbps."),
    "node_bandwidth": _figure("Between nodes, for a whole node, such as 100Gbps."),
    "between_latency": _figure("Between nodes, such as 10us.", metavar="TIME"),
    "host_bandwidth": _figure("From a device to its host, such as 16GB/s."),
    "host_memory": _figure("A node's own memory, for offload, such as 256GB.", metavar="SIZE"),
}
_output = partial(typer.Option, readable=False, rich_help_panel="Output")


@with_option_flags(_FLAGS | _FIGURES, after="model")
def plan(
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
    inference: Annotated[
        bool, typer.Option("--inference", help="Plan for generating: count weights and cache.")
    ] = False,
    refresh: Annotated[bool, typer.Option("--refresh", help="With --device local, measure again.")] = False,
    compare: Annotated[
        list[str] | None, _output(help="Also price this partition. Repeatable.", metavar="BLOCKS")
    ] = None,
    json: Annotated[bool, _output("--json", help="Print one JSON object, and no text.")] = False,
    out: Annotated[Path | None, _output(help="Where to write the best plan, for train --plan.", metavar="FILE")] = None,
    html: Annotated[Path | None, _output(help="Write an interactive page.", metavar="FILE")] = None,
    force: Annotated[bool, _output("--force", help="Replace files that exist.")] = False,
    **flags: Any,
) -> None:
    """Predict whether a model fits, how to cut it and how fast it trains. Needs no weights and no GPU."""
    from fullpipe.cli import planning

    with one_line_errors():
        figures = {name: flags.pop(name) for name in ("device", *_FIGURES)}
        flags["partition"] = parse_partition(flags["partition"])
        flags["recompute"] = planning.pinned_recompute(flags["recompute"], flags.pop("recompute_blocks"))
        given: dict[str, Any] = {"batch_size": TrainOptions.batch_size} | given_flags(flags)
        check_flags(_FLAGS | declared_options(TrainOptions), given)
        if inference and out:
            raise FullpipeError("--out writes a plan for train; with --inference, use the printed command or --json.")
        cuts = [parse_partition(text, "--compare") or () for text in compare or ()]
        cluster_file = figures.pop("cluster")
        spec = (read_cluster(cluster_file) if cluster_file else ClusterSpec()).with_flags(**figures)
        check_outputs({flag: path for flag, path in (("--out", out), ("--html", html)) if path}, force)
        result = planning.run_planner(given | {"model": model, "inference": inference}, spec, cuts, refresh)
        planning.show_result(result, given.get("schedule"), json, out, html, force)
