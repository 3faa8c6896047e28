"""Writes and reads tensor shards with torch.distributed.checkpoint, as safetensors and JSON instead of pickles."""

import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from fullpipe.checkpoint import folder
from fullpipe.checkpoint.values import dtype_name, parse_dtype
from fullpipe.errors import FullpipeError, summarize_error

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
_SINGLE_PROCESS_WARNING = "torch.distributed is (disabled|unavailable)"


@dataclass(frozen=True)
class TensorShard:
    """A rectangular shard that starts at `offsets` within a full tensor of `shape`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def unsharded(cls, tensor: Tensor) -> "TensorShard":
        """Returns the shard that covers all of `tensor`."""
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.tensor.shape)


def check_storable(shards: Mapping[str, TensorShard]) -> None:
    """Raises FullpipeError if safetensors cannot store a shard's dtype or layout."""
    for key, shard in shards.items():
        if dtype_name(shard.tensor.dtype) not in _SAFETENSORS_DTYPES or shard.tensor.layout != torch.strided:
            kind = f"{shard.tensor.layout} tensor of {shard.tensor.dtype}"
            raise FullpipeError(f"{key} is a {kind}, which safetensors cannot store; use a dense, real type.")


def write(
    path: Path,
    suffix: str,
    shards: Mapping[str, TensorShard],
    metadata: dict[str, Any],
    group: dist.ProcessGroup | None,
) -> None:
    """Writes each rank's shards; rank 0 adds `metadata` and commits. A failure is a CheckpointException on all."""
    warnings.filterwarnings("ignore", _SINGLE_PROCESS_WARNING)  # catch_warnings is not safe in a thread
    writer = _SafetensorsWriter(path, suffix, 0 if group is None else group.rank(), metadata)
    save({}, storage_writer=writer, planner=_ShardSavePlanner(shards), process_group=group, no_dist=group is None)


def read(path: Path, tensors: Mapping[str, Any], shards: Mapping[str, TensorShard]) -> None:
    """Reads into `shards`, resharding as needed. `tensors` is the index of stored tensors from the metadata."""
    try:
        for key, shard in shards.items():
            if shard.tensor.numel():
                _read_shard(path, key, tensors[key], shard)
    except Exception as error:  # safetensors has its own kind
        raise FullpipeError(f"cannot read {path} ({summarize_error(error)}); use an earlier checkpoint.") from error


def _read_shard(path: Path, key: str, entry: Mapping[str, Any], shard: TensorShard) -> None:
    chunks = [dcp.ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]]
    properties = TensorProperties(parse_dtype(entry["dtype"]))
    stored = dcp.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)
    for item in create_read_items_for_chunk_list(key, stored, [shard.chunk]):
        # Opened anew for each tensor, since the pages of a mapped file count as memory until it is closed.
        with safe_open(path / entry["chunks"][item.storage_index.index]["file"], "pt") as file, torch.no_grad():
            target = shard.tensor[_slices(item.dest_offsets, item.lengths)]
            target.copy_(file.get_tensor(key)[_slices(item.storage_offsets, item.lengths)])


def _slices(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))


def first_failure(error: dcp.CheckpointException) -> tuple[int, BaseException]:
    """Returns the lowest rank that failed and its exception. A signal's exception is raised as it is."""
    rank = min(error.failures)
    cause = error.failures[rank][0]
    if not isinstance(cause, Exception):
        raise cause
    return rank, cause


class _ShardSavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, TensorShard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._shards = shards

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, shard in self._shards.items():
            data = TensorWriteData(shard.chunk, TensorProperties(shard.tensor.dtype), torch.Size(shard.shape))
            items.append(dcp.WriteItem(MetadataIndex(key, shard.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._shards[index.fqn].tensor


class _SafetensorsWriter(dcp.StorageWriter):
    """A DCP storage writer that writes one safetensors file for each rank, and commits the manifest on rank 0."""

    def __init__(self, path: Path, suffix: str, rank: int, metadata: dict[str, Any]) -> None:
        self._path, self._suffix = path, suffix
        self._metadata = metadata
        self._name = f"fullpipe-{rank:05d}{suffix}.safetensors"

    # DCP asks for the next five, and this writer has no use for them.
    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        tensors = {item.index.fqn: planner.resolve_data(item) for item in plan.items}
        entry = folder.write_file(self._path / self._name, _stream_safetensors(tensors)) if tensors else None
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(i.index, tensors[i.index.fqn].nbytes, (self._name, entry)) for i in plan.items])
        return done

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        written = {result.index: result.storage_data for rank_results in results for result in rank_results}
        tensors = {}
        for key, stored in metadata.state_dict_metadata.items():
            chunks = [
                {
                    "file": written[MetadataIndex(key, chunk.offsets)][0],
                    "offsets": list(chunk.offsets),
                    "sizes": list(chunk.sizes),
                }
                for chunk in stored.chunks
            ]
            tensors[key] = {"dtype": dtype_name(stored.properties.dtype), "shape": list(stored.size), "chunks": chunks}
        folder.commit(self._path, self._suffix, self._metadata | {"tensors": tensors}, dict(written.values()))


def _stream_safetensors(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """Yields a safetensors file in blocks, to be hashed as it is written. One tensor at a time leaves the GPU."""
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())  # keeps every tensor aligned
    header, end = {}, 0
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + tensor.nbytes
        header[key] = {
            "dtype": _SAFETENSORS_DTYPES[dtype_name(tensor.dtype)],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for key in keys:
        if count := tensors[key].numel():
            yield tensors[key].cpu().contiguous().as_strided((count,), (1,)).view(torch.uint8).numpy().data
