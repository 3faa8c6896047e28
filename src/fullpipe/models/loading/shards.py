"""Reads single tensors, or slices of them, out of a safetensors checkpoint.

The safetensors library maps a whole file, and every page that it touches then counts as the process's memory beside the
copy. Plain reads cost only the tensor itself. A file is an 8-byte length, a JSON header of that length, then data.
"""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.files import PICKLED_WEIGHTS_NAMES, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, ModelFiles, read_json
from fullpipe.models.loading.window import Window, window_shape

_CHUNK_ELEMENTS = 1 << 18
_MAX_THREADS, _MIN_BYTES_PER_THREAD = 8, 1 << 20
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for the 8-bit and smaller floats of quantized models

    def chunks(self, window: Window | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yields (range, values) for successive chunks of the flattened window. The values' buffer is reused."""
        total = prod(window_shape(self.shape, window))
        buffer = torch.empty(min(total, _CHUNK_ELEMENTS), dtype=self.dtype, device="cpu")
        for start in range(0, total, _CHUNK_ELEMENTS):
            chunk = buffer[: total - start]
            self.read_into(chunk, window, start)
            yield slice(start, start + len(chunk)), chunk

    def read(self, dtype: torch.dtype, window: Window | None = None) -> Tensor:
        """Returns the tensor, or only its window, as a new CPU tensor of `dtype`."""
        tensor = torch.empty(window_shape(self.shape, window), dtype=dtype, device="cpu")
        if dtype == self.dtype:
            self.read_into(tensor, window)
            return tensor
        for part, chunk in self.chunks(window):
            tensor.view(-1)[part] = chunk
        return tensor

    def read_into(self, target: Tensor, window: Window | None = None, start: int = 0) -> None:
        """Fills a contiguous CPU tensor of the stored dtype from the flattened window, from its element `start` on.

        Most of the time goes into touching new pages, so the rank's threads share a large tensor.
        """
        assert target.dtype == self.dtype and target.is_contiguous()
        flat = target.as_strided((target.numel(),), (1,))
        threads = min(torch.get_num_threads(), _MAX_THREADS, flat.nbytes // _MIN_BYTES_PER_THREAD)
        if threads < 2:
            return self._fill(flat, window, start)
        size = -(-len(flat) // threads)
        with ThreadPoolExecutor(threads - 1) as pool:
            others = [
                pool.submit(self._fill, flat[at : at + size], window, start + at) for at in range(size, len(flat), size)
            ]
            self._fill(flat[:size], window, start)
        for other in others:
            other.result()

    def _fill(self, target: Tensor, window: Window | None, start: int) -> None:
        if not len(target):
            return
        first, run, stride = 0, prod(self.shape), 0  # in the file, a window is a series of equal runs of elements
        if window is not None:
            dim, offset, length = window
            stride = prod(self.shape[dim:])
            inner = stride // self.shape[dim]
            first, run = offset * inner, length * inner
        memory = target.view(torch.uint8).numpy().data
        itemsize, filled = target.element_size(), 0
        with FileIO(self.path) as file:  # a buffer would read on into other ranks' columns
            while filled < len(memory):
                row, column = divmod(start * itemsize + filled, run * itemsize)
                file.seek(self.offset + (first + row * stride) * itemsize + column)
                count = file.readinto(memory[filled : filled + run * itemsize - column])
                if not count:
                    raise _damaged_error(self.path)
                filled += count

    def equals(self, tensor: Tensor, window: Window | None = None) -> bool:
        """Returns whether `read(tensor.dtype, window)` would equal `tensor`, without allocating a second copy."""
        return window_shape(self.shape, window) == tensor.shape and all(
            torch.equal(tensor.view(-1)[part], chunk.to(tensor.dtype)) for part, chunk in self.chunks(window)
        )


class SafetensorsCheckpoint:
    """A checkpoint's stored tensors by key. A shard file is fetched when one of its tensors is first requested."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        entry = files.first_existing((WEIGHTS_NAME, WEIGHTS_INDEX_NAME))
        if entry is None and files.first_existing(PICKLED_WEIGHTS_NAMES):
            raise FullpipeError(
                f"{files.name} has only pickled .bin weights, which fullpipe never opens; "
                "convert them to safetensors with transformers' from_pretrained and save_pretrained."
            )
        if entry is None:
            raise FullpipeError(
                f"{files.name} has neither {WEIGHTS_NAME} nor {WEIGHTS_INDEX_NAME}; "
                "pass a model with safetensors weights."
            )
        self._indexed = entry == WEIGHTS_INDEX_NAME

    @cached_property
    def _shard_of(self) -> dict[str, str]:
        if not self._indexed:
            return dict.fromkeys(self._header(WEIGHTS_NAME), WEIGHTS_NAME)
        path = self._fetch(WEIGHTS_INDEX_NAME)
        shard_of = read_json(path).get("weight_map")
        if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
            raise _damaged_error(path)
        return shard_of

    @property
    def filenames(self) -> set[str]:
        return {WEIGHTS_INDEX_NAME, *self._shard_of.values()} if self._indexed else {WEIGHTS_NAME}

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __contains__(self, key: object) -> bool:
        return key in self._shard_of

    def __getitem__(self, key: str) -> StoredTensor:
        shard = self._shard_of[key]
        if key not in self._header(shard):
            raise FullpipeError(
                f"{shard} of {self._files.name} lacks {key}, which the index puts there; download or save it again."
            )
        return self._header(shard)[key]

    def _fetch(self, filename: str) -> Path:
        path = self._files.fetch(filename)
        if path is None:
            raise FullpipeError(f"{self._files.name} lacks its file {filename}; download or save the model again.")
        return path

    def _header(self, shard: str) -> dict[str, StoredTensor]:
        if shard not in self._headers:
            path = self._fetch(shard)
            try:
                self._headers[shard] = read_header(path)
            except OSError as error:
                raise FullpipeError(f"cannot read {path} ({error.strerror}); check its permissions.") from error
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise _damaged_error(path) from error
        return self._headers[shard]


def checkpoint_keys(files: ModelFiles) -> frozenset[str]:
    """Returns the keys of a checkpoint's tensors, without downloading weights if the hub serves the file's header."""
    single = files.first_existing((WEIGHTS_NAME, WEIGHTS_INDEX_NAME)) == WEIGHTS_NAME
    return frozenset((single and files.remote_keys(WEIGHTS_NAME)) or SafetensorsCheckpoint(files))


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors in one safetensors file, by key."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size, _MAX_HEADER_BYTES):
            raise ValueError("the header does not fit in the file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        begin, end = (8 + length + offset for offset in entry["data_offsets"])
        shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"])
        if not 8 + length <= begin <= end <= size or (dtype and end - begin != prod(shape) * dtype.itemsize):
            raise ValueError(f"{key} does not fit in the file")
        tensors[key] = StoredTensor(path, begin, shape, dtype)
    return tensors


def _damaged_error(path: Path) -> FullpipeError:
    return FullpipeError(f"{path} is truncated or damaged; download or save it again.")
