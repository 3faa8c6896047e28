"""Attention from a micro-batch's documents to the tokens that they continue, whose keys are read where they lie.

    keys ->  earlier   earlier   own
             . t R R   R R R R   F            R, a rectangle, and t, the triangle that a window leaves, are tiles of
             . . t R   R R R R   F F          the prefix. F is a document's attention to itself.

The prefix may lie in the same micro-batch or in an earlier one. Each tile's output is merged into the document's own
by `lse`. Given the merged output, each tile's backward is exact. All tensors are [rows, length, heads, ...].
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.kernels import selection, tiles
from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, BackwardInputs
from fullpipe.attention.kernels.base import FusedKernel


class Span(NamedTuple):
    """Consecutive tokens of one sequence, and where they lie in a micro-batch."""

    row: int
    start: int
    stop: int
    depth: int  # how many tokens of the sequence come before them

    @property
    def depths(self) -> range:
        return range(self.depth, self.depth + self.stop - self.start)

    def locate(self, depths: range) -> tuple[slice, slice]:
        """Returns the micro-batch's row and columns that hold the tokens at these depths."""
        shift = self.start - self.depth
        return slice(self.row, self.row + 1), slice(depths.start + shift, depths.stop + shift)


class Link(NamedTuple):
    """Keys, and the documents that come after them. The documents are adjacent in one row, so one tile may do."""

    keys: Span
    queries: tuple[Span, ...]


@dataclass(eq=False)
class KVChunk:
    """One micro-batch's keys and values in one layer, and the gradients that later micro-batches have given them."""

    key: Tensor
    value: Tensor
    grads: list[Tensor] | None = None


class _Tile(NamedTuple):
    queries: tuple[slice, slice]
    chunk: KVChunk
    keys: tuple[slice, slice]
    shape: Literal["rectangle", "triangle", "block"]
    gap: int = 0  # how far a block's last query lies beyond its last key


@dataclass(eq=False)
class PrefixAttention:
    """The part of one attention call that reads keys and values outside each query's own document."""

    links: Sequence[tuple[KVChunk | None, Link]]  # each with the chunk that holds its keys; None is the call's own
    kept: KVChunk | None  # the call's own keys and values, if later micro-batches read them
    seed: Tensor | None = None

    def forward(self, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, params: AttentionParams) -> Tensor:
        """Returns `out` with the attention to the prefixes merged in, and updates `lse` in place."""
        if not self.links:
            return out
        query, own = inputs[0], KVChunk(inputs[1], inputs[2])
        self.seed = tiles.draw_seed(query.device) if params.dropout else None
        generator, total = tiles.dropout_generator(self.seed, params, query.device), out.to(lse.dtype)
        for tile in self._tiles(query, own, params):
            tile_inputs = query[tile.queries], tile.chunk.key[tile.keys], tile.chunk.value[tile.keys]
            if tile.shape == "block":
                part, part_lse = tiles.block_forward(*tile_inputs, params, generator, tile.gap)
            else:
                part, part_lse = _forward_fused_tile(tile_inputs, params, tile)
            merged = torch.logaddexp(lse[tile.queries], part_lse)
            total[tile.queries].lerp_(part.to(total.dtype), (part_lse - merged).exp_()[..., None])
            lse[tile.queries] = merged
        return total.to(out.dtype)

    def backward(
        self, grads: list[Tensor], inputs: BackwardInputs, params: AttentionParams, needs_kv_grad: bool
    ) -> list[Tensor]:
        """Returns `grads` of query, key and value, completed by the prefixes' tiles and by later micro-batches.

        With `needs_kv_grad`, it also adds to the gradients that earlier micro-batches' chunks hold.
        """
        grad, query, key, value, out, lse = inputs
        own = self.kept or KVChunk(key, value)
        generator = tiles.dropout_generator(self.seed, params, query.device)
        grad_query = grads[0].to(lse.dtype) if self.links else grads[0]
        for tile in self._tiles(query, own, params):
            queries, keys, chunk = tile.queries, tile.keys, tile.chunk
            tile_inputs = grad[queries], query[queries], chunk.key[keys], chunk.value[keys], out[queries], lse[queries]
            if tile.shape == "block":
                part, *parts = tiles.block_backward(tile_inputs, params, generator, tile.gap)
            else:
                part, *parts = _backward_fused_tile(tile_inputs, params, tile)
            grad_query[queries].add_(part)
            if needs_kv_grad:
                chunk.grads = chunk.grads or [t.new_zeros(t.shape, dtype=lse.dtype) for t in (chunk.key, chunk.value)]
                for total, part in zip(chunk.grads, parts, strict=True):
                    total[keys].add_(part)
        as_prefix, own.grads = own.grads, None
        kv_grads = grads[1:]
        if as_prefix:
            kv_grads = [total.add_(part).to(part.dtype) for total, part in zip(as_prefix, kv_grads, strict=True)]
        return [grad_query.to(query.dtype), *kv_grads]

    def _tiles(self, query: Tensor, own: KVChunk, params: AttentionParams) -> Iterator[_Tile]:
        """Yields tiles that cover every pair of a query and a key of its prefix that it sees."""
        spec = AttentionSpec.of(query, own.key, own.value, params, sliced=True)
        can_fuse = not params.dropout and selection.choose_kernel(spec, query.device) is not None
        make_tiles = _fused_tiles if can_fuse else _block_tiles
        for chunk, (keys, documents) in self.links:
            reach = max(document.depths.stop for document in documents) - keys.depth
            window = params.window or reach
            if can_fuse and reach <= window:
                row = slice(documents[0].row, documents[0].row + 1)
                together = row, slice(documents[0].start, documents[-1].stop)
                yield _Tile(together, chunk or own, keys.locate(keys.depths), "rectangle")
                continue
            for document in documents:
                # The keys that the first query sees, and the queries that see any.
                seen = range(max(keys.depth, document.depth - window + 1), keys.depths.stop)
                seeing = range(document.depth, min(document.depths.stop, seen.stop + window - 1))
                for queries, tile_keys, shape in make_tiles(seeing, seen, window) if seen and seeing else ():
                    if queries and tile_keys:
                        gap = queries.stop - tile_keys.stop
                        yield _Tile(document.locate(queries), chunk or own, keys.locate(tile_keys), shape, gap)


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
