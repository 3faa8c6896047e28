"""`attend`, with one forward and one backward for all kernels.

A sink is one more term in each softmax's denominator. So the kernels run without it, their result is scaled down, and
their backward is exact when given that result and the larger denominator.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from fullpipe.attention.kernels import flex, tiles, varlen
from fullpipe.attention.kernels.documents import Documents
from fullpipe.attention.kernels.params import AttentionParams
from fullpipe.attention.kernels.prefix import PrefixAttention


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    earlier: Callable[[Tensor, Tensor], PrefixAttention] | None = None,
) -> Tensor:
    """Causal attention within each document, from [rows, heads, length, d] to [rows, length, heads, dv].

    Key and value may have fewer heads. A query sees `window` keys at most, its own among them. `sinks` has a logit for
    each head. Padding gives zeros. For a slice, `earlier` keeps its key and value, and gives the earlier ones.
    """
    rows, heads, length, width = query.shape
    if key.shape[2] != length or len(documents.table) != rows * length or heads % key.shape[1]:
        raise ValueError(f"queries {query.shape} and keys {key.shape} do not fit {len(documents.table)} tokens")
    device, value_width = query.device.type, value.shape[-1]
    autocast = torch.is_autocast_enabled(device) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocast else query.dtype
    # The fused kernels take one width for all three, on CUDA a multiple of 8. Zeros change no product.
    width = max(width, value_width)
    width += -width % 8 if query.is_cuda else 0
    query, key, value = (_widened(t.transpose(1, 2).to(dtype), width) for t in (query, key, value))
    scoring = AttentionParams(scale, window, softcap, dropout)
    out: Tensor
    if earlier:
        key, value = key.contiguous(), value.contiguous()  # a view would keep all that it is part of
        out = _Attend.apply(query, key, value, sinks, documents, scoring, earlier(key, value))
    elif sinks is None and flex.supports(query, scoring):
        out = flex.attend(query, key, value, documents, scoring)
    elif torch.compiler.is_compiling() or documents.opaque:
        out = _forward_op(query, key, value, sinks, documents.table, *scoring)[0]
    else:
        out = _Attend.apply(query, key, value, sinks, documents, scoring, None)
    return out if width == value_width else out[..., :value_width].contiguous()


def _widened(tensor: Tensor, width: int) -> Tensor:
    if tensor.shape[-1] < width:
        tensor = pad(tensor, (0, width - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    documents: Documents,
    scoring: AttentionParams,
    earlier: PrefixAttention | None = None,
) -> tuple[Tensor, ...]:
    """The result, `lse`, and what the backward needs to repeat the dropout."""
    state, seed = _no_dropout(query)
    with torch.autocast(query.device.type, enabled=False):
        if varlen.supports(query, documents, scoring):
            out, lse, state = varlen.forward(query, key, value, documents, scoring)
        else:
            seed = tiles.draw_seed(query.device) if scoring.dropout else seed
            out, lse = tiles.forward(query, key, value, documents, scoring, seed)
        if earlier:
            out = earlier.forward(query, out, lse, scoring)
        if sinks is not None:
            total = torch.logaddexp(lse, sinks.to(lse.dtype))
            out, lse = out.mul_((lse - total).exp_()[..., None]), total
    return out, lse, state, seed


def _backward(
    grad: Tensor,
    saved: Any,
    documents: Documents,
    scoring: AttentionParams,
    earlier: PrefixAttention | None = None,
    owed: bool = True,
) -> list[Tensor]:
    """The gradients of query, key and value, and of the sinks if there are any."""
    query, key, value, sinks, out, lse, state, seed = saved
    inputs = grad, query, key, value, out, lse, documents, scoring
    with torch.autocast(query.device.type, enabled=False):
        flash = varlen.supports(query, documents, scoring)
        grads = list(varlen.backward(*inputs, state) if flash else tiles.backward(*inputs, seed))
        if earlier:
            grads = earlier.backward(grads, grad, query, out, lse, scoring, owed)
        if sinks is not None:
            along = (grad.to(lse.dtype) * out).sum(-1)
            grads.append(-((sinks - lse).exp_() * along).sum((0, 1)).to(sinks.dtype))
    return grads


def _no_dropout(query: Tensor) -> tuple[Tensor, Tensor]:
    """Stand-ins for the flash kernel's state and the tiles' seed."""
    return query.new_empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.long, device="cpu")


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.documents, ctx.scoring, ctx.earlier = inputs
        results = _forward(*inputs)
        ctx.save_for_backward(*tensors, *results)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        earlier, ctx.earlier, owed = ctx.earlier, None, any(ctx.needs_input_grad[1:3])
        grads = _backward(grad, ctx.saved_tensors, ctx.documents, ctx.scoring, earlier, owed)
        return *grads, *[None] * (7 - len(grads))


# To the compiler, the same two functions are opaque ops that take the documents as a tensor on the host.
_SCORING = "float scale, SymInt? window, float? softcap, float dropout"
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? sinks"
_RESULTS = "Tensor out, Tensor lse, Tensor state, Tensor seed"
_documents_of = lru_cache(maxsize=64)(Documents.from_lengths)


def _documents(table: Tensor, device: torch.device) -> Documents:
    lengths = table.numpy()  # whose indexing is many times quicker, and this runs for every block
    return _documents_of(tuple(lengths[lengths != 0].tolist()), device)


@torch.library.custom_op(
    "fullpipe::attend",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor table, {_SCORING}) -> ({_RESULTS})",
)
def _forward_op(*inputs: Any) -> tuple[Tensor, ...]:
    query, key, value, sinks, table, *scoring = inputs
    return _forward(query, key, value, sinks, _documents(table, query.device), AttentionParams(*scoring))


@torch.library.custom_op(
    "fullpipe::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_INPUTS}, {_RESULTS}, Tensor table, {_SCORING}) -> Tensor[]",
)
def _backward_op(grad: Tensor, *inputs: Any) -> list[Tensor]:
    table, *scoring = inputs[8:]
    return _backward(grad, inputs[:8], _documents(table, grad.device), AttentionParams(*scoring))


@_forward_op.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, ...]:
    lse = query.new_empty(query.shape[:-1], dtype=tiles.accumulation_dtype(query))
    return query.new_empty(query.shape), lse, *_no_dropout(query)


@_backward_op.register_fake
def _(grad: Tensor, *inputs: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in inputs[:4] if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, inputs[4])
    ctx.mark_non_differentiable(*output[1:])
    ctx.scoring = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    grads = _backward_op(grad, *ctx.saved_tensors, *ctx.scoring)
    return *grads, *[None] * (9 - len(grads))


_forward_op.register_autograd(_differentiate, setup_context=_save)
