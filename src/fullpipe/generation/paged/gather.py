"""The plain path: a row's keys and values are gathered from their blocks, and go to SDPA with a mask."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.generation.paged.arguments import Attend, AttentionShape
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, MAX_GATHERED_TOKENS, ScheduledRow
from fullpipe.models.devices import upload

_MAX_PADDING = 1.25  # rows share an attention call while padding multiplies their keys by at most this
_CPU_GATHERED_TOKENS = 2048  # tokens whose keys and values a CPU gathers at once, so that they stay in its cache


class _AttentionGroup(NamedTuple):
    """Adjacent rows with equally many new tokens, which share one attention call."""

    tokens: slice  # of the packed row
    blocks: Tensor | slice  # the rows' block tables, padded to one length and concatenated, or the tokens of a run
    mask: Tensor  # [rows, 1, query heads per KV head × tokens, keys]


def plan(
    shape: AttentionShape, rows: Sequence[ScheduledRow], cache_group: int, window: int | None, device: torch.device
) -> Attend:
    """Returns the attention of these rows, with the masks that like layers share."""
    groups = list(_attention_groups(shape, rows, cache_group, window, device))

    def attend(query: Tensor, key_pool: Tensor, value_pool: Tensor, sinks: Tensor | None) -> Tensor:
        results = []
        for tokens, blocks, mask in groups:
            count = len(mask)
            keys, values = _gather_blocks(key_pool, blocks, count), _gather_blocks(value_pool, blocks, count)
            # The query heads that share a KV head are treated as more queries, so that no key is repeated.
            queries = query[tokens].view(count, -1, shape.heads, shape.head_dim).transpose(1, 2)
            queries = queries.reshape(count, shape.kv_heads, -1, shape.head_dim)
            result = _attention(queries, keys, values, mask, shape.scale, shape.softcap, sinks)
            results.append(result.reshape(count, shape.heads, -1, shape.value_dim).transpose(1, 2).flatten(0, 1))
        return torch.cat(results) if len(results) > 1 else results[0].contiguous()

    return attend


def _attention_groups(
    shape: AttentionShape, all_rows: Sequence[ScheduledRow], cache_group: int, window: int | None, device: torch.device
) -> Iterator[_AttentionGroup]:
    """Yields the rows in groups of similar length, each with its block tables and its causal mask."""
    done, max_keys = 0, _CPU_GATHERED_TOKENS if device.type == "cpu" else MAX_GATHERED_TOKENS
    for rows in _group_similar_rows(all_rows, window, max_keys):
        firsts = [(row, _first_block_in_window(row, window)) for row in rows]
        tables = [row.block_tables[cache_group][first:] for row, first in firsts]
        width, length = max(map(len, tables)), len(rows[0].tokens)
        blocks = [block for table in tables for block in table + table[:1] * (width - len(table))]
        starts = torch.tensor([row.num_computed_tokens - first * BLOCK_SIZE for row, first in firsts])
        queries = upload((starts[:, None] + torch.arange(length)).repeat(1, shape.heads // shape.kv_heads), device)
        distance = queries[:, None, :, None] - torch.arange(width * BLOCK_SIZE, device=device)
        masked = (distance < 0) | (distance >= window) if window else distance < 0
        mask = torch.zeros(masked.shape, dtype=shape.dtype, device=device).masked_fill_(masked, -torch.inf)
        yield _AttentionGroup(slice(done, done + len(rows) * length), _as_run(blocks) or upload(blocks, device), mask)
        done += len(rows) * length


def _as_run(blocks: list[int]) -> slice | None:
    """Returns the blocks' tokens in a pool if they are adjacent, as a lone request's are, and so need no copy."""
    first, stop = blocks[0], blocks[0] + len(blocks)
    return slice(first * BLOCK_SIZE, stop * BLOCK_SIZE) if blocks == list(range(first, stop)) else None


def _gather_blocks(pool: Tensor, blocks: Tensor | slice, rows: int) -> Tensor:
    """Returns the keys or values in `blocks`, as [rows, KV heads, tokens, head size]."""
    head = pool.shape[1:]
    gathered = pool[blocks] if isinstance(blocks, slice) else pool.view(-1, BLOCK_SIZE, *head).index_select(0, blocks)
    return gathered.view(rows, -1, *head).transpose(1, 2)


def _first_block_in_window(row: ScheduledRow, window: int | None) -> int:
    return max(0, row.num_computed_tokens - window + 1) // BLOCK_SIZE if window else 0


def _group_similar_rows(rows: Sequence[ScheduledRow], window: int | None, limit: int) -> Iterator[list[ScheduledRow]]:
    """Yields runs of rows with equally many new tokens, whose keys need little padding and come to at most `limit`."""
    for _, run in groupby(rows, lambda row: len(row.tokens)):
        group: list[ScheduledRow] = []
        sizes: list[int] = []
        for row in run:
            size = row.positions.stop + BLOCK_SIZE - _first_block_in_window(row, window) * BLOCK_SIZE
            padded = max(size, *sizes, 0) * (len(sizes) + 1)
            if group and (padded > _MAX_PADDING * (sum(sizes) + size) or padded > limit):
                yield group
                group, sizes = [], []
            group.append(row)
            sizes.append(size)
        yield group


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Returns masked attention: by SDPA, or written out if there is a soft cap or there are attention sinks."""
    if softcap is None and sinks is None:
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = (query @ key.mT).float() * scale
    scores = (scores if softcap is None else (scores / softcap).tanh() * softcap) + mask
    if sinks is not None:
        kv_heads = key.shape[1]
        per_query = sinks.float().view(kv_heads, -1).repeat_interleave(scores.shape[2] * kv_heads // len(sinks), 1)
        scores = torch.cat([scores, per_query[None, :, :, None].expand(len(scores), -1, -1, -1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
