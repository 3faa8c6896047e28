"""What `fullpipe plan` does once its flags are read: it fills in defaults, runs the planner, and shows the result."""

import atexit
import gc
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import typer
from rich.console import Console

from fullpipe.cli.files import write_output
from fullpipe.cli.options import parse_recompute
from fullpipe.config import SECTION_OF
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.hardware.cluster_file import ClusterSpec
from fullpipe.costs.hardware.devices import DEFAULT_DEVICE, LOCAL, preset
from fullpipe.costs.partition import Recompute
from fullpipe.data.files.sources import locate_data
from fullpipe.declaring import flag
from fullpipe.errors import FullpipeError
from fullpipe.launch.preflight import announce, check_model_path, check_schedule, first_line
from fullpipe.options import DEFAULT_SEQ_LEN, options_used_by
from fullpipe.planner import plan_file
from fullpipe.planner.plan import SEARCHED, Job, SearchResult
from fullpipe.planner.search.answer import with_implied_pins
from fullpipe.progress import IMPORTING, status_line
from fullpipe.schedule.families.custom import is_custom
from fullpipe.training.options import TrainOptions
from fullpipe.unsupported import check_features

# The options that --inference refuses. It takes those of `serve`, the number of servers, and their micro-batches.
_FOR_TRAINING = [name for name in SEARCHED if name not in ("dp", "microbatches", "schedule", *options_used_by("serve"))]
_FOR_TRAINING += ["document_length", "labelled_share", "prefix_share", "share_prefixes", "data", "optimizer"]
_PAIRED = ("dpo", "reward")  # the objectives whose rows come in pairs
_FROM_DATA = ("document_length", "labelled_share", "prefix_share")


def pinned_recompute(everything: bool | None, blocks: str | None) -> Recompute | None:
    """Returns the value that `--recompute` and `--recompute-blocks` pin, or None if neither was given."""
    if blocks is None:
        return everything
    if everything is False:
        raise FullpipeError(f"--no-recompute means no blocks, but --recompute-blocks says {blocks}; give one of them.")
    return parse_recompute(bool(everything), blocks)


def run_planner(
    given: dict[str, Any], spec: ClusterSpec, compare: Sequence[tuple[int, ...]], refresh: bool
) -> SearchResult:
    """Returns the best plans for the flags that were `given`, which are arguments of `Job.of`."""
    _check_flags(given, spec, compare, refresh)
    announce(first_line(f"planning {given['model']} on {'this machine' if spec.device == LOCAL else spec.device}"))
    atexit.register(gc.freeze)  # or Python would spend seconds on collecting as it exits
    if spec.device != LOCAL and "torch" not in sys.modules:  # on a busy machine, more threads only wait for each other
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # imports and the search make millions of small objects that are no garbage
    with redirect_stdout(sys.stderr), status_line() as report:  # whatever a library prints must not spoil --json
        report(IMPORTING)
        filled = given | _read_model(given)  # before measuring, so that a wrong model is refused early
        cluster, filled["gpus"], filled["dtype"] = _hardware(given, spec, refresh)
        from fullpipe.profiling.planning import make_plan

        def planner(job: Job) -> SearchResult:
            return make_plan(job, cluster, compare, report)

        if "data" in given:
            report("reading the data")
            return _plan_for_data(given, filled, planner)
        return planner(Job.of(**filled))


def _plan_for_data(
    given: dict[str, Any], filled: dict[str, Any], planner: Callable[[Job], SearchResult]
) -> SearchResult:
    """Tokenises --data as `train` would, and plans for its length, labels, documents and shared prefixes."""
    from fullpipe.training.data.inputs import DataReader
    from fullpipe.training.data.statistics import data_hints, plan_for_data

    objective = given.get("objective", "sft")
    group = 1 + (objective in _PAIRED)
    names = "seq_len", "dp", "share_prefixes", "revision", "trust_remote_code"
    passed = {name: given[name] for name in names if name in given} | {"batch_size": given["batch_size"] // group}
    options = TrainOptions(filled["model"], tuple(given["data"]), Path(), objective=objective, **passed)
    corpus = DataReader(options).read(Console(stderr=True, markup=False, highlight=False)).corpus
    job = {name: value for name, value in filled.items() if name not in ("data", "objective")}
    job |= {"seq_len": corpus.seq_len, "group_size": group, **data_hints(options, corpus)}
    return plan_for_data(Job.of(**job), options, corpus, planner)


def show_result(
    result: SearchResult, schedule: str | None, as_json: bool, out: Path | None, html: Path | None, force: bool
) -> None:
    """Prints the plans and writes the files that were asked for. `schedule` is the value of --schedule, if any."""
    custom = schedule if schedule and is_custom(schedule) else None
    command = plan_file.launch_command(result.plans[0], result.cluster, out, custom)
    if out:
        write_output(out, plan_file.dumps(result), force)
    if html:
        from fullpipe.report.plan_page import plan_page

        write_output(html, plan_page(result, command), force)
    if as_json:
        typer.echo(json.dumps({**plan_file.to_json(result), "command": command}))
    else:
        from fullpipe.report.plan_terminal import print_plans

        print_plans(result, command, Console(markup=False, highlight=False, emoji=False))
    for path in filter(None, (out, html)):
        typer.echo(f"wrote {path}", err=True)


def _check_flags(given: dict[str, Any], spec: ClusterSpec, compare: Sequence[tuple[int, ...]], refresh: bool) -> None:
    """Raises FullpipeError for what can be refused without waiting for torch."""
    schedule = given.get("schedule", "auto")
    if refresh and spec.device != LOCAL:
        raise FullpipeError(f"--refresh measures this machine, but the device is {spec.device}; add --device local.")
    if given["inference"]:
        _check_inference_flags(given)
    if "objective" in given and "data" not in given:
        raise FullpipeError("--objective says how to read --data; add that, or leave --objective out.")
    for name in (name for name in _FROM_DATA if name in given and "data" in given):
        raise FullpipeError(f"{flag(name)} is taken from --data; leave one of the two out.")
    if given.get("prefix_share") and given.get("share_prefixes") is False:
        raise FullpipeError("--prefix-share saves nothing under --no-share-prefixes; leave one of the two out.")
    if given.get("objective") in _PAIRED and given["batch_size"] % 2:
        raise FullpipeError(f"--batch-size {given['batch_size']} counts rows, and each pair has two; make it even.")
    check_schedule(schedule, given.get("chunks"))
    for name, blocks in (("--partition", given.get("partition")), *(("--compare", cut) for cut in compare)):
        if blocks is not None and (not blocks or min(blocks) < 0):
            raise FullpipeError(f"{name} {list(blocks)} is not a list of block counts; write it like 18,12.")
    sizes, gpus = _pinned_sizes(given), given.get("gpus")
    ranks, pins_all = math.prod(sizes.values()), len(sizes) == 3
    if gpus and (gpus % ranks or (pins_all and gpus != ranks)):
        pinned = " ".join(f"{flag(name)} {size}" for name, size in sizes.items())
        fitting = ranks if pins_all else f"a multiple of {ranks}"
        raise FullpipeError(f"--gpus {gpus} does not fit {pinned}; make it {fitting}, or change the pins.")
    _check_pins(given, spec, compare)
    check_model_path(given["model"])
    for source in given.get("data", ()):
        locate_data(source)


def _check_pins(given: dict[str, Any], spec: ClusterSpec, compare: Sequence[tuple[int, ...]]) -> None:
    """Raises FullpipeError for pins that do not combine, whatever the model and the sizes that are left free."""
    job = Job.of(given["model"], 1, 1, 1, **{name: value for name, value in given.items() if name in SECTION_OF})
    cluster = preset(DEFAULT_DEVICE) if spec.device == LOCAL else spec.apply(preset(spec.device))
    with_implied_pins(job, cluster, compare)
    check_features({**job.config.features, "no fsdp": job.pin("fsdp") is False, "no tp": job.pin("tp") == 1})


def _check_inference_flags(given: dict[str, Any]) -> None:
    if given.get("schedule", "auto") != "auto" or any(map(given.get, ("fsdp", "recompute", "chunks", "memory_limit"))):
        raise FullpipeError(
            "--schedule, --chunks, --memory-limit, --fsdp and --recompute are for training; "
            "leave them out with --inference."
        )
    for name in _FOR_TRAINING:
        if given.get(name):
            raise FullpipeError(f"{flag(name)} is for training; leave it out with --inference.")
    if given.get("ep", 1) > 1:
        raise FullpipeError(
            "--inference does not price --ep; use --tp, which splits the experts too, and the attention."
        )


def _pinned_sizes(given: dict[str, Any]) -> dict[str, int]:
    return {name: given[name] for name in ("tp", "pp", "dp") if name in given}


def _gpus(given: dict[str, Any], per_node: int) -> int:
    """Returns --gpus, which defaults to tp × pp × dp if --pp is pinned or they do not divide a node, else a node's."""
    ranks = math.prod(_pinned_sizes(given).values())
    return int(given.get("gpus") or (ranks if "pp" in given or per_node % ranks else per_node))


def _hardware(given: dict[str, Any], spec: ClusterSpec, refresh: bool) -> tuple[Cluster, int, str]:
    """Returns the cluster, the number of devices and the name of the compute dtype."""
    if spec.device != LOCAL:
        cluster = spec.apply(preset(spec.device))
        return cluster, _gpus(given, cluster.gpus_per_node), given.get("dtype", "bf16")
    import torch

    from fullpipe.models.precision import choose_dtype
    from fullpipe.profiling.local import local_cluster
    from fullpipe.profiling.machine import device_count

    if given.get("compile") and not torch.cuda.is_available():
        raise FullpipeError(
            "--device local prices compiled blocks only on GPUs; leave --compile out, or name a device."
        )
    gpus = _gpus(given, device_count())
    dtype = "bf16" if choose_dtype(given.get("dtype")) == torch.bfloat16 else "fp32"
    return spec.apply(local_cluster(gpus, refresh)), gpus, dtype


def _read_model(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that depend on the model: its name pinned to a commit, `seq_len` and `quantize`."""
    from fullpipe.models.adapters.sources import pin_revisions, resolve_base_model, resolve_quantize
    from fullpipe.models.library_output import quiet_libraries
    from fullpipe.models.loading.source import max_positions, read_config

    quiet_libraries()
    model = pin_revisions(given["model"], given.get("revision"), given.get("trust_remote_code", False))
    positions = max_positions(read_config(resolve_base_model(model) or model))
    seq_len = given.get("seq_len", min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN))
    if positions and seq_len > positions:
        typer.echo(
            f"warning: --seq-len {seq_len} is beyond this model's {positions} positions; "
            "train refuses that until its config's max_position_embeddings is raised.",
            err=True,
        )
    return {"model": model, "seq_len": seq_len, "quantize": resolve_quantize(model, given.get("quantize"))}
