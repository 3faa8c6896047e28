"""Attention from a slice to the slices before it, whose keys and values are read where they lie.

    keys ->  slice 0   slice 1   slice 2
             . t R R   R R R R   F            R, a rectangle, and t, the triangle that a window leaves, are tiles of
             . . t R   R R R R   F F          earlier slices. F is the slice's own attention.

Each tile's result is merged into the slice's own by `lse`. Given the merged result, each tile's backward is exact.
All tensors are [rows, length, heads, ...].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.kernels import fused, tiles, varlen
from fullpipe.attention.kernels.params import AttentionParams


@dataclass(eq=False)
class KVChunk:
    """One slice's keys and values in one layer, and the gradients that later slices have given them."""

    columns: range  # of the row
    key: Tensor
    value: Tensor
    grads: list[Tensor] | None = None


class _Tile(NamedTuple):
    row: slice
    queries: slice
    held: KVChunk
    keys: slice
    shape: Literal["rectangle", "triangle", "block"]
    gap: int = 0  # how far a block's last query lies beyond its last key


@dataclass(eq=False)
class PrefixAttention:
    """`documents` has, for each row, the columns of the one that reaches into this slice from those before."""

    prefix: Sequence[KVChunk]
    current: KVChunk
    documents: Sequence[range]
    seed: Tensor | None = None

    def forward(self, query: Tensor, out: Tensor, lse: Tensor, scoring: AttentionParams) -> Tensor:
        """The slice's own `out`, with the earlier keys' part merged in. `lse` is changed in place."""
        self.seed = tiles.draw_seed(query.device) if scoring.dropout else None
        generator, total = self._generator(scoring, query.device), out.to(lse.dtype)
        for tile in self._tiles(query, scoring):
            at, seen = (tile.row, tile.queries), (tile.row, tile.keys)
            inputs = query[at], tile.held.key[seen], tile.held.value[seen]
            if tile.shape == "block":
                part, part_lse = tiles.block_forward(*inputs, scoring, generator, tile.gap)
            else:
                part, part_lse = _run(_kernel(query, scoring).forward, inputs, scoring, tile)
            merged = torch.logaddexp(lse[at], part_lse)
            total[at].lerp_(part.to(total.dtype), (part_lse - merged).exp_()[..., None])
            lse[at] = merged
        return total.to(out.dtype)

    def backward(
        self,
        grads: list[Tensor],
        grad: Tensor,
        query: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: AttentionParams,
        owed: bool,
    ) -> list[Tensor]:
        """The slice's own `grads` of query, key and value, completed. If any is `owed`, earlier keys get theirs."""
        generator, of_query = self._generator(scoring, query.device), grads[0].to(lse.dtype)
        for tile in self._tiles(query, scoring):
            at, seen, held = (tile.row, tile.queries), (tile.row, tile.keys), tile.held
            inputs = grad[at], query[at], held.key[seen], held.value[seen], out[at], lse[at]
            if tile.shape == "block":
                part, *parts = tiles.block_backward(*inputs, scoring, generator, tile.gap)
            else:
                part, *parts = _run(_kernel(query, scoring).backward, inputs, scoring, tile)
            of_query[at].add_(part)
            if owed:
                held.grads = held.grads or [t.new_zeros(t.shape, dtype=lse.dtype) for t in (held.key, held.value)]
                for total, part in zip(held.grads, parts, strict=True):
                    total[seen].add_(part)
        later, self.current.grads = self.current.grads, None
        shared = [total.add_(own).to(own.dtype) for total, own in zip(later or (), grads[1:], strict=False)]
        return [of_query.to(query.dtype), *(shared or grads[1:])]

    def _generator(self, scoring: AttentionParams, device: torch.device) -> torch.Generator | None:
        return None if self.seed is None else tiles.dropout_generator(self.seed, scoring, device)

    def _tiles(self, query: Tensor, scoring: AttentionParams) -> Iterator[_Tile]:
        start, can_fuse = self.current.columns.start, fused.supports(query, scoring)
        window = scoring.window or self.current.columns.stop
        for index, document in enumerate(self.documents):
            for held in self.prefix:
                # In columns of the row: the keys that the first query sees, and where the queries that see any end.
                origin, end = held.columns.start, held.columns.stop
                first = max(origin, document.start, start - window + 1)
                stop = min(document.stop, self.current.columns.stop, end + window - 1)
                if first >= end or stop <= start:
                    continue
                parts = _fused_tiles if can_fuse else _blocks
                for queries, keys, shape in parts(range(start, stop), range(first, end), window):
                    at, seen = (slice(r.start - zero, r.stop - zero) for r, zero in ((queries, start), (keys, origin)))
                    if queries and keys:
                        yield _Tile(slice(index, index + 1), at, held, seen, shape, queries.stop - keys.stop)


def _fused_tiles(queries: range, keys: range, window: int) -> Iterator[tuple[range, range, Any]]:
    """Queries see all the keys until the window leaves the first. From there on, each sees one fewer."""
    whole = keys.start + window - queries.start
    yield queries[:whole], keys, "rectangle"
    count = len(rest := queries[whole:])
    yield rest, keys[1 : 1 + count], "triangle"
    yield rest, keys[1 + count :], "rectangle"


def _blocks(queries: range, keys: range, window: int) -> Iterator[tuple[range, range, Any]]:
    for first in queries[:: tiles.QUERY_BLOCK_SIZE]:
        block = range(first, min(first + tiles.QUERY_BLOCK_SIZE, queries.stop))
        yield block, range(max(keys.start, first - window + 1), keys.stop), "block"


def _kernel(query: Tensor, scoring: AttentionParams) -> Any:
    return varlen.SingleSequence if varlen.has_kernel(query, scoring) else fused


def _run(kernel: Any, inputs: Sequence[Tensor], scoring: AttentionParams, tile: _Tile) -> Sequence[Tensor]:
    """Read backwards, a triangle is causal."""
    if tile.shape == "rectangle":
        return tuple(kernel(*inputs, scoring.scale, False))
    return [result.flip(1) for result in kernel(*(tensor.flip(1) for tensor in inputs), scoring.scale, True)]
