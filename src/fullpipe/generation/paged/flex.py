"""Paged attention by FlexAttention, whose sparse mask lists the KV blocks to read: here, the block tables.

A *tile* is one decoded token, or a run of one row's prefilled tokens. As in flash-decoding, its blocks are dealt out to
several *splits* that run in parallel, and their results are merged by log-sum-exp:

    block table   7 2 9 4 5        split 0   7 9 5
                                   split 1   2 4

Each split is an entry of the kernel's batch, and its queries are the tile's tokens times the heads that share a KV
head. FlexAttention's own decoding kernel would be compiled anew for each batch size.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, takewhile
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from fullpipe.errors import FullpipeError
from fullpipe.generation.paged.arguments import Attend, AttentionShape, PagedBatch
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, blocks_for
from fullpipe.models import compat
from fullpipe.models.devices import can_compile_gpu_kernels, upload

MAX_POOL_NUMEL = 2**31 - 1  # the kernel computes a key's offset in 32 bits

_PREFILL_QUERIES = 128  # in a tile
_QUERY_BYTES = 32768  # that a thread block holds at once, so that every card's shared memory is enough
_THREAD_BLOCKS_PER_SM = 8  # enough loads in flight to fill the memory's bandwidth
# A size of 1 would be compiled separately, so there are always two tiles and two splits.
_MIN_TILES, _MIN_SPLITS, _MAX_SPLITS = 2, 2, 64
_DECODE_HINTS, _PREFILL_HINTS = (8, 16), (128, 2)  # the tiles and splits that the merge is tuned for
_INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True, "triton.autotune_pointwise": False}  # nothing is timed


class _Mask(NamedTuple):
    """The keys that each split reads, and those of them that each of its queries sees."""

    blocks: Tensor  # [tiles × splits, 1, 1, width]
    num_blocks: Tensor  # [tiles × splits, 1, 1]
    first_keys: Tensor  # [tiles × splits, queries], as positions
    last_keys: Tensor  # the same
    block_starts: Tensor  # the position of each block's first key, which is the same for all rows that share it


def supports(shape: AttentionShape, device: torch.device) -> bool:
    return can_compile_gpu_kernels(device) and min(shape.head_dim, shape.value_dim) >= 16


def plan(shape: AttentionShape, batch: PagedBatch) -> Attend:
    """Returns the batch's attention: one launch for the decode rows, which come first, and one for the others."""
    num_decodes = len(list(takewhile((1).__eq__, batch.lengths)))
    parts = [_plan_decode(shape, batch, num_decodes)] if num_decodes else []
    parts += [_plan_prefill(shape, batch, num_decodes)] if num_decodes < len(batch.lengths) else []
    if len(parts) == 1:
        return parts[0]
    return lambda *arguments: torch.cat([part(*arguments) for part in parts])


def _plan_decode(shape: AttentionShape, batch: PagedBatch, count: int) -> Attend:
    rows = torch.arange(max(count, _MIN_TILES), device=batch.positions.device).clamp_(max=count - 1)
    attend = _plan_tiles(shape, batch, rows, rows[:, None])
    return lambda *arguments: attend(*arguments)[:count]


def _plan_prefill(shape: AttentionShape, batch: PagedBatch, first_row: int) -> Attend:
    """Cuts the rows from `first_row` on into tiles. A row's last tile is padded with its last token."""
    size, ends = max(2, _PREFILL_QUERIES * shape.kv_heads // shape.heads), list(accumulate(batch.lengths))
    tiles = [
        (row, start, ends[row])
        for row in range(first_row, len(ends))
        for start in range(ends[row] - batch.lengths[row], ends[row], size)
    ]
    row, _, stop = tiles[-1]
    rows, starts, stops = np.array(tiles + [(row, stop, stop)] * (_MIN_TILES - len(tiles))).T
    tokens = starts[:, None] + np.arange(size)
    indices = rows.copy(), np.minimum(tokens, stops[:, None] - 1), np.flatnonzero(tokens < stops[:, None])
    tile_rows, tile_tokens, unpadded = (upload(torch.from_numpy(each), batch.positions.device) for each in indices)
    attend = _plan_tiles(shape, batch, tile_rows, tile_tokens)
    return lambda *arguments: attend(*arguments).index_select(0, unpadded)


def _plan_tiles(shape: AttentionShape, batch: PagedBatch, rows: Tensor, tokens: Tensor) -> Attend:
    """Returns the attention of the tokens [tiles, size], given by their index in the batch, in that order."""
    device, (tiles, size), group = rows.device, tokens.shape, shape.heads // shape.kv_heads
    wanted = _THREAD_BLOCKS_PER_SM * torch.cuda.get_device_properties(device).multi_processor_count
    splits = min(max(-(-wanted // (tiles * shape.kv_heads)), _MIN_SPLITS), _MAX_SPLITS)
    mask = _mask(batch, rows, batch.positions[tokens].int(), splits, group)
    kv_heads = torch.arange(shape.kv_heads, device=device)[:, None]
    picks = (tokens[:, None, None, :] * shape.kv_heads + kv_heads).expand(-1, splits, -1, -1).flatten()
    kernel, (tiles_hint, splits_hint) = _compiled(shape, size), _DECODE_HINTS if size == 1 else _PREFILL_HINTS
    for by_split in mask[:-1]:
        compat.mark_dynamic(by_split, 0, tiles_hint * splits_hint)
    compat.mark_dynamic(mask.blocks, 3)
    compat.mark_dynamic(mask.block_starts, 0)

    def attend(query: Tensor, key_pool: Tensor, value_pool: Tensor, sinks: Tensor | None) -> Tensor:
        queries = query.reshape(-1, group * shape.head_dim).index_select(0, picks)
        queries = queries.view(tiles, splits, shape.kv_heads, size * group, shape.head_dim)
        compat.mark_dynamic(queries, 0, tiles_hint)
        compat.mark_dynamic(queries, 1, splits_hint)
        compat.mark_dynamic(key_pool, 0)
        compat.mark_dynamic(value_pool, 0)
        return kernel(queries, key_pool, value_pool, sinks, *mask)

    return attend


def _mask(batch: PagedBatch, rows: Tensor, positions: Tensor, splits: int, group: int) -> _Mask:
    """Deals out the blocks that each tile sees. All sizes follow from the shapes, so a CUDA graph can hold it."""
    device, width, size = rows.device, batch.block_tables.shape[1], positions.shape[1]
    first_keys = (positions - (batch.window - 1)).clamp_(min=0) if batch.window else torch.zeros_like(positions)
    most = min(width, blocks_for(batch.window + size) + 1) if batch.window else width
    per_split = max(2, -(-most // splits))
    dealt = torch.arange(per_split * splits, dtype=torch.int32, device=device).view(per_split, splits).T.contiguous()
    columns = first_keys[:, :1, None] // BLOCK_SIZE + dealt  # [tiles, splits, per_split]
    is_seen = columns <= positions[:, -1:, None] // BLOCK_SIZE
    blocks = batch.block_tables[rows[:, None, None], columns.clamp(max=width - 1)]
    block_starts = torch.zeros(batch.num_blocks + 1, dtype=torch.int32, device=device)  # the last takes the unseen
    block_starts.scatter_(0, blocks.where(is_seen, batch.num_blocks).flatten().long(), columns.flatten() * BLOCK_SIZE)

    def by_query(by_token: Tensor) -> Tensor:
        return by_token[:, None, :, None].expand(-1, splits, -1, group).contiguous().view(-1, size * group)

    counts = is_seen.sum(-1, dtype=torch.int32).view(-1, 1, 1)
    return _Mask(blocks.view(-1, 1, 1, per_split), counts, by_query(first_keys), by_query(positions), block_starts)


@cache
def _compiled(shape: AttentionShape, tile_size: int) -> Callable[..., Tensor]:
    # torch keeps graphs on a function's code. With a copy, those of other shapes do not count to its recompile limit.
    function = FunctionType(_attend_and_merge.__code__.replace(), globals())
    queries, row_bytes = tile_size * shape.heads // shape.kv_heads, shape.head_dim * shape.dtype.itemsize
    block_m = max(16, min(_power_of_two(queries), _QUERY_BYTES // _power_of_two(row_bytes), _PREFILL_QUERIES))
    options = {"BACKEND": "TRITON", "BLOCK_M": block_m, "BLOCK_N": BLOCK_SIZE}
    options |= {"num_warps": 8 if block_m == 128 else 4, "num_stages": 3 if row_bytes <= 512 else 2}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)
    return partial(compiled, tile_size, shape.scale, shape.softcap, options)


def _attend_and_merge(
    tile_size: int,
    scale: float,
    softcap: float | None,
    options: Any,
    queries: Tensor,
    key_pool: Tensor,
    value_pool: Tensor,
    sinks: Tensor | None,
    *mask: Tensor,
) -> Tensor:
    """Takes [tiles, splits, KV heads, queries, d], and returns [tiles × tile size, heads, d]."""
    blocks, num_blocks, first_keys, last_keys, block_starts = mask
    tiles, splits, kv_heads, length, _ = queries.shape

    def mask_mod(split: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        position = block_starts[slot // BLOCK_SIZE] + slot % BLOCK_SIZE
        return (first_keys[split, query] <= position) & (position <= last_keys[split, query])

    def cap(score: Tensor, split: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        return torch.tanh(score / (softcap or 1.0)) * (softcap or 1.0)

    block_mask = BlockMask.from_kv_blocks(
        num_blocks,
        blocks,
        BLOCK_SIZE=(max(_PREFILL_QUERIES, _power_of_two(length)), BLOCK_SIZE),
        mask_mod=mask_mod,
        seq_lengths=(length, key_pool.shape[0]),
        compute_q_blocks=False,
    )
    inputs = queries.flatten(0, 1), key_pool.transpose(0, 1)[None], value_pool.transpose(0, 1)[None]
    results, aux = flex_attention(
        *inputs, cap if softcap else None, block_mask, scale, kernel_options=options, return_aux=AuxRequest(lse=True)
    )
    by_split = tiles, splits, kv_heads, tile_size, -1
    lse = aux.lse.reshape(by_split)  # a split that sees no key has -inf, and a result of 0
    total = lse.logsumexp(1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(kv_heads, 1, -1))
    merged: Tensor = (results.reshape(*by_split, results.shape[-1]) * (lse - total).exp()[..., None]).sum(1)
    return merged.to(queries.dtype).transpose(1, 2).reshape(tiles * tile_size, -1, results.shape[-1])


def flex_attention(*arguments: Any, **options: Any) -> Any:
    if not torch.compiler.is_compiling():  # it would ignore the lists of blocks, and read other requests' keys
        raise FullpipeError("paged attention needs torch.compile, which has been turned off; turn it on again.")
    return torch_flex.flex_attention(*arguments, **options)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
