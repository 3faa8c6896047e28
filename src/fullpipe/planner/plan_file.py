"""Writes plans as JSON and as launch commands, and reads the file that `train --plan` runs."""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from fullpipe.config import SELECTIVE
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.declaring import Option, flag, split_list, to_argv
from fullpipe.errors import FullpipeError
from fullpipe.options import options_used_by
from fullpipe.planner.plan import SEARCHED, Job, Plan, SearchResult
from fullpipe.schedule import Schedule
from fullpipe.schedule.families import csv, custom
from fullpipe.text import read_text

VERSION = 1

_REWRITE = "write it again with `fullpipe plan --out`"
# The options that a file has under "job". Those that the planner chooses are at its top level.
_JOB_OPTIONS = (
    *split_list("dtype lora_rank inference revision trust_remote_code labelled_share document_length optimizer"),
    *split_list("lora_dropout lora_targets modules_to_save attention prefix_share"),
    *(name for name in options_used_by("plan file") if name not in SEARCHED),
)


@dataclass(frozen=True)
class SavedPlan:
    """The contents of a plan file that are needed to run it."""

    job: Job
    schedule: Schedule
    pinned: dict[str, Any]  # the options that it fixes, with the schedule by its name
    fits: bool
    gpus_per_node: int
    compile: bool = False  # as it was predicted. That is not pinned, since a plan may be tried on other devices.


def to_json(answer: SearchResult) -> dict[str, Any]:
    """Returns what `plan --json` prints, with the best plan's keys at the top level."""
    (best, *others), change = answer.plans, answer.change
    job = best.job
    sizes = {"model": job.model, "gpus": job.gpus, "seq_len": job.seq_len, "batch_size": job.batch_size}
    return {
        "version": VERSION,
        "prediction": True,
        **_describe_plan(best),
        "parameters": answer.parameters,
        "job": {**sizes, **{name: job.config.get(name) for name in _JOB_OPTIONS}, "group_size": job.group_size},
        "cluster": {name: value for name, value in asdict(answer.cluster).items() if name != "gpu"},
        "alternatives": [_describe_plan(plan) for plan in others],
        "compared": {label: _describe_plan(plan) for label, plan in answer.other_partitions.items()},
        "fewest_gpus": answer.fewest.job.gpus if answer.fewest else None,
        "fewest": _describe_plan(answer.fewest) if answer.fewest else None,
        "unsliced": _describe_plan(answer.unsliced) if answer.unsliced else None,
        "fewest_drops": list(answer.fewest_drops),
        "change": change
        and {"flags": list(change.flags), "drops": list(change.dropped), **_describe_plan(change.plan)},
    }


def dumps(answer: SearchResult) -> str:
    """Returns the text of a plan file: `to_json`, and each rank's ops as a row of a schedule's CSV."""
    schedule = answer.plans[0].schedule
    orders = {"schedule": schedule.name, "ranks": csv.dumps(schedule).splitlines()}
    return json.dumps({**to_json(answer), "orders": orders}, indent=2) + "\n"


def read_plan(path: Path) -> SavedPlan:
    """Reads a plan file. Raises FullpipeError if it is malformed, inconsistent or of a newer version."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FullpipeError(f"{path} is not valid JSON ({error}); mend it, or {_REWRITE}.") from None
    if not isinstance(content, dict) or "version" not in content:
        raise FullpipeError(f"{path} is not a plan; write one with `fullpipe plan --out`.")
    try:
        return _parse_plan(content)
    except FullpipeError as error:
        raise FullpipeError(f"{path}: {error}") from None


def launch_command(plan: Plan, cluster: Cluster, plan_file: Path | None, schedule: str | None = None) -> str:
    """Returns the shell command that runs `plan`. `schedule` is the user's custom schedule as typed, if any."""
    job, declared = plan.job, options_used_by("plan file")
    options = {
        name: value for name, value in options_of(plan).items() if name in _KINDS or value != declared[name].default
    }
    if job.inference:  # each replica is a server of its own
        count = plan.schedule.microbatches
        options = {name: value for name, value in options.items() if "serve" in declared[name].also}
        options |= {"microbatches": count, "cache_tokens": count * plan.microbatch_size * job.seq_len}
        command, gpus = f"fullpipe serve {_flags(job, options)}", plan.parallel.tp * plan.parallel.pp
    else:
        options |= {"schedule": schedule or plan.schedule.name, "batch_size": job.batch_size, "seq_len": job.seq_len}
        trust = to_argv("trust_remote_code", job.config.model.trust_remote_code)
        flags = shlex.join(["--plan", str(plan_file), *trust]) if plan_file else _flags(job, options)
        if plan.config.model.compile or cluster.gpu:  # a CPU compiles nothing by default
            flags += " --compile" if plan.config.model.compile else " --no-compile"
        command, gpus = f"fullpipe train {flags} --data DATA.txt --out RUN", job.gpus
    if gpus <= cluster.gpus_per_node:
        return command
    # torchrun starts as many ranks on each node.
    per_node = max(count for count in range(1, cluster.gpus_per_node + 1) if gpus % count == 0)
    nodes = f"--nnodes {gpus // per_node} --node-rank $NODE --nproc-per-node {per_node}"
    return f"torchrun {nodes} --master-addr $HEAD --master-port 29500 -m {command}"


def options_of(plan: Plan) -> dict[str, Any]:
    """Returns the options that a plan file stores, with the schedule by its name."""
    return {name: plan.config.get(name) for name in options_used_by("plan file")} | {"schedule": plan.schedule.name}


def _flags(job: Job, values: dict[str, Any]) -> str:
    """Returns the job's model and these option values as shell-quoted flags."""
    source = {"model": job.model} | {name: job.config.get(name) for name in ("revision", "trust_remote_code")}
    return shlex.join(word for name, value in (source | values).items() for word in to_argv(name, value))


def _describe_plan(plan: Plan) -> dict[str, Any]:
    limit = plan.config.schedule.memory_limit
    chosen = {name: value for name, value in options_of(plan).items() if name in SEARCHED}
    return {
        **{name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()},
        "compile": plan.config.model.compile,
        "microbatch_size": plan.microbatch_size,
        "memory_limit": limit if limit is not None and math.isfinite(limit) else None,
        "fits": plan.fits,
        "step_seconds": plan.step_seconds,
        "tokens_per_second": plan.tokens_per_second,
        "mfu": plan.mfu,
        "bubble": plan.bubble,
        "boundary_bytes": plan.boundary_bytes,
        "peak_memory_bytes": plan.peak_memory,
        "capacity_bytes": plan.capacity,
        "memory_bytes": [dict(zip(plan.memory_kinds, rank, strict=True)) for rank in plan.memory],
        "host_memory_bytes": list(plan.host_memory),
        "traffic_bytes": dict(plan.traffic),
        "time_seconds": dict(plan.time),
    }


def _is_count_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(count) is int and count >= 0 for count in value)


_Kind = tuple[str, Callable[[Any], bool]]
_COUNT: _Kind = ("a whole number, 1 or more", lambda v: type(v) is int and v >= 1)
_FLAG: _Kind = ("true or false", lambda v: isinstance(v, bool))
_NAME: _Kind = ("a name in quotes", lambda v: isinstance(v, str) and v != "")
_DTYPE: _Kind = ('"bf16" or "fp32"', lambda v: v in ("bf16", "fp32"))
_RANK: _Kind = ("null or a whole number, 1 or more", lambda v: v is None or (type(v) is int and v >= 1))
_LIMIT: _Kind = ("null or a number above 0", lambda v: v is None or (type(v) in (int, float) and v > 0))
_SHARE: _Kind = ("a share from 0 to below 1", lambda v: type(v) in (int, float) and 0 <= v < 1)
_BLOCKS: _Kind = ("a list of block counts", _is_count_list)
_RECOMPUTE: _Kind = (
    f'true, false, "{SELECTIVE}", a count or a list of the last two',
    lambda v: type(v) is bool or _is_count_list([0 if n == SELECTIVE else n for n in (v if type(v) is list else [v])]),
)
_ROWS: _Kind = ("a row of ops for each rank", lambda v: isinstance(v, list) and all(isinstance(r, str) for r in v))
# The options that every plan file has.
_KINDS = dict.fromkeys(("pp", "tp", "dp", "microbatches", "chunks"), _COUNT) | {
    "fsdp": _FLAG,
    "schedule": _NAME,
    "partition": _BLOCKS,
    "recompute": _RECOMPUTE,
    "dtype": _DTYPE,
    "memory_limit": _LIMIT,
    "lora_rank": _RANK,
}


def _read_option(content: dict[str, Any], name: str, option: Option) -> Any:
    """Returns an option's checked value, or its default if the file is older than the option."""
    key, table = (f"job.{name}", content["job"]) if name in _JOB_OPTIONS else (name, content)
    if name in _KINDS:
        return _read_key(content, key, _KINDS[name])
    if table.get(name, option.default) == option.default:
        return option.default
    choices = get_args(option.kind)
    return _read_key(content, key, (f"a value of {flag(name)}", lambda v: v in choices or type(v) is option.kind))


def _read_key(content: Any, key: str, kind: _Kind) -> Any:
    """Returns the value at a dotted key. Raises FullpipeError if it is missing or not of this kind."""
    for part in key.split("."):
        if not isinstance(content, dict) or part not in content:
            raise FullpipeError(f"{key} is missing; {_REWRITE}.")
        content = content[part]
    wanted, is_valid = kind
    if not is_valid(content):
        raise FullpipeError(f"{key} is {json.dumps(content)[:60]}; it must be {wanted}.")
    return tuple(content) if isinstance(content, list) else content


def _parse_plan(content: dict[str, Any]) -> SavedPlan:
    def get(key: str, kind: _Kind = _COUNT) -> Any:
        return _read_key(content, key, kind)

    if (version := get("version")) > VERSION:
        raise FullpipeError(f"version {version} is newer than this fullpipe's {VERSION}; upgrade it, or {_REWRITE}.")
    if "orders" not in content:
        raise FullpipeError(f"the order of ops is missing, as it is from what --json prints; {_REWRITE}.")
    rows = enumerate(get("orders.ranks", _ROWS))
    orders = tuple(tuple(csv.parse(cell, f"orders of rank {rank}") for cell in row.split(",")) for rank, row in rows)
    slices = get("slices") if "slices" in content else 1
    schedule = custom.resolve_schedule(Schedule((), orders, get("orders.schedule", _NAME), slices), None, None)
    gpus, seq_len, batch_size = (get(f"job.{key}") for key in ("gpus", "seq_len", "batch_size"))
    pinned = {name: _read_option(content, name, option) for name, option in options_used_by("plan file").items()}
    given = {name: value for name, value in pinned.items() if name not in SEARCHED}
    # `trust_remote_code` is stored for the printed command, and never read back.
    given["revision"] = _read_option(content, "revision", options_used_by("plan")["revision"])
    given["prefix_share"] = get("job.prefix_share", _SHARE) if "prefix_share" in content["job"] else 0.0
    job = Job.of(get("job.model", _NAME), gpus, seq_len, batch_size, **given)
    by_stage = len(pinned["recompute"]) if isinstance(pinned["recompute"], tuple) else schedule.stages
    for name, stated, found in (
        ("schedule", pinned["schedule"], schedule.name),
        ("pp", pinned["pp"], schedule.pp),
        ("microbatches", pinned["microbatches"], schedule.microbatches),
        ("chunks", pinned["chunks"], schedule.chunks),
        ("the length of partition", len(pinned["partition"]), schedule.stages),
        ("the length of recompute", by_stage, schedule.stages),
    ):
        if stated != found:
            raise FullpipeError(
                f"{name} is {stated}, but the order of ops is for {found}; restore that, or {_REWRITE}."
            )
    if (ranks := pinned["tp"] * pinned["pp"] * pinned["dp"]) != gpus:
        raise FullpipeError(f"tp × pp × dp is {ranks}, but job.gpus is {gpus}; make them agree, or {_REWRITE}.")
    pinned |= {"batch_size": batch_size, "seq_len": seq_len}
    compiled = content.get("compile") is True
    return SavedPlan(job, schedule, pinned, get("fits", _FLAG), get("cluster.gpus_per_node"), compiled)
