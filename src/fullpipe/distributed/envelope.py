"""Tensors whose shapes the receiver cannot work out for itself, packed as bytes behind a header that describes them.

[ size of all | header's words | for each tensor: type, dimensions, sizes | padding | tensor | padding | tensor ]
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

MIN_BYTES = 128  # bytes
HEADER_COPY_BYTES = 4096  # bytes; the header of about a hundred tensors

_ALIGNMENT = 64
_WORD, _WORDS = 8, struct.Struct("2q")
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_ABSENT = -1

_Specs = tuple[tuple[tuple[int, ...], torch.dtype] | None, ...]


def pack(tensors: Sequence[Tensor | None], at_least: int, device: torch.device) -> tuple[Tensor, int]:
    """A buffer of `at_least` bytes or more, and how many of them are used."""
    header, paddings, size = _layout(_specs(tensors), device)
    pieces = [header]
    for tensor, padding in zip(tensors, paddings, strict=True):
        if tensor is not None and tensor.numel():
            flat = (tensor if tensor.device == device else tensor.to(device)).reshape(-1)
            pieces += [
                (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8),
                *padding,
            ]
    if size < at_least:
        pieces.append(header.new_zeros(at_least - size))
    return torch.cat(pieces), size


def header_on_host(tensors: Sequence[Tensor | None]) -> Tensor:
    """The header of their envelope in host memory, padded or cut to `HEADER_COPY_BYTES` bytes."""
    header = _layout(_specs(tensors), torch.device("cpu"))[0]
    return torch.nn.functional.pad(header, (0, HEADER_COPY_BYTES - len(header)))


def read_header(buffer: Tensor) -> tuple[int, bytes]:
    """The size of the whole envelope that starts so in host memory, and its first bytes."""
    start = buffer.numpy()[:HEADER_COPY_BYTES].tobytes()
    return _WORDS.unpack_from(start)[0], start


def unpack(buffer: Tensor, start: bytes, device: torch.device) -> list[Tensor | None]:
    length = _WORDS.unpack_from(start)[1] * _WORD
    header = start[:length] if length <= len(start) else buffer[:length].cpu().numpy().tobytes()
    buffer = buffer if buffer.device == device else buffer.to(device)
    # With `.data`, changing one tensor in place does not count as a change to the others.
    return [part and buffer.view(part[0]).as_strided(*part[1:]).data for part in _parts(header)]


def _specs(tensors: Sequence[Tensor | None]) -> _Specs:
    return tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors)


@lru_cache(maxsize=256)
def _layout(specs: _Specs, device: torch.device) -> tuple[Tensor, list[list[Tensor]], int]:
    words = []
    for spec in specs:
        words += [_ABSENT] if spec is None else [_DTYPES.index(spec[1]), len(spec[0]), *spec[0]]
    starts = _starts(specs, 2 + len(words))
    first, size = starts[0], starts[-1]
    header = upload([size, 2 + len(words), *words, *[0] * first][: first // _WORD], device).view(torch.uint8)
    gaps = (-_bytes(spec) % _ALIGNMENT for spec in specs)
    return header, [[header.new_zeros(gap)] if gap else [] for gap in gaps], size


@lru_cache(maxsize=256)
def _parts(header: bytes) -> list[tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int] | None]:
    """The type, shape, strides and offset of each tensor."""
    words = iter(memoryview(header).cast("q")[2:])
    specs = tuple(
        None if code == _ABSENT else TensorSpec(tuple(islice(words, next(words))), _DTYPES[code]) for code in words
    )
    return [
        spec and (spec.dtype, spec.shape, torch.empty(spec.shape, device="meta").stride(), start // spec.dtype.itemsize)
        for spec, start in zip(specs, _starts(specs, len(header) // _WORD), strict=False)
    ]


def _starts(specs: _Specs, header_words: int) -> list[int]:
    """Where each tensor starts, and last where all end."""
    return list(accumulate(size + -size % _ALIGNMENT for size in (header_words * _WORD, *map(_bytes, specs))))


def _bytes(spec: tuple[tuple[int, ...], torch.dtype] | None) -> int:
    return math.prod(spec[0]) * spec[1].itemsize if spec else 0
