"""What `fullpipe plan` does once its flags are read: fill in the defaults, ask the planner, and show the answer."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from rich.console import Console

from fullpipe.cli.files import write_output
from fullpipe.cli.options import parse_recompute
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.hardware.cluster_file import ClusterSpec
from fullpipe.costs.hardware.devices import LOCAL, preset
from fullpipe.declaring import flag
from fullpipe.errors import FullpipeError
from fullpipe.options import DEFAULT_SEQ_LEN
from fullpipe.planner import plan_file
from fullpipe.planner.plan import Job, Pins, SearchResult
from fullpipe.report.working import working
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families.custom import is_custom

_FOR_TRAINING = ("vocab_parallel", "compile", "slices", "offload", "offload_optimizer", "reshard", "sequence_parallel")


def pinned_recompute(everything: bool | None, blocks: str | None) -> bool | int | tuple[int, ...] | None:
    if blocks is None:
        return everything
    if everything is False:
        raise FullpipeError(f"--no-recompute means no blocks, but --recompute-blocks says {blocks}; give one of them.")
    return parse_recompute(bool(everything), blocks)


def ask(
    job: dict[str, Any], spec: ClusterSpec, pins: Pins, cuts: Sequence[tuple[int, ...]], refresh: bool
) -> SearchResult:
    """`job` has the fields of a `Job`, but for those that are left to their defaults."""
    _check(job, spec, pins, cuts, refresh)
    atexit.register(gc.freeze)  # or Python would spend seconds on collecting as it exits
    if spec.device != LOCAL and "torch" not in sys.modules:  # on a busy machine, more threads only wait for each other
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # imports and the search make millions of small objects that are no garbage
    with redirect_stdout(sys.stderr), working() as report:  # whatever a library prints must not spoil --json
        report("loading torch and transformers")
        # Before measuring, so that a wrong model is refused early.
        model = _pinned_model(job)
        seq_len = _sequence_length(model, job.get("seq_len"))
        cluster, gpus, dtype = _hardware(job.get("gpus"), job.get("dtype"), spec, pins, refresh)
        from fullpipe.models.adapters.sources import resolve_quantize
        from fullpipe.profiling.planning import make_plan

        pins = replace(pins, quantize=resolve_quantize(model, pins.quantize))
        settled: dict[str, Any] = {**job, "model": model, "gpus": gpus, "seq_len": seq_len, "dtype": dtype}
        return make_plan(Job(**settled), cluster, pins, cuts, report)


def show(answer: SearchResult, pins: Pins, as_json: bool, out: Path | None, html: Path | None, force: bool) -> None:
    own = pins.schedule if is_custom(pins.schedule) else None
    command = plan_file.launch_command(answer.plans[0], answer.cluster, out, own)
    if out:
        write_output(out, plan_file.dumps(answer), force)
    if html:
        from fullpipe.report.plan_page import plan_page

        write_output(html, plan_page(answer, command), force)
    if as_json:
        typer.echo(json.dumps({**plan_file.to_json(answer), "command": command}))
    else:
        from fullpipe.report.plan_terminal import print_plans

        print_plans(answer, command, Console(markup=False, highlight=False, emoji=False))
    for path in filter(None, (out, html)):
        typer.echo(f"wrote {path}", err=True)


def _check(job: dict[str, Any], spec: ClusterSpec, pins: Pins, cuts: Sequence[tuple[int, ...]], refresh: bool) -> None:
    """What can be refused without waiting for torch."""
    if refresh and spec.device != LOCAL:
        raise FullpipeError(f"--refresh measures this machine, but the device is {spec.device}; add --device local.")
    for_training = pins.schedule != "auto" or pins.fsdp or pins.recompute or pins.chunks or pins.memory_limit
    if job["inference"] and for_training:
        raise FullpipeError(
            "--schedule, --chunks, --memory-limit, --fsdp and --recompute are for training; "
            "leave them out with --inference."
        )
    data = [flag(name) for name in ("document_length", "labelled_share", "optimizer") if name in job]
    methods = [flag(name) for name in _FOR_TRAINING if getattr(pins, name)]
    if job["inference"] and (given := data + methods):
        raise FullpipeError(f"{given[0]} is for training; leave it out with --inference.")
    if job["inference"] and (pins.ep or 1) > 1:
        raise FullpipeError(
            "--inference does not price --ep; use --tp, which splits the experts too, and the attention."
        )
    if spec.device == LOCAL and pins.compile:
        raise FullpipeError("--device local times blocks that are not compiled; leave --compile out, or name a device.")
    if not is_custom(pins.schedule) and pins.schedule != "auto":
        schedules.placement(pins.schedule, 1, pins.chunks)  # refuses an unknown name, or chunks that do not fit it
    for name, blocks in (("--partition", pins.partition), *(("--compare", cut) for cut in cuts)):
        if blocks is not None and (not blocks or min(blocks) < 0):
            raise FullpipeError(f"{name} {list(blocks)} is not a list of block counts; write it like 18,12.")
    sizes = {"--tp": pins.tp, "--pp": pins.pp, "--dp": pins.dp}
    gpus, ranks = job.get("gpus"), _pinned_ranks(pins)
    if gpus and (gpus % ranks or (all(sizes.values()) and gpus != ranks)):
        pinned = " ".join(f"{flag} {size}" for flag, size in sizes.items() if size)
        fitting = ranks if all(sizes.values()) else f"a multiple of {ranks}"
        raise FullpipeError(f"--gpus {gpus} does not fit {pinned}; make it {fitting}, or change the pins.")


def _pinned_ranks(pins: Pins) -> int:
    return (pins.tp or 1) * (pins.pp or 1) * (pins.dp or 1)


def _default_gpus(pins: Pins, node: int) -> int:
    ranks = _pinned_ranks(pins)
    return ranks if pins.pp or node % ranks else node


def _hardware(
    gpus: int | None, dtype: str | None, spec: ClusterSpec, pins: Pins, refresh: bool
) -> tuple[Cluster, int, str]:
    """The cluster, the number of devices and the type to compute in."""
    if spec.device != LOCAL:
        cluster = spec.apply(preset(spec.device))
        return cluster, gpus or _default_gpus(pins, cluster.gpus_per_node), dtype or "bf16"
    import torch

    from fullpipe.models.precision import choose_dtype
    from fullpipe.profiling.local import local_cluster
    from fullpipe.profiling.machine import device_count

    gpus = gpus or _default_gpus(pins, device_count())
    dtype = "bf16" if choose_dtype(dtype) == torch.bfloat16 else "fp32"
    return spec.apply(local_cluster(gpus, refresh)), gpus, dtype


def _pinned_model(job: dict[str, Any]) -> str:
    from fullpipe.models.adapters.sources import pin_revisions
    from fullpipe.models.library_output import quiet_libraries

    quiet_libraries()
    model: str = pin_revisions(job["model"], job.get("revision"), job.get("trust_remote_code", False))
    return model


def _sequence_length(model: str, seq_len: int | None) -> int:
    from fullpipe.models.adapters.sources import resolve_base_model
    from fullpipe.models.loading.source import max_positions, read_config

    config = read_config(resolve_base_model(model) or model)
    positions = max_positions(config)
    if seq_len is None:
        return min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN)
    if positions and seq_len > positions:
        typer.echo(
            f"warning: --seq-len {seq_len} is beyond this model's {positions} positions; "
            "train refuses that until its config's max_position_embeddings is raised.",
            err=True,
        )
    return seq_len
