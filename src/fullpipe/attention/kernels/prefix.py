"""Attention from a chunk of tokens to the chunks before it, whose keys and values are read where they lie.

    keys ->  chunk 0   chunk 1   chunk 2
             . t R R   R R R R   F            R, a rectangle, and t, the triangle that a window leaves, are tiles of
             . . t R   R R R R   F F          the prefix. F is the chunk's attention to itself.

Each tile's output is merged into the chunk's own by `lse`. Given the merged output, each tile's backward is exact.
All tensors are [rows, length, heads, ...].
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.kernels import selection, tiles
from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, BackwardInputs
from fullpipe.attention.kernels.base import FusedKernel


@dataclass(eq=False)
class KVChunk:
    """One chunk's keys and values in one layer, and the gradients that later chunks have given them."""

    columns: range  # of the row
    key: Tensor
    value: Tensor
    grads: list[Tensor] | None = None


class _Tile(NamedTuple):
    row: slice
    queries: slice
    chunk: KVChunk
    keys: slice
    shape: Literal["rectangle", "triangle", "block"]
    gap: int = 0  # how far a block's last query lies beyond its last key


@dataclass(eq=False)
class PrefixAttention:
    """The part of one attention call that reads the keys and values of earlier chunks."""

    prefix: Sequence[KVChunk]
    current: KVChunk
    documents: Sequence[range]  # for each row, the columns of the document that reaches into the current chunk
    seed: Tensor | None = None

    def forward(self, query: Tensor, out: Tensor, lse: Tensor, params: AttentionParams) -> Tensor:
        """Returns the current chunk's `out` with the attention to the prefix merged in, and updates `lse` in place."""
        self.seed = tiles.draw_seed(query.device) if params.dropout else None
        generator, total = tiles.dropout_generator(self.seed, params, query.device), out.to(lse.dtype)
        for tile in self._tiles(query, params):
            query_index, key_index = (tile.row, tile.queries), (tile.row, tile.keys)
            inputs = query[query_index], tile.chunk.key[key_index], tile.chunk.value[key_index]
            if tile.shape == "block":
                part, part_lse = tiles.block_forward(*inputs, params, generator, tile.gap)
            else:
                part, part_lse = _forward_fused_tile(inputs, params, tile)
            merged = torch.logaddexp(lse[query_index], part_lse)
            total[query_index].lerp_(part.to(total.dtype), (part_lse - merged).exp_()[..., None])
            lse[query_index] = merged
        return total.to(out.dtype)

    def backward(
        self, grads: list[Tensor], inputs: BackwardInputs, params: AttentionParams, needs_kv_grad: bool
    ) -> list[Tensor]:
        """Returns `grads` of query, key and value, completed by the prefix's tiles and by what later chunks left.

        With `needs_kv_grad`, it also adds to the gradients that the prefix's chunks hold.
        """
        grad, query, _, _, out, lse = inputs
        generator, grad_query = tiles.dropout_generator(self.seed, params, query.device), grads[0].to(lse.dtype)
        for tile in self._tiles(query, params):
            query_index, key_index = (tile.row, tile.queries), (tile.row, tile.keys)
            chunk = tile.chunk
            key, value = chunk.key[key_index], chunk.value[key_index]
            tile_inputs = grad[query_index], query[query_index], key, value, out[query_index], lse[query_index]
            if tile.shape == "block":
                part, *parts = tiles.block_backward(tile_inputs, params, generator, tile.gap)
            else:
                part, *parts = _backward_fused_tile(tile_inputs, params, tile)
            grad_query[query_index].add_(part)
            if needs_kv_grad:
                chunk.grads = chunk.grads or [t.new_zeros(t.shape, dtype=lse.dtype) for t in (chunk.key, chunk.value)]
                for total, part in zip(chunk.grads, parts, strict=True):
                    total[key_index].add_(part)
        from_later_chunks, self.current.grads = self.current.grads, None
        kv_grads = grads[1:]
        if from_later_chunks:
            pairs = zip(from_later_chunks, kv_grads, strict=True)
            kv_grads = [total.add_(part).to(part.dtype) for total, part in pairs]
        return [grad_query.to(query.dtype), *kv_grads]

    def _tiles(self, query: Tensor, params: AttentionParams) -> Iterator[_Tile]:
        """Yields tiles that cover every pair of a current query and a prefix key that it sees."""
        spec = AttentionSpec.of(query, self.current.key, self.current.value, params, sliced=True)
        can_fuse = not params.dropout and selection.choose_kernel(spec, query.device) is not None
        start = self.current.columns.start
        window = params.window or self.current.columns.stop
        for row, document in enumerate(self.documents):
            for chunk in self.prefix:
                # In columns of the row: the keys that the first query sees, and where the queries that see any end.
                origin, end = chunk.columns.start, chunk.columns.stop
                first = max(origin, document.start, start - window + 1)
                stop = min(document.stop, self.current.columns.stop, end + window - 1)
                if first >= end or stop <= start:
                    continue
                make_tiles = _fused_tiles if can_fuse else _block_tiles
                for queries, keys, shape in make_tiles(range(start, stop), range(first, end), window):
                    if queries and keys:
                        query_slice = slice(queries.start - start, queries.stop - start)
                        key_slice = slice(keys.start - origin, keys.stop - origin)
                        yield _Tile(slice(row, row + 1), query_slice, chunk, key_slice, shape, queries.stop - keys.stop)


def _fused_tiles(queries: range, keys: range, window: int) -> Iterator[tuple[range, range, Any]]:
    """Yields tiles for a fused kernel. Queries see all keys until the window leaves the first, then each one fewer."""
    whole = keys.start + window - queries.start
    yield queries[:whole], keys, "rectangle"
    rest = queries[whole:]
    count = len(rest)
    yield rest, keys[1 : 1 + count], "triangle"
    yield rest, keys[1 + count :], "rectangle"


def _block_tiles(queries: range, keys: range, window: int) -> Iterator[tuple[range, range, Any]]:
    for first in queries[:: tiles.QUERY_BLOCK_SIZE]:
        block = range(first, min(first + tiles.QUERY_BLOCK_SIZE, queries.stop))
        yield block, range(max(keys.start, first - window + 1), keys.stop), "block"


def _forward_fused_tile(inputs: Sequence[Tensor], params: AttentionParams, tile: _Tile) -> Sequence[Tensor]:
    query, key, value = _flip_triangle(inputs, tile)
    causal = tile.shape == "triangle"

    def run(kernel: FusedKernel | None) -> Sequence[Tensor]:
        if kernel:
            return kernel.forward_tile(query, key, value, params, causal)
        return tiles.block_forward(
            query, key, value, params._replace(window=None), None, 0 if causal else query.shape[1]
        )

    return _flip_triangle(_run_fastest(run, query, key, value, params), tile)


def _backward_fused_tile(inputs: BackwardInputs, params: AttentionParams, tile: _Tile) -> Sequence[Tensor]:
    flipped = _flip_triangle(inputs, tile)
    query, key, value = flipped[1:4]
    causal = tile.shape == "triangle"

    def run(kernel: FusedKernel | None) -> Sequence[Tensor]:
        if kernel:
            return kernel.backward_tile(flipped, params, causal)
        return tiles.block_backward(flipped, params._replace(window=None), None, 0 if causal else query.shape[1])

    return _flip_triangle(_run_fastest(run, query, key, value, params), tile)


def _run_fastest(
    run: Callable[[FusedKernel | None], Sequence[Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
) -> Sequence[Tensor]:
    """Runs a fused tile. It is left without a kernel only if the last one was given up since the tiles were cut."""
    spec = AttentionSpec.of(query, key, value, params, sliced=True)
    return selection.run_fastest(run, spec, query.device)


def _flip_triangle(tensors: Sequence[Tensor], tile: _Tile) -> Sequence[Tensor]:
    """Reverses a triangle's tokens, which makes it causal."""
    return [tensor.flip(1) for tensor in tensors] if tile.shape == "triangle" else tensors
