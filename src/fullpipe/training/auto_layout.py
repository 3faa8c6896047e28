"""`--layout auto`, which trains in the planner's best layout for the devices at hand."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console

from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.hardware.devices import preset, preset_for
from fullpipe.declaring import split_list
from fullpipe.distributed.startup import init_command_mesh
from fullpipe.errors import FullpipeError
from fullpipe.formatting import format_bytes, format_rough_duration
from fullpipe.launch.launcher import joined_world_size
from fullpipe.launch.watchdog import named_phase
from fullpipe.models.adapters.sources import pin_revisions, resolve_base_model, resolve_quantize
from fullpipe.models.library_output import quiet_libraries
from fullpipe.models.loading.source import build_meta_model, max_positions, read_config
from fullpipe.models.parts import embedding_and_head_names
from fullpipe.models.precision import choose_dtype
from fullpipe.planner.plan import SEARCHED, Job
from fullpipe.planner.plan_file import options_of
from fullpipe.profiling.local import local_cluster
from fullpipe.profiling.machine import device_count, memory_per_rank
from fullpipe.profiling.planning import make_plan
from fullpipe.progress import status_line
from fullpipe.report import plan_text
from fullpipe.schedule.families.custom import is_custom
from fullpipe.training.data.inputs import DataReader
from fullpipe.training.data.statistics import data_hints, plan_for_data
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console

_MOST_CPU_RANKS = 4  # more would each hold a copy of torch, and the cores serve as well as threads


def choose_layout(options: TrainOptions, commits: dict[str, str] | None = None) -> TrainOptions:
    """Returns the options with the planner's choice for each layout flag not given. Collective under torchrun."""
    quiet_libraries()
    if (world := joined_world_size()) is None:
        return _plan_layout(options, commits, _ranks(options), run_console(quiet=False))
    mesh = init_command_mesh(options.timeout, world, 1)
    with named_phase("planning the layout"), mesh.sync_errors():
        chosen = _plan_layout(options, mesh.all_gather_object(commits)[0], world, run_console(quiet=mesh.rank > 0))
    if torch.cuda.is_available():  # the blocks were timed in this process
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    changed = {name: value for name, value in vars(chosen).items() if value != vars(options)[name]}
    return replace(options, **mesh.all_gather_object(changed)[0])


def _plan_layout(options: TrainOptions, commits: dict[str, str] | None, ranks: int, console: Console) -> TrainOptions:
    """Plans the job for this many ranks, prints the choice, and returns the options with it filled in."""
    model = pin_revisions(options.model, options.revision, options.trust_remote_code, commits)
    options = replace(options, quantize=resolve_quantize(model, options.quantize))
    base = resolve_base_model(model) or model
    config = read_config(base)
    seq_len = options.seq_len_without_data(max_positions(config))
    corpus = None
    rows_run_alone, whole_modules = False, options.modules_to_save
    if options.data:  # `check` may have none
        inputs = DataReader(replace(options, model=model)).read(console)
        corpus, seq_len = inputs.corpus, inputs.corpus.seq_len
        rows_run_alone = inputs.isolation.rows == "alone"
    if options.resize_embeddings and options.lora_rank and base == model:  # new tokens train embedding and head
        whole_modules = [*split_list(whole_modules), *embedding_and_head_names(build_meta_model(base))]
    group = 1 + (options.objective in ("dpo", "reward"))
    job = Job.of(
        model,
        ranks,
        seq_len,
        options.batch_size * group,
        dtype="bf16" if choose_dtype(options.dtype) == torch.bfloat16 else "fp32",
        share_prefixes=options.share_prefixes,
        **data_hints(options, corpus),
        group_size=group,
        modules_to_save=",".join(split_list(whole_modules)) or None,
        attention="eager" if options.attention.strip().lower() == "eager" else "auto",  # only that holds all scores
        **{name: getattr(options, name) for name in ("lora_rank", "lora_dropout", "lora_targets", "optimizer")},
        **_pins(options, rows_run_alone),
    )
    with status_line(console.quiet) as report:
        report("measuring the devices")
        result = plan_for_data(
            job, options, corpus, partial(make_plan, cluster=_cluster(ranks), report=report, here=True)
        )
    plan = result.plans[0]
    if result.chose_quantize:
        raise FullpipeError(
            "--layout auto finds a layout that fits only with the frozen weights in 4 bits, which changes the model "
            "a little; add --quantize nf4, or use more devices."
        )
    if not plan.fits:
        raise FullpipeError(f"--layout auto finds no layout that fits. {' '.join(plan_text.explain_overflow(result))}")
    console.print(
        f"--layout auto chose {plan_text.describe_layout(plan)}; "
        f"it predicts a step of {format_rough_duration(plan.step_seconds)} and a "
        f"peak of {format_bytes(max(plan.peak_memory))} on {ranks} × {result.cluster.name}"
    )
    chosen = {name: value for name, value in options_of(plan).items() if name in SEARCHED and name != "quantize"}
    if is_custom(options.schedule):
        chosen["schedule"] = options.schedule
    if options.objective == "reward":  # the cuts were made for a head over the vocabulary
        chosen["partition"] = options.partition
    return replace(options, layout=None, seq_len=seq_len, **chosen)


def _ranks(options: TrainOptions) -> int:
    """Returns how many ranks to plan for: the most of this machine's devices that the given pp, tp and dp divide."""
    pinned = [getattr(options, name) for name in ("pp", "tp", "dp") if name in options.given]
    least = math.prod(pinned)
    if len(pinned) == 3:
        return least
    most = device_count() if torch.cuda.is_available() else min(device_count(), max(_MOST_CPU_RANKS, least))
    if most < least:
        raise FullpipeError(
            f"--layout auto has {most} device(s) here, but --pp, --tp and --dp ask for {least}; "
            "lower them, or leave --layout out."
        )
    return most - most % least


def _pins(options: TrainOptions, rows_run_alone: bool) -> dict[str, Any]:
    """Returns the pins that the user gave, and those that the job implies."""
    ruled_out: dict[str, Any] = {"compile": options.compile if torch.cuda.is_available() else False}
    if options.preferences or options.features["another attention"]:
        ruled_out["slices"] = 1
    if options.objective == "reward" or (options.preferences and options.slices > 1):
        ruled_out["vocab_parallel"] = False
    if rows_run_alone:
        ruled_out |= {"dp": options.dp, "microbatches": options.rows_per_replica}
    return ruled_out | {name: getattr(options, name) for name in SEARCHED if name in options.given - {"compile"}}


def _cluster(ranks: int) -> Cluster:
    """Returns the cluster to plan for: this machine as measured, or for several nodes their GPU's preset."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if local == ranks <= device_count():
        return local_cluster(ranks)
    if name := torch.cuda.is_available() and preset_for(torch.cuda.get_device_name()):
        return replace(preset(name), memory=memory_per_rank(local), gpus_per_node=local)
    raise FullpipeError(
        f"--layout auto measures one machine with a device for each rank, or knows GPUs by name, and these {ranks} "
        "ranks are neither; describe them to `fullpipe plan --out plan.json`, and train with --plan."
    )
