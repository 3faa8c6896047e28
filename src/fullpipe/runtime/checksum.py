"""A checksum of a batch's content, equal in all processes that hold equal values."""

import zlib
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAIN = (bool, int, float, complex, str, bytes, bytearray, type(None))
_DEEPEST = 8  # objects within objects, which may form a cycle


def checksum(value: Any, running: int = 0, depth: int = 0) -> int:
    """Returns a CRC-32 of tensors, arrays, plain values and containers, and of other objects by their pickled state."""
    if isinstance(value, Tensor):
        data = value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        return zlib.crc32(data.numpy().data, _text(value.shape, running))
    if isinstance(value, _PLAIN):
        return _text(value, running)
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            running = checksum(value[key], checksum(key, running, depth), depth)
        return running
    if isinstance(value, list | tuple):
        if all(type(item) in _PLAIN for item in value):
            return _text(list(value), running)
        running = _text(len(value), running)
        for item in value:
            running = checksum(item, running, depth)
        return running
    if isinstance(value, Set):
        return _text(sorted(checksum(item, 0, depth) for item in value), running)
    if hasattr(type(value), "__array__"):
        array = np.asarray(value)
        content = checksum(array.tolist(), running, depth) if array.dtype.hasobject else None
        return _text(array.shape, zlib.crc32(array.tobytes(), running) if content is None else content)
    if not callable(value) and depth < _DEEPEST:  # a function, a module or a tokenizer is no data
        with suppress(Exception):  # it cannot be pickled
            state = [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)[1:]]
            running = checksum(state, running, depth + 1)
    return _text(type(value).__name__, running)


def _text(value: object, running: int) -> int:
    """Continues the CRC-32 `running` over the value's repr."""
    return zlib.crc32(repr(value).encode(errors="backslashreplace"), running)
