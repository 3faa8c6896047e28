"""The command `fullpipe plan` and its flags."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from fullpipe.cli.errors import one_line_errors
from fullpipe.cli.files import check_outputs
from fullpipe.cli.options import JOB_FLAGS, MODEL_HELP, given_flags, parse_partition, with_option_flags
from fullpipe.costs.hardware.cluster_file import ClusterSpec, read_cluster
from fullpipe.costs.hardware.devices import DEFAULT_DEVICE, NAMES
from fullpipe.declaring import GENERAL, LORA, METHOD, at_least, check_flags, declared_options
from fullpipe.errors import FullpipeError
from fullpipe.options import options_used_by
from fullpipe.planner.plan import SEARCHED, Job
from fullpipe.training.options import TrainOptions

EXAMPLE = "Example: fullpipe plan --model llama3-70b --device h100 --gpus 512 --seq-len 8192 --batch-size 512"


def _hardware_flag(text: str, metavar: str) -> Any:
    return Option(help=text, metavar=metavar, readable=False, rich_help_panel="Hardware (in place of the device's own)")


def _data_flag(text: str, shown: str) -> Any:
    return Option(help=text, show_default=shown, rich_help_panel="Data")


def _output_flag(text: str, *flags: str, metavar: str | None = None) -> Any:
    return Option(*flags, help=text, metavar=metavar, readable=False, rich_help_panel="Output")


Device = Annotated[
    str | None,
    Option(help=f"One of {', '.join(NAMES)}; or local, to measure this machine.", show_default=DEFAULT_DEVICE),
]
GPUs = Annotated[
    int | None, Option(help="Devices in all.", show_default="pp × tp × dp if --pp is given, or else one node's")
]
Balance = Annotated[
    Literal["time", "memory"],
    Option(
        help="Cut for the shortest step, or for the lowest peak of memory.",
        case_sensitive=False,
        rich_help_panel="Method",
    ),
]

_FLAGS = {name: JOB_FLAGS[name]._replace(panel=GENERAL) for name in ("seq_len", "batch_size")} | options_used_by("plan")
_FLAGS["optimizer"] = _FLAGS["optimizer"]._replace(panel=METHOD)
_FLAGS |= {name: option._replace(panel=METHOD) for name, option in _FLAGS.items() if option.panel == LORA}
_FLAGS["dtype"] = _FLAGS["dtype"]._replace(default_text="bf16; for local, as in train")
# What the search chooses has no default to show.
_FLAGS |= {
    name: JOB_FLAGS[name]._replace(panel="Pins (what is left out is searched)", default=None, default_text=None)
    for name in (*(name for name in _FLAGS if name in SEARCHED), "recompute_blocks")
}


@with_option_flags(_FLAGS, after="inference")
def plan(
    model: Annotated[str, Option(help=MODEL_HELP)],
    device: Device = None,
    gpus: GPUs = None,
    inference: Annotated[bool, Option("--inference", help="Plan for generating: count weights and cache.")] = False,
    balance: Balance = Job.balance,
    document_length: Annotated[
        float | None, _data_flag("Tokens in the document that the average token of a packed row lies in.", "the row's")
    ] = None,
    labelled_share: Annotated[float | None, _data_flag("The share of the tokens that have a label.", "1")] = None,
    cluster: Annotated[Path | None, _hardware_flag("A TOML file with a device and its figures.", "FILE")] = None,
    memory: Annotated[str | None, _hardware_flag("One device's memory, such as 80GB.", "SIZE")] = None,
    flops: Annotated[str | None, _hardware_flag("Its dense peak in bf16, such as 989TFLOPS.", "RATE")] = None,
    fp32_flops: Annotated[str | None, _hardware_flag("Its peak in fp32.", "RATE")] = None,
    memory_bandwidth: Annotated[str | None, _hardware_flag("Its memory's speed, such as 3.35TB/s.", "RATE")] = None,
    gpus_per_node: Annotated[int | None, _hardware_flag("Devices in a node.", "COUNT")] = None,
    inside_bandwidth: Annotated[str | None, _hardware_flag("Inside a node, one way, such as 450GB/s.", "RATE")] = None,
    inside_latency: Annotated[str | None, _hardware_flag("Inside a node, such as 3us.", "TIME")] = None,
    between_bandwidth: Annotated[
        str | None, _hardware_flag("Between nodes, per device, such as 400Gbps.", "RATE")
    ] = None,
    node_bandwidth: Annotated[
        str | None, _hardware_flag("Between nodes, for a whole node, such as 100Gbps.", "RATE")
    ] = None,
    between_latency: Annotated[str | None, _hardware_flag("Between nodes, such as 10us.", "TIME")] = None,
    host_bandwidth: Annotated[str | None, _hardware_flag("From a device to its host, such as 16GB/s.", "RATE")] = None,
    host_memory: Annotated[
        str | None, _hardware_flag("A node's own memory, for offload, such as 256GB.", "SIZE")
    ] = None,
    refresh: Annotated[bool, Option("--refresh", help="With --device local, measure again.")] = False,
    compare: Annotated[
        list[str] | None, _output_flag("Also price this partition. Repeatable.", metavar="BLOCKS")
    ] = None,
    json: Annotated[bool, _output_flag("Print one JSON object, and no text.", "--json")] = False,
    out: Annotated[Path | None, _output_flag("Where to write the best plan, for train --plan.", metavar="FILE")] = None,
    html: Annotated[Path | None, _output_flag("Write an interactive page.", metavar="FILE")] = None,
    force: Annotated[bool, _output_flag("Replace files that exist.", "--force")] = False,
    **flags: Any,
) -> None:
    """Predict whether a model fits, how to cut it and how fast it trains. Needs no weights and no GPU."""
    from fullpipe.cli import planning

    with one_line_errors():
        flags["partition"] = parse_partition(flags["partition"])
        flags["recompute"] = planning.pinned_recompute(flags["recompute"], flags.pop("recompute_blocks"))
        flags |= {"document_length": document_length, "labelled_share": labelled_share}
        given: dict[str, Any] = {"batch_size": TrainOptions.batch_size} | given_flags(flags)
        check_flags(declared_options(TrainOptions) | _FLAGS, given | {"gpus": gpus})
        if gpus is not None and (fault := at_least(1).complaint_about(gpus)):
            raise FullpipeError(f"--gpus {gpus} {fault}.")
        if inference and out:
            raise FullpipeError("--out writes a plan for train; with --inference, use the printed command or --json.")
        given |= {"model": model, "gpus": gpus, "inference": inference, "balance": balance}
        cuts = [parse_partition(text, "--compare") or () for text in compare or ()]
        spec = (read_cluster(cluster) if cluster else ClusterSpec()).with_flags(
            device,
            memory=memory,
            flops=flops,
            fp32_flops=fp32_flops,
            memory_bandwidth=memory_bandwidth,
            gpus_per_node=gpus_per_node,
            inside_bandwidth=inside_bandwidth,
            inside_latency=inside_latency,
            between_bandwidth=between_bandwidth,
            between_latency=between_latency,
            node_bandwidth=node_bandwidth,
            host_bandwidth=host_bandwidth,
            host_memory=host_memory,
        )
        check_outputs({flag: path for flag, path in (("--out", out), ("--html", html)) if path}, force)
        result = planning.run_planner(given, spec, cuts, refresh)
        planning.show_result(result, given.get("schedule"), json, out, html, force)
