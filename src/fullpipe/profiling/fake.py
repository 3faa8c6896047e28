"""Tensors of any size that take no memory, and ops on them that take no time.

A fake tensor is a plain CPU tensor on pages that are never touched. Unlike a meta tensor it can be read, as zeros, so
code that branches on values runs. An op on small tensors is computed; of one on large tensors only the shape is.

Untouched pages still count against `ulimit -v`. Under that, large tensors of floats lie at addresses that no process
has, and `run_fake_op` keeps every op away from them.
"""

import ctypes
import mmap
import resource
import sys
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fullpipe.models import compat
from fullpipe.models.tensors import iter_tensors, map_tensors

_LARGE = 1 << 18  # elements
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_UNMAPPED_ADDRESS = 1 << 55
_ADDRESSES = count(_UNMAPPED_ADDRESS, mmap.PAGESIZE)
_META_RESULTS: dict[str, Any] = {}
_WIDENING_MATMULS = (torch.ops.aten.mm.dtype, torch.ops.aten.addmm.dtype_out)


def fake_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a CPU tensor of zeros that takes no memory if it is large."""
    return _allocate(torch.empty(shape, dtype=dtype, device="meta"))


def run_fake_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns the result of an ATen op that is no view: computed if all tensors are small, and otherwise fake."""
    if op in _WIDENING_MATMULS:  # only CUDA has them
        return kwargs["out"] if "out" in kwargs else fake_tensor((len(args[0]), args[1].shape[1]), args[2])
    inputs = list(iter_tensors((args, kwargs)))
    key = repr((op, map_tensors(lambda t: (t.shape, t.stride(), t.dtype), (args, kwargs))))  # type: ignore[arg-type, return-value]
    if key not in _META_RESULTS:
        _META_RESULTS[key] = _on_meta(op, args, kwargs)
    if _META_RESULTS[key] is None:
        args, kwargs = map_tensors(lambda t: _allocate(t, real=True) if _is_unmapped(t) else t, (args, kwargs))
        return op(*args, **kwargs)
    result, written = _META_RESULTS[key]
    is_small = all(tensor.numel() <= _LARGE for tensor in (*inputs, *iter_tensors(result)))
    if is_small and not any(map(_is_unmapped, inputs)):
        return op(*args, **kwargs)
    return map_tensors(lambda t: inputs[written[id(t)]] if id(t) in written else _allocate(t), result)


def _on_meta(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[int, int]] | None:
    """Runs an op on meta tensors. Returns its result and the inputs that it wrote, or None if shapes need values."""
    args, kwargs = map_tensors(_meta, (args, kwargs))
    if op is compat.grouped_mm.default:  # its meta form takes bf16 alone
        left, right, groups = args[:3]
        stacked = (len(groups),) if left.ndim == right.ndim == 2 else ()
        return left.new_empty(*stacked, left.shape[-2], right.shape[-1]), {}
    try:
        result = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except (RuntimeError, NotImplementedError):
        return None
    given = {id(tensor): index for index, tensor in enumerate(iter_tensors((args, kwargs)))}
    return result, {id(tensor): given[id(tensor)] for tensor in iter_tensors(result) if id(tensor) in given}


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_unmapped(tensor: Tensor) -> bool:
    """Returns whether a tensor lies at an address that must never be read."""
    return tensor.untyped_storage().data_ptr() >= _UNMAPPED_ADDRESS


def _allocate(like: Tensor, real: bool = False) -> Tensor:
    """Returns zeros with the shape, strides and dtype of `like`. With `real`, they can always be read."""
    shape, stride, dtype = like.shape, like.stride(), like.dtype
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if span <= _LARGE or not all(shape):
        return torch.zeros(max(span, 0), dtype=dtype).as_strided(shape, stride).detach()
    pages: Any
    if dtype.is_floating_point and not real and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        pages = (ctypes.c_char * (span * dtype.itemsize)).from_address(next(_ADDRESSES))
    else:
        pages = mmap.mmap(-1, span * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
    return torch.frombuffer(pages, dtype=dtype).as_strided(shape, stride).detach()
