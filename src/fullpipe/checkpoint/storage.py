"""torch.distributed.checkpoint's planning and resharding, over safetensors and JSON in place of its pickles."""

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

_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_ALONE = "torch.distributed is (disabled|unavailable)"


@dataclass(frozen=True)
class TensorShard:
    """A box within a tensor of `shape`, which starts at `offsets`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def unsharded(cls, tensor: Tensor) -> "TensorShard":
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.tensor.shape)


def check_storable(pieces: Mapping[str, TensorShard]) -> None:
    for key, piece in pieces.items():
        if dtype_name(piece.tensor.dtype) not in _CODES or piece.tensor.layout != torch.strided:
            kind = f"{piece.tensor.layout} tensor of {piece.tensor.dtype}"
            raise FullpipeError(f"{key} is a {kind}, which safetensors cannot store; use a dense, real type.")


def write(
    path: Path, mark: str, pieces: Mapping[str, TensorShard], facts: dict[str, Any], group: dist.ProcessGroup | None
) -> None:
    """Collective. Rank 0 adds its `facts` and commits. Any rank's failure is a CheckpointException on all."""
    warnings.filterwarnings("ignore", _ALONE)  # catch_warnings is not safe in a thread
    writer = _Writer(path, mark, 0 if group is None else group.rank(), facts)
    save({}, storage_writer=writer, planner=_SavePlanner(pieces), process_group=group, no_dist=group is None)


def read(path: Path, tensors: Mapping[str, Any], pieces: Mapping[str, TensorShard]) -> None:
    """Fill the pieces, however the tensors were split when they were saved. `tensors` is from the metadata."""
    try:
        for key, piece in pieces.items():
            if piece.tensor.numel():
                _fill(path, key, tensors[key], piece)
    except Exception as error:  # safetensors has its own kind
        raise FullpipeError(f"cannot read {path} ({summarize_error(error)}); use an earlier checkpoint.") from error


def _fill(path: Path, key: str, entry: Mapping[str, Any], piece: TensorShard) -> None:
    chunks = [dcp.ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]]
    properties = TensorProperties(parse_dtype(entry["dtype"]))
    stored = dcp.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)
    for item in create_read_items_for_chunk_list(key, stored, [piece.chunk]):
        # Opened anew for each tensor, since the pages of a mapped file count as memory until it is closed.
        with safe_open(path / entry["chunks"][item.storage_index.index]["file"], "pt") as file, torch.no_grad():
            target = piece.tensor[_box(item.dest_offsets, item.lengths)]
            target.copy_(file.get_tensor(key)[_box(item.storage_offsets, item.lengths)])


def _box(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))


def first_failure(error: dcp.CheckpointException) -> tuple[int, BaseException]:
    """The first rank that failed, and why. A signal's exception is raised as it is."""
    rank = min(error.failures)
    cause = error.failures[rank][0]
    if not isinstance(cause, Exception):
        raise cause
    return rank, cause


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, TensorShard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, piece in self._pieces.items():
            data = TensorWriteData(piece.chunk, TensorProperties(piece.tensor.dtype), torch.Size(piece.shape))
            items.append(dcp.WriteItem(MetadataIndex(key, piece.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].tensor


class _Writer(dcp.StorageWriter):
    def __init__(self, path: Path, mark: str, rank: int, facts: dict[str, Any]) -> None:
        self._path, self._mark, self._facts = path, mark, facts
        self._name = f"fullpipe-{rank:05d}{mark}.safetensors"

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
        entry = folder.write_file(self._path / self._name, _safetensors(tensors)) if tensors else None
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(i.index, tensors[i.index.fqn].nbytes, (self._name, entry)) for i in plan.items])
        return done

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        written = {result.index: result.storage_data for of_rank in results for result in of_rank}
        tensors = {}
        for key, stored in metadata.state_dict_metadata.items():
            chunks = [
                {"file": written[MetadataIndex(key, c.offsets)][0], "offsets": list(c.offsets), "sizes": list(c.sizes)}
                for c in stored.chunks
            ]
            tensors[key] = {"dtype": dtype_name(stored.properties.dtype), "shape": list(stored.size), "chunks": chunks}
        folder.commit(self._path, self._mark, self._facts | {"tensors": tensors}, dict(written.values()))


def _safetensors(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The file as a stream, so that it is hashed as it is written and one tensor at a time leaves the GPU."""
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())  # keeps every tensor aligned
    header, end = {}, 0
    for key in keys:
        tensor, start, end = tensors[key], end, end + tensors[key].nbytes
        header[key] = {"dtype": _CODES[dtype_name(tensor.dtype)], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for key in keys:
        if count := tensors[key].numel():
            yield tensors[key].cpu().contiguous().as_strided((count,), (1,)).view(torch.uint8).numpy().data
