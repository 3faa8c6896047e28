"""Writes a rank's tensor shards as one safetensors file, and reads such files back into any other sharding."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.checkpoint import folder
from fullpipe.checkpoint.values import dtype_name, parse_dtype
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.loading.shards import StoredTensor, read_header

_SAFETENSORS_DTYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


@dataclass(frozen=True)
class TensorShard:
    """A rectangular shard that starts at `offsets` within a full tensor of `shape`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def unsharded(cls, tensor: Tensor) -> "TensorShard":
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))


class _Overlap(NamedTuple):
    """Where the part that a stored chunk and a shard have in common lies in each."""

    in_chunk: tuple[slice, ...]
    in_shard: tuple[slice, ...]


def check_storable(shards: Mapping[str, TensorShard]) -> None:
    """Raises FullpipeError if safetensors cannot store a shard's dtype or layout."""
    for key, shard in shards.items():
        if dtype_name(shard.tensor.dtype) not in _SAFETENSORS_DTYPES or shard.tensor.layout != torch.strided:
            kind = f"{shard.tensor.layout} tensor of {shard.tensor.dtype}"
            raise FullpipeError(f"{key} is a {kind}, which safetensors cannot store; use a dense, real type.")


def write(file: Path, shards: Mapping[str, TensorShard]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writes the shards, if there are any. Returns the file's manifest entry by name, and its index by key."""
    index = {}
    for key, shard in shards.items():
        chunk = {"file": file.name, "offsets": list(shard.offsets), "sizes": list(shard.tensor.shape)}
        index[key] = {"dtype": dtype_name(shard.tensor.dtype), "shape": list(shard.shape), "chunks": [chunk]}
    return {file.name: folder.write_file(file, _stream_safetensors(shards))} if shards else {}, index


def merge_indexes(indexes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the index of all stored tensors. Raises FullpipeError if the ranks' shards do not add up to one."""
    tensors: dict[str, Any] = {}
    for index in indexes:
        for key, entry in index.items():
            tensors.setdefault(key, entry | {"chunks": []})["chunks"] += entry["chunks"]
    for key, entry in tensors.items():
        if sum(prod(chunk["sizes"]) for chunk in entry["chunks"]) != prod(entry["shape"]):
            raise FullpipeError(f"the ranks' shards of {key} do not add up to it; step the optimizer on every rank.")
    return tensors


def read(path: Path, tensors: Mapping[str, Any], shards: Mapping[str, TensorShard]) -> None:
    """Reads into `shards`, resharding as needed. `tensors` is the index of stored tensors from the metadata."""
    header = cache(read_header)
    try:
        for key, shard in shards.items():
            for chunk in tensors[key]["chunks"] if shard.tensor.numel() else ():
                if overlap := _find_overlap(chunk, shard):
                    stored = replace(header(path / chunk["file"])[key], dtype=parse_dtype(tensors[key]["dtype"]))
                    _read_part(stored, overlap.in_chunk, shard.tensor.detach()[overlap.in_shard])
    except Exception as error:  # a damaged header may raise anything
        raise FullpipeError(f"cannot read {path} ({summarize_error(error)}); use an earlier checkpoint.") from error


def read_full(path: Path, tensors: Mapping[str, Any], key: str) -> Tensor:
    """Returns one stored tensor, unsharded and in its stored dtype."""
    tensor = torch.empty(tensors[key]["shape"], dtype=parse_dtype(tensors[key]["dtype"]))
    read(path, tensors, {key: TensorShard.unsharded(tensor)})
    return tensor


def _find_overlap(chunk: Mapping[str, Any], shard: TensorShard) -> _Overlap | None:
    in_chunk, in_shard = [], []
    for dim, (chunk_start, shard_start) in enumerate(zip(chunk["offsets"], shard.offsets, strict=True)):
        start = max(chunk_start, shard_start)
        stop = min(chunk_start + chunk["sizes"][dim], shard_start + shard.tensor.shape[dim])
        if start >= stop:
            return None
        in_chunk.append(slice(start - chunk_start, stop - chunk_start))
        in_shard.append(slice(start - shard_start, stop - shard_start))
    return _Overlap(tuple(in_chunk), tuple(in_shard))


def _read_part(stored: StoredTensor, part: tuple[slice, ...], target: Tensor) -> None:
    """Reads a part of a stored tensor into `target`. Whole rows go straight there, if it can take their bytes."""
    window = (0, part[0].start, len(target)) if part else None
    is_plain = type(target) is Tensor and target.is_cpu and target.is_contiguous()
    if is_plain and target.dtype == stored.dtype and target.shape[1:] == stored.shape[1:]:
        stored.read_into(target, window)
        torch.autograd.graph.increment_version(target)
        return
    assert stored.dtype is not None
    rows = stored.read(stored.dtype, window)
    target.copy_(rows[:, *part[1:]] if part else rows)


def _stream_safetensors(shards: Mapping[str, TensorShard]) -> Iterator[bytes | memoryview]:
    """Yields a safetensors file in blocks, to be hashed as it is written. One tensor at a time leaves the GPU."""
    keys = sorted(shards, key=lambda key: -shards[key].tensor.element_size())  # keeps every tensor aligned
    header, end = {}, 0
    for key in keys:
        tensor = shards[key].tensor
        start, end = end, end + tensor.nbytes
        dtype = _SAFETENSORS_DTYPES[dtype_name(tensor.dtype)]
        header[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for key in keys:
        if count := shards[key].tensor.numel():
            yield shards[key].tensor.cpu().contiguous().as_strided((count,), (1,)).view(torch.uint8).numpy().data
