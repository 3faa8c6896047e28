"""Picks the fastest paged kernel that agrees with the plain path on this GPU."""

import torch

from fullpipe.generation.paged import flash, flex, gather
from fullpipe.generation.paged.arguments import AttentionShape, PagedBatch, PagedKernel, pack_rows
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledRow, blocks_for
from fullpipe.kernel_guard import Kernel, assert_matches

_KERNELS = {  # the fastest first
    "FlashAttention 3": (flash.supports_3, flash.plan_3),
    "FlashAttention 4": (flash.supports_4, flash.plan_4),
    "FlexAttention": (flex.supports, flex.plan),
}
# Each row's cached and new tokens: one decoded row, several, and those beside whole prompts and a later chunk.
_DECODES = [(1, 1), (15, 1), (16, 1), (1100, 1)]
_BATCHES = [(70, 1)], _DECODES, [*_DECODES, (0, 37), (0, 1), (150, 140)]
_WINDOW = 41
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2


def choose_kernel(shape: AttentionShape, device: torch.device) -> PagedKernel | None:
    """Returns the first kernel that suits the shape and passes its guard, or None if there is none."""
    names = [name for name, (supports, _) in _KERNELS.items() if device.type == "cuda" and supports(shape, device)]
    for name, following in zip(names, [*names[1:], None], strict=False):
        fallback = f"generation tries {following}" if following else "generation gathers the KV cache"
        if Kernel(f"paged {name} ({shape})", fallback, trial, (name, shape)).is_usable(device):
            return _KERNELS[name][1]
    return None


@torch.no_grad()
def trial(device: torch.device, name: str, shape: AttentionShape) -> None:
    """Compares a kernel with gathered attention in fp32, on rows whose blocks are shuffled."""
    tolerance = _TOLERANCE if shape.dtype == torch.float32 else _HALF_TOLERANCE
    spread = (shape.scale**2 * shape.head_dim) ** -0.5  # of a query, for scores of unit variance
    for spans in _BATCHES:
        counts, lengths = [blocks_for(cached + new) for cached, new in spans], [new for _, new in spans]
        tables = [(tuple(blocks.tolist()),) for blocks in torch.randperm(sum(counts)).split(counts)]
        rows = [
            ScheduledRow(0, cached, (0,) * new, block_tables=table)
            for (cached, new), table in zip(spans, tables, strict=True)
        ]
        tokens, block_tables = (torch.from_numpy(each).to(device) for each in pack_rows(rows))
        pool_size = sum(counts) * BLOCK_SIZE, shape.kv_heads
        sizes = (sum(lengths), shape.heads, shape.head_dim), (*pool_size, shape.head_dim), (*pool_size, shape.value_dim)
        query, keys, values = (torch.randn(size, device=device, dtype=shape.dtype) for size in sizes)
        query *= spread * max(2.0, (shape.softcap or 0) / 4)  # so that a cap bites, and each key counts
        sinks = 3 + torch.randn(shape.heads, device=device, dtype=shape.dtype) if shape.has_sinks else None
        for window in (None, _WINDOW):
            batch = PagedBatch(block_tables[0], tokens[1], lengths, sum(counts), window)
            actual = _KERNELS[name][1](shape, batch)(query, keys, values, sinks)
            plain = gather.plan(shape._replace(dtype=torch.float32), rows, 0, window, device)
            expected = plain(query.float(), keys.float(), values.float(), sinks)
            for row, pair in enumerate(zip(actual.split(lengths), expected.split(lengths), strict=True)):
                assert_matches(f"row {row} of {len(rows)}, with window {window},", *pair, tolerance)
