"""Tensors of any size that take no memory, and ops on them that take no time.

A fake tensor is a plain CPU tensor on pages that are never touched. Unlike a meta tensor it can be read, as zeros, so
code that branches on values runs. An op on small tensors is computed; of one on large tensors only the shape is.

Untouched pages still count against `ulimit -v`. Under that, large tensors of floats lie at addresses that no process
has, and `FakeOp` keeps every op away from them.
"""

import ctypes
import mmap
import resource
import sys
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.models import compat
from fullpipe.models.tensors import iter_tensors, map_tensors

_LARGE = 1 << 18  # elements
_LARGE_FOR_FLOATS = 1 << 12  # for an op that returns only floats: those are no indices, and seldom decide a branch
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_UNMAPPED_ADDRESS = 1 << 55
_ADDRESSES = count(_UNMAPPED_ADDRESS, mmap.PAGESIZE)
_WIDENING_MATMULS = (torch.ops.aten.mm.dtype, torch.ops.aten.addmm.dtype_out)


def fake_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a CPU tensor of zeros that takes no memory if it is large."""
    return _allocate(_Layout.of(torch.empty(shape, dtype=dtype, device="meta")))


class _Layout(NamedTuple):
    """What it takes to allocate a tensor like another."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    span: int  # the elements of its storage

    @classmethod
    def of(cls, like: Tensor) -> "_Layout":
        shape, stride = tuple(like.shape), like.stride()
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        return cls(shape, stride, like.dtype, max(span, 0))


class FakeOp:
    """An ATen op that is no view, for arguments of one shape. It is computed only if all tensors are small."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._op = op
        on_meta = _on_meta(op, args, kwargs)
        self.needs_values = on_meta is None  # to know the shape of its result
        self._result: Any = on_meta[0] if on_meta else None
        written = on_meta[1] if on_meta else {}
        # For each output, the index of the input that it is, or else its layout.
        self._outputs = {id(t): written.get(id(t), _Layout.of(t)) for t in iter_tensors(self._result)}
        are_floats = [tensor.is_floating_point() for tensor in iter_tensors(self._result)]
        limit = _LARGE_FOR_FLOATS if are_floats and all(are_floats) else _LARGE
        tensors = iter_tensors((args, kwargs, self._result))
        self._is_small = op not in _WIDENING_MATMULS and all(tensor.numel() <= limit for tensor in tensors)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """Returns the op's result. `inputs` are the tensors among the arguments."""
        if self.needs_values:
            args, kwargs = map_tensors(_readable, (args, kwargs))
            return self._op(*args, **kwargs)
        if self._is_small and not any(map(_is_unmapped, inputs)):
            return self._op(*args, **kwargs)

        def fake(like: Tensor) -> Tensor:
            output = self._outputs[id(like)]
            return inputs[output] if isinstance(output, int) else _allocate(output)

        return map_tensors(fake, self._result)


def _on_meta(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[int, int]] | None:
    """Runs an op on meta tensors. Returns its result and the inputs that it wrote, or None if shapes need values."""
    args, kwargs = map_tensors(_meta, (args, kwargs))
    if op in _WIDENING_MATMULS:  # only CUDA has them
        if "out" in kwargs:
            return kwargs["out"], {id(kwargs["out"]): len(list(iter_tensors(args)))}
        return args[0].new_empty(len(args[0]), args[1].shape[1], dtype=args[2]), {}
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


def _readable(tensor: Tensor) -> Tensor:
    return _allocate(_Layout.of(tensor), real=True) if _is_unmapped(tensor) else tensor


def _allocate(layout: _Layout, real: bool = False) -> Tensor:
    """Returns zeros with this layout. With `real`, they can always be read."""
    shape, stride, dtype, span = layout
    if span <= _LARGE or not all(shape):
        return torch.zeros(span, dtype=dtype).as_strided_(shape, stride)
    pages: Any
    if dtype.is_floating_point and not real and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        pages = (ctypes.c_char * (span * dtype.itemsize)).from_address(next(_ADDRESSES))
    else:
        pages = mmap.mmap(-1, span * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
    return torch.frombuffer(pages, dtype=dtype).as_strided_(shape, stride)
