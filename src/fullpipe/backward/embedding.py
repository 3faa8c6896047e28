"""Add an embedding's gradient row by row. Autograd would make a whole table of mostly zeros for each micro-batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fullpipe.models.precision import master_of
from fullpipe.models.wrapping import Wrapper, wrap


def install(model: nn.Module) -> None:
    for table in model.modules():
        if isinstance(table, nn.Embedding) and (table.weight.requires_grad or table.weight.stride(0)):  # no stand-in
            wrap(table, RowLookup())


def embedding_lookup(ids: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """`nn.functional.embedding`"""
    plain = not any(value for name, value in options.items() if name != "norm_type")
    if plain and weight.requires_grad and weight.is_leaf and torch.is_grad_enabled():
        rows: Tensor = _Lookup.apply(ids, weight, padding_idx)
        return rows
    return nn.functional.embedding(ids, weight, padding_idx, **options)


class RowLookup(Wrapper):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with _ByRow(self.module):
            return self.inner(*args, **kwargs)


class _ByRow(TorchFunctionMode):
    """Replaces only the lookup in whatever a subclass does. A slice of a table is left to tensor parallelism."""

    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self._table = table

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        whole = func is nn.functional.embedding and len(self._table.weight) == self._table.num_embeddings
        return (embedding_lookup if whole else func)(*args, **kwargs or {})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return torch.embedding(weight, ids).detach()  # no longer a view, so the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ids = ctx.saved_tensors[0].flatten().long()
        rows = grad.reshape(len(ids), -1)
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding % len(ctx.weight))[:, None], 0)
        accumulate_embedding_grad(ctx.weight, ids, rows)
        return None, None, None


def accumulate_embedding_grad(weight: Tensor, ids: Tensor, rows: Tensor) -> None:
    """weight.grad[ids] += rows"""
    master = master_of(weight)
    if master.grad is None:
        master.grad = torch.zeros_like(master, memory_format=torch.contiguous_format)
    # Each of the two adds in a fixed order on its own device only.
    if rows.is_cuda:
        master.grad.index_put_((ids,), rows.to(master.dtype), accumulate=True)
    else:
        master.grad.index_add_(0, ids, rows.to(master.dtype))
