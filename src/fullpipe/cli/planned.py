"""Builds a training job's options from its flags and, if there is one, its plan file."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from fullpipe.cli.options import given_flags, pipeline_ranks
from fullpipe.declaring import flag, to_argv
from fullpipe.errors import FullpipeError
from fullpipe.launch.launcher import joined_world_size
from fullpipe.options import DEFAULT_SEQ_LEN
from fullpipe.planner.plan_file import SavedPlan, read_plan
from fullpipe.training.options import TrainOptions

# A small plan for several nodes may be tried on one. A large one would bury it in processes.
_MOST_TRIAL_RANKS = 16


def train_options(plan_file: Path | None, **flags: Any) -> TrainOptions:
    """Returns the options for `flags`, which are fields of `TrainOptions`. None is a flag that was left out."""
    given = given_flags(flags)
    if plan_file is not None and "layout" in given:
        raise FullpipeError(f"--layout auto and --plan {plan_file} each settle the layout; give one of the two.")
    if plan_file is not None:
        return _options_from_plan(read_plan(plan_file), plan_file, given)
    if "model" not in given:
        raise FullpipeError("no model was named; give --model, or --plan with a file from `fullpipe plan --out`.")
    pp = pipeline_ranks(given.get("pp"), given.get("tp", 1), given.get("dp", 1), given.get("schedule", "auto"))
    return TrainOptions(**{**given, "pp": pp})


def _options_from_plan(plan: SavedPlan, path: Path, given: dict[str, Any]) -> TrainOptions:
    """Returns the plan's options with the other flags added. Raises FullpipeError if a flag contradicts it."""
    if (objective := given.get("objective")) in ("dpo", "reward"):
        plan = _for_pairs(plan, path, objective)
    for name, value in plan.pinned.items():
        if name == "quantize" and value is None and given.get(name) == "none":
            continue
        if name in given and _as_flag(name, given[name]) != _as_flag(name, value):
            raise FullpipeError(
                f"{_as_flag(name, given[name])} contradicts {path}, which has {_as_flag(name, value)}; "
                "leave the flag out, or give it to `fullpipe plan` for a new plan."
            )
    _check_ranks(plan, path)
    if not plan.fits and os.environ.get("RANK", "0") == "0":
        typer.echo(f"warning: {path} does not fit the memory of the devices that it was planned for.", err=True)
    if plan.compile and given.get("compile") is False and os.environ.get("RANK", "0") == "0":
        typer.echo(f"warning: {path} is for compiled blocks, and with --no-compile they need more memory.", err=True)
    # The order was searched under the limit already, with the planner's costs.
    fixed = plan.pinned | {"schedule": plan.schedule, "memory_limit": None}
    fixed["prefix_share"] = plan.job.config.data.prefix_share
    # A resumed run's own do not displace these. Nobody has asked for the planner's default length.
    chosen = plan.pinned.keys() - ({"seq_len"} if plan.job.seq_len == DEFAULT_SEQ_LEN else set())
    fixed["given"] = frozenset([*given.get("given", ()), *chosen, "plan"])
    revision = plan.job.config.model.revision if given.get("model", plan.job.model) == plan.job.model else None
    # Left open, `compile` is on where the plan was for, on GPUs, and off for a trial on a CPU.
    compile = None if plan.compile else False
    return TrainOptions(**{"model": plan.job.model, "revision": revision, "compile": compile, **given, **fixed})


def _for_pairs(plan: SavedPlan, path: Path, objective: str) -> SavedPlan:
    """Returns the plan with its batch size counted in preference pairs, and not in rows."""
    rows, parts = plan.job.batch_size, plan.pinned["dp"] * plan.schedule.microbatches
    if rows % (2 * parts):
        raise FullpipeError(
            f"--objective {objective} keeps each pair's two rows in one micro-batch, but {path} has {rows} rows in "
            f"{parts}; plan with twice as many rows as pairs, and a --dp and --microbatches that divide the pairs."
        )
    return replace(plan, pinned=plan.pinned | {"batch_size": rows // 2})


def _check_ranks(plan: SavedPlan, path: Path) -> None:
    """Raises FullpipeError unless the plan's number of ranks was started, or can be started on this machine."""
    gpus, world = plan.job.gpus, joined_world_size()
    if world is None and gpus > max(plan.gpus_per_node, _MOST_TRIAL_RANKS):
        raise FullpipeError(
            f"{path} is for {gpus} ranks on nodes of {plan.gpus_per_node}, too many to start on one machine; "
            "start it on every node with the torchrun line that `fullpipe plan` printed."
        )
    if world not in (None, gpus):
        raise FullpipeError(f"{path} is for {gpus} ranks, but {world} were started; start {gpus}, or plan for {world}.")


def _as_flag(name: str, value: Any) -> str:
    """Returns an option's value as it would be typed, for comparing and for messages."""
    typed = to_argv(name, float(value) if name == "memory_limit" and value is not None else value)
    return " ".join(typed) or f"no {flag(name)}"
