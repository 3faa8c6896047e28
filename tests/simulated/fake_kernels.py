"""The ops that only CUDA has: the demands that torch's sources make of their arguments, then the plain arithmetic.

torch's own meta kernels say what shapes come back.
"""

from itertools import pairwise

import torch

from fullpipe.models.tensors import iter_tensors, map_tensors

aten = torch.ops.aten
KERNELS = {}
_HALF = (torch.bfloat16, torch.float16)


class Refused(AssertionError):
    """What the CUDA kernel would refuse, or get wrong."""


def _demand(holds, what):
    if not holds:
        raise Refused(what)


def _stands_for(op):
    """The function gives the first results. The others, such as the state of dropout, are zeros."""

    def register(function):
        def kernel(*args, **kwargs):
            values = list(iter_tensors(function(*args, **kwargs)))
            shapes = op(*map_tensors(lambda tensor: tensor.to("meta"), args), **kwargs)
            results = map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).zero_(), shapes)
            for result, value in zip(iter_tensors(results), values, strict=False):
                result.copy_(value.reshape(result.shape))
            return results

        KERNELS[op] = kernel
        return function

    return register


def _scores(query, key, scale, left=None, causal=True):
    """From [..., heads, length, d]. A query sees `left` keys before its own."""
    assert not causal or query.shape[-2] == key.shape[-2], "the kernels differ in how they line such keys up"
    seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    seen = seen.tril() if causal else seen
    seen = seen if left is None or left < 0 else seen.triu(-left)
    return (query @ key.mT * (scale or query.shape[-1] ** -0.5)).masked_fill(~seen, -torch.inf)


def _forward(query, key, value, scale, left=None, causal=True):
    scores = _scores(query, key, scale, left, causal)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def _backward(grad, query, key, value, out, lse, scale, left=None, causal=True):
    weights = (_scores(query, key, scale, left, causal) - lse[..., None]).exp()
    slopes = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True)) * (scale or query.shape[-1] ** -0.5)
    return slopes @ key, slopes.mT @ query, weights.mT @ grad


def _check_flash(query, key, value, offsets, key_offsets, longest, longest_key, dropout, causal):
    _demand(query.dtype in _HALF and query.dtype == key.dtype == value.dtype, "flash takes fp16 or bf16 alone")
    _demand(query.ndim == key.ndim == 3 and key.shape == value.shape, "flash takes [tokens, heads, d], v as k")
    _demand(query.shape[2] == key.shape[2] <= 256 and query.shape[2] % 8 == 0, "flash takes d of 8, 16, ... 256")
    _demand(query.shape[1] % key.shape[1] == 0, "the heads of the keys must divide those of the queries")
    _demand(all(t.stride(-1) == 1 for t in (query, key, value, offsets)), "the last dimension must be contiguous")
    _demand(offsets.dtype == key_offsets.dtype == torch.int32, "offsets must be int32")
    for own, tokens, most in ((offsets, query, longest), (key_offsets, key, longest_key)):
        _demand(own[0] == 0 and own[-1] == len(tokens), "the offsets must cover the tokens")
        _demand(0 <= own.diff().min() <= own.diff().max() <= most, "a document is too long")
    assert not dropout and (len(offsets) == 2 or torch.equal(offsets, key_offsets)), "not simulated"
    return [slice(*span) for span in pairwise(offsets.tolist())] if len(offsets) > 2 else [slice(None)]


def _by_head(heads, *tensors):
    return [t.float().transpose(0, 1).repeat_interleave(heads // t.shape[1], 0) for t in tensors]


@_stands_for(aten._flash_attention_forward.default)
def _flash(query, key, value, *layout, scale=None, window_size_left=None, window_size_right=None):
    spans, inputs = _check_flash(query, key, value, *layout[:6]), _by_head(query.shape[1], query, key, value)
    parts = [_forward(*(t[:, span] for t in inputs), scale, window_size_left, layout[5]) for span in spans]
    out, lse = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    return out.transpose(0, 1), lse


@_stands_for(aten._flash_attention_backward.default)
def _flash_backward(grad, query, key, value, out, lse, *layout, scale=None, window_size_left=None, **_):
    spans, heads = _check_flash(query, key, value, *layout[:6]), query.shape[1]
    _demand(grad.shape == out.shape == query.shape and grad.dtype == out.dtype == query.dtype, "grad and out as q")
    _demand(lse.shape == (heads, len(query)) and lse.dtype == torch.float32, "lse must be fp32 [heads, tokens]")
    inputs = [*_by_head(heads, grad, query, key, value, out), lse]
    parts = [_backward(*(t[:, span] for t in inputs), scale, window_size_left, layout[5]) for span in spans]
    of_query, *shared = (torch.cat(each, 1).transpose(0, 1) for each in zip(*parts, strict=True))
    return of_query, *(t.unflatten(1, (key.shape[1], -1)).sum(2) for t in shared)


def _check_efficient(query, key, value, bias, dropout, causal):
    _demand(query.dtype in (*_HALF, torch.float32) and query.dtype == key.dtype == value.dtype, "one floating type")
    _demand(query.ndim == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2], "a key for each row and head")
    for tensor in (query, key, value):
        steps = (tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1])
        _demand(tensor.stride(-1) == 1 and all(n * tensor.itemsize % 16 == 0 for n in steps), "aligned to 16 bytes")
    assert not dropout and bias is None, "not simulated"


@_stands_for(aten._scaled_dot_product_efficient_attention.default)
def _efficient(query, key, value, bias, with_lse, dropout=0.0, causal=False, *, scale=None):
    _check_efficient(query, key, value, bias, dropout, causal)
    out, lse = _forward(query.float(), key.float(), value.float(), scale, None, causal)
    return out, torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf)


@_stands_for(aten._scaled_dot_product_efficient_attention_backward.default)
def _efficient_backward(
    grad, query, key, value, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    _check_efficient(query, key, value, bias, dropout, causal)
    _demand(lse.dtype == torch.float32 and lse.shape[-1] % 32 == 0, "lse must be fp32, padded to a multiple of 32")
    return _backward(
        *(t.float() for t in (grad, query, key, value, out)), lse[..., : query.shape[2]], scale, None, causal
    )


def _mm(left, right, out_dtype):
    _demand(left.ndim == right.ndim == 2 and left.dtype == right.dtype, "two matrices of one type")
    _demand(out_dtype == left.dtype or (out_dtype == torch.float32 and left.dtype in _HALF), "fp32 from 16 bits")
    return (left.float() @ right.float()).to(out_dtype)


def _addmm(start, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    _demand(start.dtype in (out_dtype, left.dtype) and (out is None or out.dtype == out_dtype), "out in out_dtype")
    return torch.add(start * beta, _mm(left, right, out_dtype), alpha=alpha, out=out)


KERNELS |= {aten.mm.dtype: _mm, aten.addmm.dtype: _addmm, aten.addmm.dtype_out: _addmm}
