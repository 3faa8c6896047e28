"""Save a training's state. The ranks agree on who writes what and copy it; the writing may then go on in a thread."""

import atexit
import json
import os
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException
from torch.optim import Optimizer

from fullpipe.checkpoint import background as thread
from fullpipe.checkpoint import folder, optimizers, storage
from fullpipe.checkpoint.state_shard import StateShard
from fullpipe.checkpoint.storage import TensorShard
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.launch import watchdog


@dataclass
class _SavePlan:
    """What a rank tells the others."""

    trained: list[str]
    boxes: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)  # key, offsets, bytes
    record: dict[str, Any] | None = None
    state: dict[str, Any] = field(default_factory=dict)
    outside: list[list[int]] = field(default_factory=list)  # the shapes of the optimizer's other parameters
    mark: str = ""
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
    """Collective. Bad arguments are refused at once, on all ranks."""
    mesh, target = state_shard.mesh, Path(path).expanduser().absolute()
    thread.wait()
    with mesh.sync_errors():
        thread.raise_failure()
        optimizers.check_arguments(state_shard, optimizer, scheduler)
        facts = {"model": state_shard.describe(), "randomness": list(randomness), "extra": _as_json(extra)}
    with mesh.sync_errors():
        offer, pieces = _collect(state_shard, optimizer, scheduler)
    with mesh.sync_errors():
        if mesh.rank == 0:
            try:
                offer.mark = folder.prepare_for_save(target, overwrite)
            except OSError as error:
                offer.failure = _cannot(target, 0, error)
    offers = mesh.all_gather_object(offer)
    if any(other.outside != offer.outside for other in offers):
        raise FullpipeError(
            "the ranks' optimizers differ in the parameters that they hold beside the pipeline's; "
            "give each rank's the same parameters of the loss, in the same order."
        )
    pieces = {key: pieces[key] for key in _assign(offers)[mesh.rank]}
    if background:
        pieces = {key: replace(piece, tensor=piece.tensor.to("cpu", copy=True)) for key, piece in pieces.items()}
    facts |= _merge(offers) if mesh.rank == 0 else {}
    group = _own_group(dist.group.WORLD) if mesh.size > 1 else None
    outcome = thread.run(lambda: _write(target, offers[0], pieces, facts, group), background)
    if offers[0].failure:  # it fails at once, so the very next step can tell
        thread.wait()
    return outcome


@cache
def _own_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """The process group that is the writing thread's alone. Collective the first time."""
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timedelta(minutes=30))
    atexit.register(_own_group.cache_clear)
    return group


def _as_json(extra: Mapping[str, Any] | None) -> Any:
    """A copy, since the caller's own may change while the thread writes."""
    if extra is not None and not isinstance(extra, Mapping):
        raise FullpipeError(f"extra is a {type(extra).__name__}; pass a dict.")
    try:
        return json.loads(json.dumps(dict(extra or {})))
    except (TypeError, ValueError) as error:
        raise FullpipeError(
            f"extra is not JSON ({summarize_error(error)}); use numbers, strings, lists and dicts."
        ) from error


def _collect(
    state_shard: StateShard, optimizer: Optimizer | None, scheduler: Any
) -> tuple[_SavePlan, dict[str, TensorShard]]:
    offer = _SavePlan([name for name, weight in state_shard.parameters.items() if weight.requires_grad])
    pieces = state_shard.shards_to_save()
    if optimizer is not None:
        offer.state, state = optimizers.collect_state(state_shard, optimizer)
        offer.record = optimizers.describe_optimizer(state_shard, optimizer, scheduler)
        offer.outside = optimizers.outside_shapes(optimizer)
        pieces |= state
    storage.check_storable(pieces)
    offer.boxes = [(k, p.offsets, p.tensor.nbytes) for k, p in pieces.items() if p.tensor.numel() or not prod(p.shape)]
    return offer, pieces


def _assign(offers: list[_SavePlan]) -> list[list[str]]:
    """What each rank writes. Of the ranks that hold copies of a piece, the one with the least to write takes it."""
    holders: dict[tuple[str, tuple[int, ...], int], list[int]] = {}
    for rank, offer in enumerate(offers):
        for box in offer.boxes:
            holders.setdefault(box, []).append(rank)
    keys: list[list[str]] = [[] for _ in offers]
    loads = [0] * len(offers)
    for (key, _, size), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][2])):
        writer = min(ranks, key=loads.__getitem__)
        keys[writer].append(key)
        loads[writer] += size
    return keys


def _merge(offers: list[_SavePlan]) -> dict[str, Any]:
    return {
        "trained": sorted({name for offer in offers for name in offer.trained}),
        "optimizers": list({json.dumps(offer.record): offer.record for offer in offers if offer.record}.values()),
        "optimizer_state": {name: entries for offer in offers for name, entries in offer.state.items()},
    }


def _write(
    path: Path, first: _SavePlan, pieces: dict[str, TensorShard], facts: dict[str, Any], group: dist.ProcessGroup | None
) -> None:
    if first.failure:
        raise FullpipeError(first.failure)
    try:
        storage.write(path, first.mark, pieces, facts, group)
    except CheckpointException as error:
        rank, cause = storage.first_failure(error)
        raise FullpipeError(_cannot(path, rank, cause)) from cause
    except RuntimeError as error:
        raise FullpipeError(
            f"a rank was lost while saving {path} ({summarize_error(error)}); resume the run."
        ) from error
    finally:
        pieces.clear()  # an error's traceback would keep the copies alive
        _tidy(path, group)


def _tidy(path: Path, group: dist.ProcessGroup | None) -> None:
    """Remove the files of a failed save, or those of the checkpoint that was replaced, before any rank goes on."""
    if group is None or group.rank() == 0:
        with suppress(OSError):
            folder.remove_unlisted_files(path)
            path.rmdir()  # only if nothing is left
    if group is not None:
        with suppress(RuntimeError):  # a rank that is lost by now changes nothing about the outcome
            watchdog.wait(group.barrier())


def _cannot(path: Path, rank: int, cause: BaseException) -> str:
    if isinstance(cause, FullpipeError):
        return str(cause)
    return (
        f"rank {rank} cannot save {path} ({summarize_error(cause)}); "
        "use a writable folder that all ranks share, with room for the checkpoint."
    )
