"""Attention tile by tile: a run of a document's queries, with the keys that they see.

    keys ->
    F                A fused kernel takes a document whole, or as much of it as the window does not cut.
    F F              The rest goes in blocks of queries, whose scores are computed again in the backward.
      b b
        b b

All tensors are [rows, length, heads, ...]. `lse` is the logarithm of each softmax's denominator.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.kernels import fused
from fullpipe.attention.kernels.documents import Documents
from fullpipe.attention.kernels.params import AttentionParams
from fullpipe.models.randomness import derive_seed

QUERY_BLOCK_SIZE = 128  # queries


class _Tile(NamedTuple):
    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    fused: bool


def forward(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scoring: AttentionParams, seed: Tensor
) -> tuple[Tensor, Tensor]:
    if _is_one_kernel(query, documents, scoring):
        out, lse = fused.forward(query, key, value, scoring.scale)
        return out.contiguous(), lse.contiguous()
    out = _room_for(query, documents)
    lse = query.new_zeros(query.shape[:-1], dtype=accumulation_dtype(query))
    generator = dropout_generator(seed, scoring, query.device)
    for tile in _tiles(query, documents, scoring):
        inputs = query[tile.queries], key[tile.keys], value[tile.keys]
        out[tile.queries], lse[tile.queries] = (
            fused.forward(*inputs, scoring.scale) if tile.fused else block_forward(*inputs, scoring, generator)
        )
    return out, lse


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    documents: Documents,
    scoring: AttentionParams,
    seed: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    if _is_one_kernel(query, documents, scoring):
        of_query, of_key, of_value = fused.backward(grad, query, key, value, out, lse, scoring.scale)
        return of_query.contiguous(), of_key.to(key.dtype).contiguous(), of_value.to(value.dtype).contiguous()
    grad_query = _room_for(query, documents)
    grad_key, grad_value = (t.new_zeros(t.shape, dtype=lse.dtype) for t in (key, value))
    generator = dropout_generator(seed, scoring, query.device)
    for tile in _tiles(query, documents, scoring):
        at, seen = tile.queries, tile.keys
        inputs = grad[at], query[at], key[seen], value[seen], out[at], lse[at]
        grad_query[at], of_key, of_value = (
            fused.backward(*inputs, scoring.scale) if tile.fused else block_backward(*inputs, scoring, generator)
        )
        grad_key[seen].add_(of_key)
        grad_value[seen].add_(of_value)
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _is_one_kernel(query: Tensor, documents: Documents, scoring: AttentionParams) -> bool:
    """Then its results need no copying together."""
    rows, length = query.shape[:2]
    whole = documents.lengths == (length,) * rows and (scoring.window or length) >= length
    return whole and fused.supports(query, scoring)


def _room_for(query: Tensor, documents: Documents) -> Tensor:
    return query.new_empty(query.shape) if min(documents.lengths) > 0 else query.new_zeros(query.shape)


def draw_seed(device: torch.device) -> Tensor:
    """On the host, yet from the device's generator, which is the one that a recomputed block seeds again."""
    if device.type != "cuda":
        return torch.randint(1 << 62, (), device="cpu")
    generator = torch.cuda.default_generators[device.index]
    generator.set_offset(offset := generator.get_offset() + 4)  # it moves in fours
    return torch.tensor(derive_seed(generator.initial_seed(), offset), device="cpu")


def dropout_generator(seed: Tensor, scoring: AttentionParams, device: torch.device) -> torch.Generator | None:
    return torch.Generator(device).manual_seed(int(seed)) if scoring.dropout else None


def _tiles(query: Tensor, documents: Documents, scoring: AttentionParams) -> Iterator[_Tile]:
    rows, length = query.shape[:2]
    spans = [(slice(row, row + 1), start, start + size) for row, start, size in documents.spans(length) if size > 0]
    if documents.lengths == (length,) * rows:
        spans = [(slice(None), 0, length)]
    window, can_fuse = scoring.window or length, fused.supports(query, scoring)
    for row, start, stop in spans:
        rest = min(stop, start + window) if can_fuse else start
        if can_fuse:
            yield _Tile((row, slice(start, rest)), (row, slice(start, rest)), True)
        for first in range(rest, stop, QUERY_BLOCK_SIZE):
            last = min(first + QUERY_BLOCK_SIZE, stop)
            yield _Tile((row, slice(first, last)), (row, slice(max(start, first - window + 1), last)), False)


def block_forward(
    query: Tensor, key: Tensor, value: Tensor, scoring: AttentionParams, generator: torch.Generator | None, gap: int = 0
) -> tuple[Tensor, Tensor]:
    count, groups = query.shape[1], key.shape[2]
    query, key, value = (_grouped(t, groups) for t in (query, key, value))
    scores = _masked(_scores(query, key, scoring), count, scoring.window, gap)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(lse).exp_()
    if generator:
        weights *= _dropout(weights, scoring.dropout, generator)
    return _ungrouped(weights @ value, count), _ungrouped(lse, count)[..., 0]


def block_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: AttentionParams,
    generator: torch.Generator | None,
    gap: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    count, groups = query.shape[1], key.shape[2]
    grad, query, key, value, out, lse = (_grouped(t, groups) for t in (grad, query, key, value, out, lse[..., None]))
    scores = _scores(query, key, scoring)
    slope = (1 - (scores / scoring.softcap).square_()).mul_(scoring.scale) if scoring.softcap else scoring.scale
    used = weights = _masked(scores, count, scoring.window, gap).sub_(lse).exp_()
    grad_weights = grad @ value.mT
    if generator:
        factors = _dropout(weights, scoring.dropout, generator)
        used, grad_weights = weights * factors, grad_weights.mul_(factors)
    grad_scores = grad_weights.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(slope)
    return (
        _ungrouped(grad_scores @ key, count),
        (grad_scores.mT @ query).transpose(1, 2),
        (used.mT @ grad).transpose(1, 2),
    )


def _grouped(tensor: Tensor, groups: int) -> Tensor:
    """[rows, groups, heads of a group x length, d]: the heads that share a key meet it in one matmul."""
    return torch.unflatten(tensor.transpose(1, 2), 1, (groups, -1)).flatten(2, 3).to(accumulation_dtype(tensor))


def _ungrouped(tensor: Tensor, length: int) -> Tensor:
    return torch.unflatten(tensor, 2, (-1, length)).flatten(1, 2).transpose(1, 2)


def _scores(query: Tensor, key: Tensor, scoring: AttentionParams) -> Tensor:
    scores = (query * (scoring.scale / (scoring.softcap or 1))) @ key.mT
    return scores.tanh_().mul_(scoring.softcap) if scoring.softcap else scores


def _masked(scores: Tensor, queries: int, window: int | None, gap: int) -> Tensor:
    """In place. The last query lies `gap` tokens beyond the last key."""
    keys = scores.shape[-1]
    if gap >= queries - 1 and (window or keys + gap) >= keys + gap:
        return scores
    seen = scores.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries + gap)
    if window:
        seen.triu_(keys - queries + gap - window + 1)
    scores.unflatten(2, (-1, queries)).masked_fill_(~seen, -torch.inf)
    return scores


def _dropout(weights: Tensor, chance: float, generator: torch.Generator) -> Tensor:
    factors = torch.empty_like(weights).bernoulli_(1 - chance, generator=generator)
    return factors.div_(1 - chance) if chance < 1 else factors
