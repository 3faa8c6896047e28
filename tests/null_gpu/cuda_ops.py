"""What the CPU computes for the ops that it lacks. It is a reading of torch's kernels, and leaves out dropout."""

from itertools import pairwise

import torch
from torch.nn.functional import pad

aten = torch.ops.aten


def _scores(query, key, scale, causal, window=None, bias=None):
    """Takes [..., heads, length, head size]. A causal mask is aligned with the last key."""
    queries, keys = query.shape[-2], key.shape[-2]
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    hidden = (distance < 0) & causal
    if window is not None and window >= 0:
        hidden |= distance > window
    scores = query.float() @ _repeat_heads(key, query).mT * _scale(scale, query)
    return (scores if bias is None else scores + bias).masked_fill(hidden, -torch.inf)


def _scale(scale, query):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _repeat_heads(tensor, query):
    return tensor.float().repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def _attend(query, key, value, scale, causal, window=None, bias=None):
    """Returns the output and the log-sum-exp."""
    scores = _scores(query, key, scale, causal, window, bias)
    return scores.softmax(-1) @ _repeat_heads(value, query), scores.logsumexp(-1)


def _attend_backward(grad, query, key, value, out, lse, scale, causal, window=None, bias=None):
    """Like the kernels, it trusts the given output and log-sum-exp, which may be those of more keys than these."""
    weights, grad = (_scores(query, key, scale, causal, window, bias) - lse[..., None]).exp(), grad.float()
    slopes = weights * (grad @ _repeat_heads(value, query).mT - (grad * out).sum(-1, keepdim=True))
    slopes *= _scale(scale, query)
    by_query_head = slopes.mT @ query.float(), weights.mT @ grad
    by_key_head = [each.unflatten(-3, (key.shape[-3], -1)).sum(-3) for each in by_query_head]
    return slopes @ _repeat_heads(key, query), *by_key_head


def _documents(query, key, query_starts, key_starts, max_queries, max_keys):
    """Yields each document's queries and keys as indices into [tokens, heads, ...], or `...` for whole rows."""
    if query_starts is None:
        yield ..., ...
        return
    assert query_starts.diff().max() <= max_queries and key_starts.diff().max() <= max_keys, "a document is too long"
    assert query_starts[-1] == len(query) and key_starts[-1] == len(key), "the kernel would leave tokens unwritten"
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def _heads_first(*tensors):
    return [tensor.transpose(-3, -2) for tensor in tensors]


def _flash(query, key, value, *arguments, scale=None, window_size_left=None, **_):
    *boundaries, _dropout, causal, _debug = arguments
    parts = [
        _attend(*_heads_first(query[queries], key[keys], value[keys]), scale, causal, window_size_left)
        for queries, keys in _documents(query, key, *boundaries)
    ]
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, -2).transpose(-3, -2), torch.cat(lses, -1)


def _flash_backward(grad, query, key, value, out, lse, *arguments, scale=None, window_size_left=None, **_):
    *boundaries, _dropout, causal, _seed, _offset = arguments
    assert lse.is_contiguous(), "the kernel ignores the strides of the log-sum-exp"
    parts = []
    for queries, keys in _documents(query, key, *boundaries):
        tensors = _heads_first(grad[queries], query[queries], key[keys], value[keys], out[queries])
        own_lse = lse if queries is ... else lse[:, queries]
        parts.append(_attend_backward(*tensors, own_lse, scale, causal, window_size_left))
    return [torch.cat(gradients, -2).transpose(-3, -2) for gradients in zip(*parts, strict=True)]


def _sdpa_flash(query, key, value, dropout=0.0, causal=False, debug=False, scale=None):
    return _attend(query, key, value, scale, causal)


def _sdpa_flash_backward(grad, query, key, value, out, lse, *arguments, scale=None):
    *_, causal, _seed, _offset = arguments
    return _attend_backward(grad, query, key, value, out, lse, scale, causal)


def _efficient(query, key, value, bias, wants_lse, dropout=0.0, causal=False, scale=None):
    out, lse = _attend(query, key, value, scale, causal, bias=bias)
    return (out, pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf)) if wants_lse else (out,)


def _efficient_backward(
    grad, query, key, value, bias, out, lse, seed, offset, dropout, wanted, causal=False, scale=None
):
    return _attend_backward(grad, query, key, value, out, lse[..., : query.shape[-2]], scale, causal, bias=bias)


def _addmm(total, left, right, dtype, beta=1, alpha=1, out=None):
    return torch.addmm(total.to(dtype), left.to(dtype), right.to(dtype), beta=beta, alpha=alpha, out=out)


def _rms_norm(hidden, shape, weight, eps):
    squares = hidden.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    scales = torch.rsqrt(squares + (torch.finfo(torch.float32).eps if eps is None else eps))
    return hidden * scales * (1 if weight is None else weight), scales


ONLY_ON_CUDA = {
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_flash_attention.default: _sdpa_flash,
    aten._scaled_dot_product_flash_attention_backward.default: _sdpa_flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    aten.mm.dtype_out: lambda left, right, dtype, out: out.copy_(left.to(dtype) @ right.to(dtype)),
    aten.bmm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    aten.addmm.dtype: _addmm,
    aten.addmm.dtype_out: _addmm,
    aten._fused_rms_norm.default: _rms_norm,
    aten.histc.default: lambda values, *bins: torch.histc(values.float(), *bins),
    aten._softmax.default: lambda logits, dim, widen: (logits.float() if widen else logits).softmax(dim),
    aten._log_softmax.default: lambda logits, dim, widen: (logits.float() if widen else logits).log_softmax(dim),
    aten._softmax_backward_data.default: lambda grad, out, dim, _: aten._softmax_backward_data(
        grad, out, dim, out.dtype
    ),
}
