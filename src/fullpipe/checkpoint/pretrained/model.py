"""Saves a model that is sharded over ranks as a folder that plain transformers loads.

Ranks write their files into a hidden folder inside the target, which they must all see. Once all are complete, rank 0
swaps them in for the old weights. A model that has a source becomes a copy of that folder with new weights.
"""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from fullpipe.checkpoint.pretrained.adapter import save_adapter
from fullpipe.checkpoint.pretrained.configs import write_model_configs
from fullpipe.checkpoint.pretrained.source import (
    SourceFolder,
    SourceInventory,
    SourceLostError,
    SourceWeights,
    is_missing_folder,
)
from fullpipe.checkpoint.pretrained.writing import (
    DtypeCaster,
    StagingFolder,
    fsync_file,
    gather_lazily,
    write_safetensors,
)
from fullpipe.distributed.dtensors import is_sharded
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.adapters.sources import Provenance
from fullpipe.models.loading.files import WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from fullpipe.models.loading.source import is_config_only
from fullpipe.models.loading.tensors import tied_names
from fullpipe.models.parts import tower_names

_WeightsByRank = list[dict[str, tuple[torch.dtype, int]]]  # the dtype and numel of each weight that a rank writes

MAX_SHARD_BYTES = 2 * 1024**3
# A writer holds a shard until it is written, so gathered weights go out in at least about this many.
_GATHERED_SHARDS = 8
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _ShardFile(NamedTuple):
    filename: str
    keys: list[str]
    nbytes: int
    elements: Counter[torch.dtype]


def save_pretrained(
    path: str | os.PathLike[str],
    model: PreTrainedModel,
    tensors: dict[str, Tensor],
    group: dist.ProcessGroup | None,
    *,
    overwrite: bool = False,
    writer: bool = True,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    read: Callable[[str], Tensor] | None = None,
    source: str | None = None,
    dtype: torch.dtype | None = None,
    source_dtypes: bool = False,
    keep_side_files: bool = False,
    had_weights: bool = False,
    inventory: SourceInventory | None = None,
    provenance: Provenance | None = None,
) -> None:
    """Writes this rank's entries of the state dict. Collective over `group`: all ranks return, or all raise.

    `model` gives the config and the key layout; its own weights are not read. Between them the writers pass each weight
    once. Ranks that hold shards or copies of a writer's weights pass the same names in the same order, with
    `writer=False`; DTensors are gathered a block at a time. A file exceeds `max_shard_bytes` only if it holds a single
    tensor. Of a PEFT model only the adapter is written. With `read`, `tensors` are meta tensors, and a full model's
    weights are read by name as they are written.

    `source` is the hub name or folder that the model was read from. With `source_dtypes` each tensor gets the dtype
    that it has there, and `dtype` overrides those. With `keep_side_files`, no side file in `path` is replaced.
    `had_weights` says that the source was more than a config when the model was read, and rank 0's `inventory` what it
    had then: a source that has lost any of that is a `SourceLostError`. An adapter records rank 0's `provenance`.
    """
    staging = StagingFolder(Path(path).expanduser(), group)
    if dtype is not None and dtype not in _DTYPES:
        raise FullpipeError(f"a model cannot be saved in dtype={dtype!r}; use {', '.join(map(str, _DTYPES))} or None.")
    cast = DtypeCaster(model, dtype)
    if is_peft(model):
        return save_adapter(staging, model, tensors, cast, overwrite, writer, provenance or Provenance())
    to_write = tensors if writer else {}
    by_rank = staging.run_on_all_ranks(lambda: {name: (t.dtype, t.numel()) for name, t in to_write.items()})
    names = [name for part in by_rank for name in part]
    _check_each_weight_once(model, names)
    if any(map(is_sharded, tensors.values())):
        full_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
        max_shard_bytes = min(max_shard_bytes, full_bytes // _GATHERED_SHARDS)

    def write() -> list[_ShardFile]:
        blocks = _group_by_block(model, tensors, set(names), use_source_keys=weights is not None)
        with gather_lazily({key: tensor for block in blocks for key, tensor in block.items()}) as gathered:
            if not writer:
                return []
            if read is not None:
                name_of = {id(meta): name for name, meta in tensors.items()}
                gathered = ((key, read(name_of[id(meta)])) for block in blocks for key, meta in block.items())
            # A block at a time, because conversions copy.
            parts = ({key: tensor.cpu() for key, tensor in islice(gathered, len(block))} for block in blocks)
            if weights is not None:
                entries = weights.entries(parts, _untrained_names(model, tensors), cast, keeps_source_dtypes)
            else:
                parts = ({key: cast(key, tensor) for key, tensor in part.items()} for part in parts)
                entries = chain.from_iterable(compat.to_checkpoint_layout(model, part).items() for part in parts)
            return _write_shards(staging, entries, max_shard_bytes)

    def write_metadata(shards: list[_ShardFile]) -> None:
        _rename_and_index_shards(staging.path, shards)
        stored = sum((shard.elements for shard in shards), Counter[torch.dtype]())
        if source_folder is None:
            return write_model_configs(staging.path, model, dtype or stored.most_common(1)[0][0])
        held = _count_floats(entry for part in by_rank for entry in part.values())
        main_dtype = dtype or (stored if keeps_source_dtypes else held).most_common(1)[0][0]
        mixed = set(stored) != {main_dtype}
        source_folder.write(staging.path, main_dtype, keeps_source_dtypes, mixed, keep_side_files)

    weights, source_folder, notes = _open_source(source, model, by_rank, staging, had_weights, inventory)
    keeps_source_dtypes = source_dtypes and dtype is None and weights is not None
    with staging.transaction(overwrite):
        shards = [shard for shards in staging.run_on_all_ranks(write) for shard in shards]
        staging.run_on_rank_zero(lambda: write_metadata(shards))
    for note in notes if staging.rank == 0 else ():
        warnings.warn(note, stacklevel=2)


def _open_source(
    source: str | None,
    model: PreTrainedModel,
    by_rank: _WeightsByRank,
    staging: StagingFolder,
    had_weights: bool,
    inventory: SourceInventory | None,
) -> tuple[SourceWeights | None, SourceFolder | None, list[str]]:
    """Returns the source's weights, its other files, and warnings. Collective.

    Raises SourceLostError if the source cannot be read, unless it had nothing that the model lacks.
    """
    if source is None:
        return None, None, []
    rank, folder = staging.rank, staging.folder
    weights, source_folder = None, None

    def try_open() -> str | None:
        nonlocal weights, source_folder
        if is_missing_folder(source):
            return "it no longer exists."
        try:
            if inventory is not None:
                inventory.check(source)
            if not is_config_only(source):
                first = rank == next(index for index, part in enumerate(by_rank) if part)
                weights = SourceWeights(source, model, set(chain(*by_rank)), by_rank[rank], first)
            elif had_weights and rank == 0 and inventory is None:
                return "it has lost its weight files."
            source_folder = SourceFolder(source, model, folder) if rank == 0 else None
        except FullpipeError as error:
            return str(error)
        return None

    fallback_note = f"{folder} has the names and types that transformers gives, since {source}"
    if reason := next(filter(None, staging.run_on_all_ranks(try_open)), None):
        if staging.run_on_rank_zero(lambda: inventory is not None and inventory.is_empty):
            return None, None, [f"{fallback_note} cannot be read: {reason}"]
        raise SourceLostError(
            f"{folder} would not be a whole model without the other files and tensors of {source}: {reason}"
        )
    if source_folder and had_weights and weights is None:
        source_folder.notes.append(f"{fallback_note} has lost its weight files.")
    return weights, source_folder, source_folder.notes if source_folder else []


def _count_floats(dtypes_and_sizes: Iterable[tuple[torch.dtype, int]]) -> Counter[torch.dtype]:
    """Returns the number of elements of each floating-point dtype."""
    return sum((Counter({dtype: size}) for dtype, size in dtypes_and_sizes if dtype.is_floating_point), Counter())


def _untrained_names(model: PreTrainedModel, tensors: dict[str, Tensor]) -> set[str]:
    towers = tuple(f"{name}." for name in tower_names(model))
    return {name for name, tensor in tensors.items() if not tensor.requires_grad or f"{name}.".startswith(towers)}


def _check_each_weight_once(model: PreTrainedModel, names: list[str]) -> None:
    """Raises FullpipeError unless `names` has each of the model's weights exactly once, and nothing else."""
    counts, tied = Counter(names), tied_names(model)
    for name, count in counts.items():
        if name not in tied:
            raise FullpipeError(f"{name} is not a weight of this model; save the keys of its state_dict().")
        if count > 1:
            raise FullpipeError(f"{count} ranks were given {name} to save; give each weight to one rank.")
    for name, aliases in tied.items():
        if not any(alias in counts for alias in aliases) and not compat.is_never_saved(model, name):
            raise FullpipeError(f"no rank was given {name} to save; give each weight to one rank.")


def _group_by_block(
    model: PreTrainedModel, tensors: dict[str, Tensor], saved: set[str], use_source_keys: bool
) -> list[dict[str, Tensor]]:
    """Returns the tensors to save, grouped as a key conversion may fuse them: by block, or else by parent module."""
    ties = compat.declared_ties(model)
    blocks: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if compat.is_never_saved(model, name) and not use_source_keys:
            continue
        key = ties[name] if name in ties and ties[name] not in saved and not use_source_keys else name
        block = re.match(r".*?\.\d+\.", key)
        blocks.setdefault(block[0] if block else key.rsplit(".", 2)[0], {})[key] = tensor
    return list(blocks.values())


def _write_shards(staging: StagingFolder, entries: Iterator[tuple[str, Tensor]], max_bytes: int) -> list[_ShardFile]:
    """Writes the entries as shards. Threads write and sync each while the next is made, if there is room for two."""
    staging.check_shared()
    writes: list[Future[_ShardFile]] = []
    syncs: list[Future[None]] = []
    with ThreadPoolExecutor(1) as syncer, ThreadPoolExecutor(1) as writer:

        def write(path: Path, batch: dict[str, Tensor]) -> _ShardFile:
            shard = _write_shard(path, batch)
            batch.clear()
            syncs.append(syncer.submit(fsync_file, path))
            return shard

        for batch in _group_into_shards(entries, max_bytes):
            if writes:
                writes[-1].result()
            writes.append(writer.submit(write, staging.path / f"{staging.rank}-{len(writes)}", batch))
            if 2 * max_bytes > MAX_SHARD_BYTES:
                writes[-1].result()
    for sync in syncs:
        sync.result()
    return [each.result() for each in writes]


def _group_into_shards(entries: Iterator[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for key, tensor in entries:
        if batch and size + tensor.nbytes > max_bytes:
            yield batch
            batch, size = {}, 0
        batch[key] = tensor.contiguous()
        size += tensor.nbytes
    if batch:
        yield batch


def _write_shard(path: Path, tensors: dict[str, Tensor]) -> _ShardFile:
    write_safetensors(path, tensors)
    elements = _count_floats((tensor.dtype, tensor.numel()) for tensor in tensors.values())
    return _ShardFile(path.name, list(tensors), sum(tensor.nbytes for tensor in tensors.values()), elements)


def _rename_and_index_shards(staging: Path, shards: list[_ShardFile]) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = WEIGHTS_NAME if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        (staging / shard.filename).rename(staging / filename)
        weight_map |= dict.fromkeys(shard.keys, filename)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(shard.nbytes for shard in shards)}, "weight_map": weight_map}
        (staging / WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
