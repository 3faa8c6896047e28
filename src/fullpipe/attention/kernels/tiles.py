"""Attention tile by tile. A tile is a run of a document's queries, with the keys that they see.

    keys ->
    F                A fused kernel takes a document whole, or as much of it as the window does not cut.
    F F              The rest goes in blocks of queries, whose scores are computed again in the backward.
      b b
        b b

All tensors are [rows, length, heads, ...]. `lse` is the logarithm of each softmax's denominator.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.kernels.arguments import AttentionParams, BackwardInputs, Documents
from fullpipe.attention.kernels.base import FusedKernel
from fullpipe.models.randomness import derive_seed

QUERY_BLOCK_SIZE = 128


class _Tile(NamedTuple):
    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    kernel: FusedKernel | None  # None for plain matmuls


def forward(
    kernel: FusedKernel | None,
    inputs: Sequence[Tensor],
    documents: Documents,
    params: AttentionParams,
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the output and `lse` for query, key and value. Without a kernel, every tile takes plain matmuls."""
    query, key, value = inputs
    if kernel and _is_single_tile(documents, params):
        query, key, value = (_as_rows(t, documents.common_length) for t in inputs)
        out, lse = kernel.forward_tile(query, key, value, params, causal=True)
        return _as_rows(out.contiguous(), inputs[0].shape[1]), _as_rows(lse.contiguous(), inputs[0].shape[1])
    out = _allocate(query, value.shape[-1], documents)
    lse = query.new_zeros(query.shape[:-1], dtype=accumulation_dtype(query))
    generator = dropout_generator(seed, params, query.device)
    for tile in _tiles(kernel, query, documents, params):
        parts = query[tile.queries], key[tile.keys], value[tile.keys]
        out[tile.queries], lse[tile.queries] = (
            tile.kernel.forward_tile(*parts, params, True) if tile.kernel else block_forward(*parts, params, generator)
        )
    return out, lse


def backward(
    kernel: FusedKernel | None, inputs: BackwardInputs, documents: Documents, params: AttentionParams, seed: Tensor
) -> tuple[Tensor, ...]:
    grad, query, key, value, out, lse = inputs
    if kernel and _is_single_tile(documents, params):
        grads = kernel.backward_tile([_as_rows(t, documents.common_length) for t in inputs], params, causal=True)
        return tuple(_as_rows(t.to(query.dtype).contiguous(), query.shape[1]) for t in grads)
    grad_query = _allocate(query, query.shape[-1], documents)
    grad_key, grad_value = (t.new_zeros(t.shape, dtype=lse.dtype) for t in (key, value))
    generator = dropout_generator(seed, params, query.device)
    for tile in _tiles(kernel, query, documents, params):
        queries, keys = tile.queries, tile.keys
        parts = grad[queries], query[queries], key[keys], value[keys], out[queries], lse[queries]
        grad_query[queries], grad_key_tile, grad_value_tile = (
            tile.kernel.backward_tile(parts, params, True) if tile.kernel else block_backward(parts, params, generator)
        )
        grad_key[keys].add_(grad_key_tile)
        grad_value[keys].add_(grad_value_tile)
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _is_single_tile(documents: Documents, params: AttentionParams) -> bool:
    """Returns whether one call of a fused kernel covers everything, so that no tiles need copying together."""
    length = documents.common_length
    return 0 < length <= (params.window or length)


def _as_rows(tensor: Tensor, length: int) -> Tensor:
    return tensor if tensor.shape[1] == length else tensor.reshape(-1, length, *tensor.shape[2:])


def _allocate(query: Tensor, width: int, documents: Documents) -> Tensor:
    shape = *query.shape[:-1], width
    return query.new_empty(shape) if min(documents.lengths) > 0 else query.new_zeros(shape)


def draw_seed(device: torch.device) -> Tensor:
    """Returns a dropout seed on the host, drawn from the device's generator, which a recomputed block seeds again."""
    if device.type != "cuda":
        return torch.randint(1 << 62, (), device="cpu")
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset() + 4  # it moves in fours
    generator.set_offset(offset)
    return torch.tensor(derive_seed(generator.initial_seed(), offset), device="cpu")


def dropout_generator(seed: Tensor | None, params: AttentionParams, device: torch.device) -> torch.Generator | None:
    return torch.Generator(device).manual_seed(int(seed)) if params.dropout and seed is not None else None


def _tiles(kernel: FusedKernel | None, query: Tensor, documents: Documents, params: AttentionParams) -> Iterator[_Tile]:
    length = query.shape[1]
    spans = [(slice(row, row + 1), start, start + size) for row, start, size in documents.spans(length) if size > 0]
    if documents.common_length == length:
        spans = [(slice(None), 0, length)]
    window = params.window or length
    for row, start, stop in spans:
        rest = min(stop, start + window) if kernel else start
        if kernel:
            yield _Tile((row, slice(start, rest)), (row, slice(start, rest)), kernel)
        for first in range(rest, stop, QUERY_BLOCK_SIZE):
            last = min(first + QUERY_BLOCK_SIZE, stop)
            yield _Tile((row, slice(first, last)), (row, slice(max(start, first - window + 1), last)), None)


def block_forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, generator: torch.Generator | None, gap: int = 0
) -> tuple[Tensor, Tensor]:
    """Attends from one block of queries with plain matmuls. Its last query lies `gap` tokens beyond the last key."""
    count, groups = query.shape[1], key.shape[2]
    query, key, value = (_group_heads(t, groups) for t in (query, key, value))
    scores = _mask_scores_(_scores(query, key, params), count, params.window, gap)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(lse).exp_()
    if generator:
        weights *= _dropout_factors(weights, params.dropout, generator)
    return _ungroup_heads(weights @ value, count), _ungroup_heads(lse, count)[..., 0]


def block_backward(
    inputs: BackwardInputs, params: AttentionParams, generator: torch.Generator | None, gap: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `block_forward`'s query, key and value, computing its scores again."""
    grad, query, key, value, out, lse = inputs
    count, groups = query.shape[1], key.shape[2]
    grad, query, key, value, out, lse = (_group_heads(t, groups) for t in (*inputs[:-1], lse[..., None]))
    scores = _scores(query, key, params)
    slope = (1 - (scores / params.softcap).square_()).mul_(params.scale) if params.softcap else params.scale
    used = weights = _mask_scores_(scores, count, params.window, gap).sub_(lse).exp_()
    grad_weights = grad @ value.mT
    if generator:
        factors = _dropout_factors(weights, params.dropout, generator)
        used, grad_weights = weights * factors, grad_weights.mul_(factors)
    grad_scores = grad_weights.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(slope)
    grad_query = _ungroup_heads(grad_scores @ key, count)
    return grad_query, (grad_scores.mT @ query).transpose(1, 2), (used.mT @ grad).transpose(1, 2)


def _group_heads(tensor: Tensor, groups: int) -> Tensor:
    """Reshapes to [rows, groups, heads of a group x length, d], so that a GQA group meets its key in one matmul."""
    return torch.unflatten(tensor.transpose(1, 2), 1, (groups, -1)).flatten(2, 3).to(accumulation_dtype(tensor))


def _ungroup_heads(tensor: Tensor, length: int) -> Tensor:
    return torch.unflatten(tensor, 2, (-1, length)).flatten(1, 2).transpose(1, 2)


def _scores(query: Tensor, key: Tensor, params: AttentionParams) -> Tensor:
    scores = (query * (params.scale / (params.softcap or 1))) @ key.mT
    return scores.tanh_().mul_(params.softcap) if params.softcap else scores


def _mask_scores_(scores: Tensor, queries: int, window: int | None, gap: int) -> Tensor:
    """Applies the causal and window masks in place. The last query lies `gap` tokens beyond the last key."""
    keys = scores.shape[-1]
    if gap >= queries - 1 and (window or keys + gap) >= keys + gap:
        return scores
    seen = scores.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries + gap)
    if window:
        seen.triu_(keys - queries + gap - window + 1)
    scores.unflatten(2, (-1, queries)).masked_fill_(~seen, -torch.inf)
    return scores


def _dropout_factors(weights: Tensor, p: float, generator: torch.Generator) -> Tensor:
    factors = torch.empty_like(weights).bernoulli_(1 - p, generator=generator)
    return factors.div_(1 - p) if p < 1 else factors
