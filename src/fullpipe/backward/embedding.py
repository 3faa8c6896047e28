"""Adds an embedding's gradient row by row. Autograd would make a whole table of mostly zeros for each micro-batch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.models.precision import get_master
from fullpipe.models.wrapping import replace_lookup


def install(model: nn.Module) -> None:
    """Makes the model's embeddings add their gradients row by row. Placeholders for other ranks' are left alone."""
    for table in model.modules():
        if isinstance(table, nn.Embedding) and (table.weight.requires_grad or table.weight.stride(0)):
            replace_lookup(table, partial(_lookup_unless_sharded, table))


def _lookup_unless_sharded(table: nn.Embedding, ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Looks rows up in a whole table. The lookup in a shard of one is passed on to tensor parallelism."""
    lookup = embedding_lookup if len(weight) == table.num_embeddings else nn.functional.embedding
    return lookup(ids, weight, **options)


def embedding_lookup(ids: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Returns `F.embedding`'s result, with a backward that adds only the rows that were read to the weight's grad."""
    is_plain = not any(value for name, value in options.items() if name != "norm_type")
    if is_plain and weight.requires_grad and weight.is_leaf and torch.is_grad_enabled():
        rows: Tensor = _Lookup.apply(ids, weight, padding_idx)
        return rows
    return nn.functional.embedding(ids, weight, padding_idx, **options)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding_idx = weight, padding_idx
        return torch.embedding(weight, ids).detach()  # no longer a view, so the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ids = ctx.saved_tensors[0].flatten().long()
        rows = grad.reshape(len(ids), -1)
        if ctx.padding_idx is not None:
            rows = rows.masked_fill((ids == ctx.padding_idx % len(ctx.weight))[:, None], 0)
        accumulate_embedding_grad(ctx.weight, ids, rows)
        return None, None, None


def accumulate_embedding_grad(weight: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Adds `rows` to `grad[ids]` of the weight's master, in a deterministic order."""
    master = get_master(weight)
    if master.grad is None:
        master.grad = torch.zeros_like(master, memory_format=torch.contiguous_format)
    # Each of the two ops is deterministic on its own kind of device only.
    if rows.is_cuda:
        master.grad.index_put_((ids,), rows.to(master.dtype), accumulate=True)
    else:
        master.grad.index_add_(0, ids, rows.to(master.dtype))
