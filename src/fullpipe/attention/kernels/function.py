"""`attend`, with one forward and one backward for all kernels.

A sink is one more term in each softmax's denominator. So the kernels run without it, their result is scaled down, and
their backward is exact when given that result and the larger denominator.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.functional import pad

from fullpipe.attention.kernels import dispatch, flex, selection, tiles
from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, Documents
from fullpipe.attention.kernels.prefix import PrefixAttention
from fullpipe.models.op_context import OpContext, context_by_number

_Question = Callable[[AttentionSpec, torch.device], bool]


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
    context: OpContext | None = None,
) -> Tensor:
    """Runs causal attention within each document, from [rows, heads, length, d] to [rows, length, heads, dv].

    Key and value may have fewer heads. A query sees `window` keys at most, its own among them. `sinks` has a logit for
    each head. Padding gives zeros. Documents that are `in_tree` also attend to their prefixes, which the running op's
    `context` has.
    """
    rows, heads, length, _ = query.shape
    # In compiled code, this check would become a guard that ties the sizes together.
    fits = torch.compiler.is_compiling() or (key.shape[2] == length and len(documents.table) == rows * length)
    if not fits or heads % key.shape[1]:
        raise ValueError(f"queries {query.shape} and keys {key.shape} do not fit {len(documents.table)} tokens")
    device, value_width = query.device.type, value.shape[-1]
    autocast = torch.is_autocast_enabled(device) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocast else query.dtype
    query, key, value = (t.transpose(1, 2).to(dtype) for t in (query, key, value))
    params = AttentionParams(scale, window, softcap, dropout)
    on_gpu = query.is_cuda and not documents.opaque
    # Only a soft cap's kernel depends on the tree, so no other graph is compiled again for one.
    spec = AttentionSpec.of(query, key, value, params, sliced=bool(softcap) and documents.in_tree)
    if not (on_gpu and spec.head_dim != spec.value_dim and _ask(selection.takes_unpadded, spec, query.device)):
        spec = selection.with_padded_heads(spec, query.device)
        query, key, value = (_pad_head_dim(t, spec.head_dim) for t in (query, key, value))
    query, key, value = (t if t.stride(-1) == 1 else t.contiguous() for t in (query, key, value))
    out: Tensor
    if on_gpu and softcap and sinks is None and _ask(selection.uses_flex, spec, query.device):
        out = flex.attend(query, key, value, documents, params)
    elif torch.compiler.is_compiling() or documents.opaque:
        number = None if context is None or documents.opaque else context.number_on_host
        out = _forward_op(query, key, value, sinks, documents.table, *params, number)[0]
    else:
        out = _Attend.apply(query, key, value, sinks, documents, params, _find_prefix(context, key, value))
    return out if out.shape[-1] == value_width else out[..., :value_width].contiguous()


def _find_prefix(context: OpContext | None, key: Tensor, value: Tensor) -> PrefixAttention | None:
    return context.extend_prefix(key, value) if context and context.extend_prefix else None


def _pad_head_dim(tensor: Tensor, width: int) -> Tensor:
    return pad(tensor, (0, width - tensor.shape[-1])) if tensor.shape[-1] < width else tensor


def _ask(question: _Question, spec: AttentionSpec, device: torch.device) -> bool:
    """Returns the answer to a question about kernels. A compiled graph holds it as a constant, and guards on `spec`."""
    fields = [guard_scalar(field) if isinstance(field, (int, float)) else field for field in spec]
    answer: bool = _ask_untraced(question, device, *fields)
    return answer


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _ask_untraced(question: _Question, device: torch.device, *fields: Any) -> bool:
    return question(AttentionSpec(*fields), device)


def _forward(
    inputs: Sequence[Any], documents: Documents, params: AttentionParams, prefix: PrefixAttention | None = None
) -> tuple[Tensor, ...]:
    """Returns the output, the log-sum-exp, and the RNG state and seed that the backward needs to repeat the dropout."""
    query, key, value, sinks = inputs
    spec = AttentionSpec.of(query, key, value, params, sliced=prefix is not None)
    run = partial(dispatch.forward, inputs=inputs[:3], documents=documents, params=params)
    with torch.autocast(query.device.type, enabled=False):
        out, lse, state, seed = selection.run_fastest(run, spec, query.device, documents.common_length)
        if prefix:
            out = prefix.forward(inputs[:3], out, lse, params)
        if sinks is not None:
            total = torch.logaddexp(lse, sinks.to(lse.dtype))
            out, lse = out.mul_((lse - total).exp_()[..., None]), total
    return out, lse, state, seed


def _backward(
    grad: Tensor,
    saved: Any,
    documents: Documents,
    params: AttentionParams,
    prefix: PrefixAttention | None = None,
    needs_kv_grad: bool = True,
) -> list[Tensor]:
    """Returns the gradients of query, key and value, and of the sinks if there are any."""
    query, key, value, sinks, out, lse, state, seed = saved
    inputs = grad, query, key, value, out, lse
    spec = AttentionSpec.of(query, key, value, params, sliced=prefix is not None)
    run = partial(dispatch.backward, inputs=inputs, documents=documents, params=params, state=state, seed=seed)
    with torch.autocast(query.device.type, enabled=False):
        grads = list(selection.run_fastest(run, spec, query.device, documents.common_length))
        if prefix:
            grads = prefix.backward(grads, inputs, params, needs_kv_grad)
        if sinks is not None:
            delta = (grad.to(lse.dtype) * out).sum(-1)
            grads.append(-((sinks - lse).exp_() * delta).sum((0, 1)).to(sinks.dtype))
    return grads


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.documents, ctx.params, ctx.prefix = inputs
        results = _forward(tensors, ctx.documents, ctx.params, ctx.prefix)
        ctx.save_for_backward(*tensors, *results)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        prefix, ctx.prefix = ctx.prefix, None
        needs_kv_grad = any(ctx.needs_input_grad[1:3])
        grads = _backward(grad, ctx.saved_tensors, ctx.documents, ctx.params, prefix, needs_kv_grad)
        return *grads, *[None] * (7 - len(grads))


# To the compiler, the same two functions are opaque ops that take the documents as a tensor on the host. The
# kernel, `max_seqlen` and the prefixes are found inside them, so no packing and no tree causes a recompilation.
_PARAMS = "Tensor table, float scale, SymInt? window, float? softcap, float dropout"
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? sinks"
_RESULTS = "Tensor out, Tensor lse, Tensor state, Tensor seed, Tensor prefix"
_cached_documents = lru_cache(maxsize=64)(Documents.from_lengths)
# The forward op hands its `PrefixAttention` to the backward op by a number, and it lives as long as that tensor does.
_prefixes: dict[int, PrefixAttention] = {}
_prefix_numbers = count(1)


def _documents_from_table(table: Tensor, device: torch.device) -> Documents:
    lengths = table.numpy()  # whose indexing is many times quicker, and this runs for every block
    return _cached_documents(tuple(lengths[lengths != 0].tolist()), device)


@torch.library.custom_op(
    "fullpipe::attend", mutates_args=(), schema=f"({_INPUTS}, {_PARAMS}, Tensor? context) -> ({_RESULTS})"
)
def _forward_op(*inputs: Any) -> tuple[Tensor, ...]:
    table, *params, context = inputs[4:]
    prefix = _find_prefix(None if context is None else context_by_number(int(context)), *inputs[1:3])
    number = next(_prefix_numbers) if prefix else 0
    handle = torch.full((), number, device="cpu")
    if prefix:
        _prefixes[number] = prefix
        weakref.finalize(handle.untyped_storage(), _prefixes.pop, number, None)
    documents = _documents_from_table(table, inputs[0].device)
    return *_forward(inputs[:4], documents, AttentionParams(*params), prefix), handle


@torch.library.custom_op(
    "fullpipe::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_INPUTS}, {_RESULTS}, {_PARAMS}, bool needs_kv_grad) -> Tensor[]",
)
def _backward_op(grad: Tensor, *inputs: Any) -> list[Tensor]:
    handle, table, *params, needs_kv_grad = inputs[8:]
    prefix = _prefixes.pop(int(handle)) if int(handle) else None
    documents = _documents_from_table(table, grad.device)
    return _backward(grad, inputs[:8], documents, AttentionParams(*params), prefix, needs_kv_grad)


@_forward_op.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    lse = query.new_empty(query.shape[:-1], dtype=tiles.accumulation_dtype(query))
    handle = torch.empty((), dtype=torch.long, device="cpu")
    return query.new_empty(*query.shape[:-1], value.shape[-1]), lse, *dispatch.empty_dropout_state(query), handle


@_backward_op.register_fake
def _(grad: Tensor, *inputs: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in inputs[:4] if t is not None]


def _setup_op_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, inputs[4])
    ctx.mark_non_differentiable(*output[1:])
    ctx.params = inputs[5:-1]


def _op_backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    grads = _backward_op(grad, *ctx.saved_tensors, *ctx.params, any(ctx.needs_input_grad[1:3]))
    return *grads, *[None] * (10 - len(grads))


_forward_op.register_autograd(_op_backward, setup_context=_setup_op_context)
