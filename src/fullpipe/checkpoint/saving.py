"""Saves a checkpoint. The ranks agree on who writes which shard, and may then write in a background thread."""

import atexit
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from fullpipe.checkpoint import background as thread
from fullpipe.checkpoint import folder, optimizers, storage
from fullpipe.checkpoint.state_shard import StateShard
from fullpipe.checkpoint.storage import TensorShard
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.launch import watchdog


@dataclass
class _SavePlan:
    """What one rank could write, which it tells all other ranks."""

    trained: list[str]
    shards: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)  # key, offsets, bytes
    optimizer: dict[str, Any] | None = None
    optimizer_state: dict[str, Any] = field(default_factory=dict)
    non_model_shapes: list[list[int]] = field(default_factory=list)
    suffix: str = ""  # of the new files' names; only rank 0 sets it and `failure`
    failure: str | None = None


def save_checkpoint(
    path: str | os.PathLike[str],
    state_shard: StateShard,
    optimizer: Optimizer | None,
    scheduler: Any,
    randomness: tuple[int, ...],
    extra: Mapping[str, Any] | None,
    background: bool,
    overwrite: bool,
) -> Future[None]:
    """Saves the weights, optimizer and scheduler. Collective; bad arguments raise at once, on all ranks."""
    mesh, target = state_shard.mesh, Path(path).expanduser().absolute()
    with mesh.sync_errors():
        thread.raise_failure()
        optimizers.check_arguments(optimizer, scheduler)
        metadata = {"model": state_shard.describe(), "randomness": list(randomness), "extra": _as_json(extra)}
    with mesh.sync_errors():
        plan, shards = _make_local_plan(state_shard, optimizer, scheduler)
    with mesh.sync_errors():
        if mesh.rank == 0:
            try:
                plan.suffix = folder.prepare_for_save(target, overwrite)
            except OSError as error:
                plan.failure = _failure_message(target, 0, error)
    plans = mesh.all_gather_object(plan)
    if any(other.non_model_shapes != plan.non_model_shapes for other in plans):
        raise FullpipeError(
            "the ranks' optimizers differ in the parameters that they hold beside the pipeline's; "
            "give each rank's the same parameters of the loss, in the same order."
        )
    shards = {key: shards[key] for key in _assign_writers(plans)[mesh.rank]}
    if background:
        shards = {key: replace(shard, tensor=shard.tensor.to("cpu", copy=True)) for key, shard in shards.items()}
    if mesh.rank == 0:
        metadata["trained"] = sorted({name for plan in plans for name in plan.trained})
        metadata["optimizers"] = list({json.dumps(p.optimizer): p.optimizer for p in plans if p.optimizer}.values())
        metadata["optimizer_state"] = {name: state for plan in plans for name, state in plan.optimizer_state.items()}
    group = _writer_group(dist.group.WORLD) if mesh.size > 1 else None
    future = thread.run(lambda: _write(target, plans[0], shards, metadata, group), background)
    if plans[0].failure:  # it fails at once, so the very next step can tell
        thread.wait()
    return future


@cache
def _writer_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Returns the Gloo group that only the writing thread uses. The first call is collective."""
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timedelta(minutes=30))
    atexit.register(_writer_group.cache_clear)
    return group


def _as_json(extra: Mapping[str, Any] | None) -> Any:
    """Returns a JSON copy of `extra`, since the caller may change the original while the thread writes."""
    if extra is not None and not isinstance(extra, Mapping):
        raise FullpipeError(f"extra is a {type(extra).__name__}; pass a dict.")
    try:
        return json.loads(json.dumps(dict(extra or {})))
    except (TypeError, ValueError) as error:
        reason = summarize_error(error)
        raise FullpipeError(f"extra is not JSON ({reason}); use numbers, strings, lists and dicts.") from error


def _make_local_plan(
    state_shard: StateShard, optimizer: Optimizer | None, scheduler: Any
) -> tuple[_SavePlan, dict[str, TensorShard]]:
    plan = _SavePlan([name for name, weight in state_shard.parameters.items() if weight.requires_grad])
    shards = state_shard.shards_to_save()
    if optimizer is not None:
        plan.optimizer_state, state = optimizers.collect_state(state_shard, optimizer)
        plan.optimizer = optimizers.describe_optimizer(state_shard, optimizer, scheduler)
        plan.non_model_shapes = optimizers.non_model_shapes(optimizer)
        shards |= state
    storage.check_storable(shards)
    for key, shard in shards.items():
        if shard.tensor.numel() or not prod(shard.shape):
            plan.shards.append((key, shard.offsets, shard.tensor.nbytes))
    return plan, shards


def _assign_writers(plans: list[_SavePlan]) -> list[list[str]]:
    """Returns the keys that each rank writes. A replicated shard goes to the holder with the least to write."""
    holders: dict[tuple[str, tuple[int, ...], int], list[int]] = {}
    for rank, plan in enumerate(plans):
        for shard_id in plan.shards:
            holders.setdefault(shard_id, []).append(rank)
    keys: list[list[str]] = [[] for _ in plans]
    loads = [0] * len(plans)
    for (key, _, size), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][2])):
        writer = min(ranks, key=loads.__getitem__)
        keys[writer].append(key)
        loads[writer] += size
    return keys


def _write(
    path: Path, first_plan: _SavePlan, shards: dict[str, TensorShard], metadata: dict[str, Any], group: Any
) -> None:
    """Writes this rank's shards, and commits on rank 0 once all have. `group` is None for a single process."""
    if first_plan.failure:
        raise FullpipeError(first_plan.failure)
    rank, suffix = 0 if group is None else group.rank(), first_plan.suffix

    def commit() -> None:
        if rank == 0:
            tensors = storage.merge_indexes([index for _, index in written])
            files = {name: entry for entries, _ in written for name, entry in entries.items()}
            folder.commit(path, suffix, metadata | {"tensors": tensors}, files)

    try:
        file = path / f"fullpipe-{rank:05d}{suffix}.safetensors"
        written = _run_on_all_ranks(lambda: storage.write(file, shards), path, group)
        _run_on_all_ranks(commit, path, group)
    except RuntimeError as error:
        reason = summarize_error(error)
        raise FullpipeError(f"a rank was lost while saving {path} ({reason}); resume the run.") from error
    finally:
        shards.clear()  # an error's traceback would keep the copies alive
        # The files of a failed save, or of the replaced checkpoint, are removed before any rank goes on.
        if rank == 0:
            with suppress(OSError):
                folder.remove_unlisted_files(path)
                path.rmdir()  # only if nothing is left
        if group is not None:
            with suppress(RuntimeError):  # a rank that is lost by now changes nothing about the outcome
                watchdog.wait(group.barrier())


def _run_on_all_ranks(step: Callable[[], Any], path: Path, group: Any) -> list[Any]:
    """Returns every rank's result of `step`, or raises the lowest rank's failure on all of them."""
    try:
        outcomes = [step()]
    except BaseException as error:
        outcomes = [error]
    if group is not None:
        outcomes *= group.size()
        dist.all_gather_object(outcomes, outcomes[0], group)
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            raise FullpipeError(_failure_message(path, rank, outcome)) from outcome
        if isinstance(outcome, BaseException):  # from a signal
            raise outcome
    return outcomes


def _failure_message(path: Path, rank: int, cause: BaseException) -> str:
    if isinstance(cause, FullpipeError):
        return str(cause)
    return (
        f"rank {rank} cannot save {path} ({summarize_error(cause)}); "
        "use a writable folder that all ranks share, with room for the checkpoint."
    )
