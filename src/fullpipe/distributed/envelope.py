"""Envelopes: byte buffers that hold tensors behind a header of their shapes, for a receiver that cannot infer those.

[ total bytes | header words | for each tensor: dtype, ndim, sizes | padding | tensor | padding | tensor ]
"""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, islice

import torch
from torch import Tensor

from fullpipe.models.devices import upload
from fullpipe.models.inspection.structure import TensorSpec

MIN_BYTES = 128
HEADER_COPY_BYTES = 4096  # the header of about a hundred tensors

_ALIGNMENT = 64
_WORD = 8  # bytes
_SIZE_AND_WORDS = struct.Struct("2q")  # how a header starts
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_ABSENT = -1

_Specs = tuple[tuple[tuple[int, ...], torch.dtype] | None, ...]


def pack(tensors: Sequence[Tensor | None], min_bytes: int, device: torch.device) -> tuple[Tensor, int]:
    """Returns an envelope of the tensors, padded to at least `min_bytes`, and its size without that padding."""
    header, paddings, size = _layout(_specs(tensors), device)
    pieces = [header]
    for tensor, padding in zip(tensors, paddings, strict=True):
        if tensor is not None and tensor.numel():
            flat = (tensor if tensor.device == device else tensor.to(device)).reshape(-1)
            if flat.stride(0) != 1:
                flat = flat.clone(memory_format=torch.contiguous_format)
            pieces += [flat.view(torch.uint8), *padding]
    if size < min_bytes:
        pieces.append(header.new_zeros(min_bytes - size))
    return torch.cat(pieces), size


def header_on_host(tensors: Sequence[Tensor | None]) -> Tensor:
    """Returns the header of the tensors' envelope in CPU memory, padded or truncated to `HEADER_COPY_BYTES`."""
    header = _layout(_specs(tensors), torch.device("cpu"))[0]
    return torch.nn.functional.pad(header, (0, HEADER_COPY_BYTES - len(header)))


def read_header(buffer: Tensor) -> tuple[int, bytes]:
    """Returns an envelope's total size and its leading bytes, given a CPU buffer that starts with its header."""
    prefix = buffer.numpy()[:HEADER_COPY_BYTES].tobytes()
    return _SIZE_AND_WORDS.unpack_from(prefix)[0], prefix


def unpack(buffer: Tensor, prefix: bytes, device: torch.device) -> list[Tensor | None]:
    """Returns the tensors in an envelope, as views on `device`. `prefix` is the leading bytes from `read_header`."""
    length = _SIZE_AND_WORDS.unpack_from(prefix)[1] * _WORD
    header = prefix[:length] if length <= len(prefix) else buffer[:length].cpu().numpy().tobytes()
    buffer = buffer if buffer.device == device else buffer.to(device)
    # With `.data`, changing one tensor in place does not count as a change to the others.
    return [view and buffer.view(view[0]).as_strided(*view[1:]).data for view in _parse_header(header)]


def _specs(tensors: Sequence[Tensor | None]) -> _Specs:
    return tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors)


@lru_cache(maxsize=256)
def _layout(specs: _Specs, device: torch.device) -> tuple[Tensor, list[list[Tensor]], int]:
    """Returns the header for tensors of these specs, the padding after each tensor, and the total size in bytes."""
    words = []
    for spec in specs:
        words += [_ABSENT] if spec is None else [_DTYPES.index(spec[1]), len(spec[0]), *spec[0]]
    starts = _byte_offsets(specs, 2 + len(words))
    first, size = starts[0], starts[-1]
    header = upload([size, 2 + len(words), *words, *[0] * first][: first // _WORD], device).view(torch.uint8)
    gaps = (-_nbytes(spec) % _ALIGNMENT for spec in specs)
    return header, [[header.new_zeros(gap)] if gap else [] for gap in gaps], size


@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> list[tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int] | None]:
    """Returns the dtype, shape, strides and offset of each tensor that the header describes."""
    words = iter(memoryview(header).cast("q")[2:])
    specs = tuple(
        None if code == _ABSENT else TensorSpec(tuple(islice(words, next(words))), _DTYPES[code]) for code in words
    )
    return [
        spec and (spec.dtype, spec.shape, torch.empty(spec.shape, device="meta").stride(), start // spec.dtype.itemsize)
        for spec, start in zip(specs, _byte_offsets(specs, len(header) // _WORD), strict=False)
    ]


def _byte_offsets(specs: _Specs, header_words: int) -> list[int]:
    """Returns the byte offset of each tensor, followed by the envelope's size."""
    return list(accumulate(size + -size % _ALIGNMENT for size in (header_words * _WORD, *map(_nbytes, specs))))


def _nbytes(spec: tuple[tuple[int, ...], torch.dtype] | None) -> int:
    return math.prod(spec[0]) * spec[1].itemsize if spec else 0
