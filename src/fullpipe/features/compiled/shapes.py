"""Presents a region's inputs so that one graph serves every shape, with the same kernels in every run.

Left alone, torch.compile builds a graph for the first shape, a dynamic one for the second, and another for one row. It
also tunes reductions for the shape that it happens to see first, so a resumed run would add in another order. Here the
token dimensions are dynamic from the first call, and are traced as if they had a fixed size, their hint.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fullpipe.models import compat
from fullpipe.models.tensors import iter_tensors, map_tensors

_ROWS_HINT, LENGTH_HINT = 2, 4096
# Kernels that are traced at the usual hint index with 32 bits, which a hidden state this large may outgrow in the MLP.
_LARGE_NUMEL, _LARGE_LENGTH_HINT = 1 << 28, 1 << 22


class TokenShape:
    """The rows and length of one call's tokens, which are read off its hidden state."""

    def __init__(self, hidden: Tensor) -> None:
        self.rows = hidden.shape[0] if hidden.ndim > 2 else 1
        self.length = hidden.shape[_outermost(hidden, range(hidden.ndim > 2, hidden.ndim - 1))]
        self.is_large = hidden.numel() > _LARGE_NUMEL
        self._length_hint = _LARGE_LENGTH_HINT if self.is_large else LENGTH_HINT
        self._may_have_mask, self._is_flat = hidden.ndim == 3, False

    def mark(self, inputs: Any, flatten: bool) -> Any:
        """Returns the inputs with dynamic token dimensions. With `flatten` their rows become one, where they can."""
        shapes = (self.rows, self.length), (1, self.length)
        self._is_flat = flatten and self.rows > 1 and all(t.shape[:2] in shapes for t in iter_tensors(inputs))
        return map_tensors(self._flatten_and_mark if self._is_flat else self._mark, inputs)

    def restore(self, outputs: Any) -> Any:
        """Returns the outputs with the rows that `mark` was given."""
        return map_tensors(self._unflatten, outputs) if self._is_flat else outputs

    def _flatten_and_mark(self, tensor: Tensor) -> Tensor:
        rest = tensor.shape[2:]
        rows = tensor if len(tensor) == self.rows else tensor.expand(self.rows, self.length, *rest)
        flat = _reshape(rows, (1, self.rows * self.length, *rest))
        compat.mark_dynamic(flat, 1, hint=self._length_hint)
        return flat

    def _unflatten(self, tensor: Tensor) -> Tensor:
        has_tokens = tensor.shape[:2] == (1, self.rows * self.length)
        return _reshape(tensor, (self.rows, self.length, *tensor.shape[2:])) if has_tokens else tensor

    def _mark(self, tensor: Tensor) -> Tensor:
        tensor, shape = _reshape(tensor, tensor.shape), tensor.shape
        has_rows = tensor.ndim > 2 or (tensor.ndim == 2 and shape[0] in (1, self.rows) and shape[1] == self.length)
        if has_rows and shape[0] == self.rows > 1:
            compat.mark_dynamic(tensor, 0, hint=_ROWS_HINT)
        dims = [dim for dim in range(has_rows, tensor.ndim) if shape[dim] == self.length > 1]
        is_mask = self._may_have_mask and shape[1:] == (1, self.length, self.length)
        for dim in dims if is_mask or not dims else [_outermost(tensor, dims)]:
            compat.mark_dynamic(tensor, dim, hint=self._length_hint)
        return tensor


def _outermost(tensor: Tensor, dims: range | list[int]) -> int:
    """Returns which of `dims` counts tokens. In memory they lie outside the heads, also once those are transposed."""
    return max(dims, key=lambda dim: (tensor.shape[dim] > 1, tensor.stride(dim)))


def _reshape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes to a tensor that autograd takes for no view, or torch.compile would trace its base's sizes as well."""
    if tensor.storage_offset():  # kernels are compiled for their inputs' alignment
        tensor = tensor.clone()
    result: Tensor = _apply_reshape(tensor, shape) if tensor.requires_grad else tensor.reshape(shape).detach()
    return result


class _Reshape(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.shape = tensor.shape
        return tensor.reshape(shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.reshape(ctx.shape), None


_apply_reshape: Callable[..., Any] = compat.fast_apply(_Reshape)
