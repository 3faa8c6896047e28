"""The packed forward pass: all of a batch's tokens in one row without padding, with fullpipe's paged attention."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.generation.kv_cache.tensors import KVCache, slot_mapping
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.sampling import logits_indices
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, MAX_GATHERED_TOKENS, ScheduledBatch, ScheduledRow
from fullpipe.stages.cut import LanguageModelCut

_MAX_PADDING = 1.25  # rows share an attention call while padding multiplies their keys by at most this
_CPU_GATHERED_TOKENS = 2048  # tokens whose keys and values a CPU gathers at once, so that they stay in its cache


class _AttentionGroup(NamedTuple):
    """Adjacent rows with equally many new tokens, which share one attention call."""

    tokens: slice  # of the packed row
    blocks: Tensor  # the rows' block tables, padded to one length and concatenated
    mask: Tensor  # [rows, 1, query heads per KV head × tokens, keys]


class PackedForward:
    """One call of the model on all of a batch's rows, concatenated. Each of a rank's stages runs it."""

    def __init__(self, model: ModelInfo, kv_cache: KVCache, batch: ScheduledBatch) -> None:
        self._model, self._kv_cache = model, kv_cache
        self._batch = batch
        rows, device = batch.rows, model.device
        starts = list(accumulate((len(row.tokens) for row in rows), initial=0))
        self.shape = (1, starts[-1])
        wanted = [start + at for row, start in zip(rows, starts, strict=False) for at in logits_indices(row)]
        self._logits_indices = torch.tensor(wanted or [0], device=device)
        self._arguments = {
            "input_ids": torch.tensor([[token for row in rows for token in row.tokens]], device=device),
            "position_ids": torch.tensor([[position for row in rows for position in row.positions]], device=device),
            "use_cache": False,
        } | model.accepted_arguments(logits_to_keep=self._logits_indices)
        self._slot_mappings = [slot_mapping(rows, group, device) for group in range(len(batch.num_blocks))]
        self._groups: dict[Any, list[_AttentionGroup]] = {}  # shared by the layers that attend alike
        self._calls: Counter[int] = Counter()  # a module that is called twice gets two pools

    def run(self, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """Runs one stage. Returns its hidden states, or on the last stage the logits that the sampler needs."""
        output: Tensor = cut.infer(hidden, self._arguments, self._attend)
        if not cut.last:
            return output
        return output[0] if "logits_to_keep" in self._arguments else output[0, self._logits_indices]

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        """Writes a layer's new keys and values to the KV cache, and returns its attention over the cached ones."""
        group = self._model.cache_group_of(module)
        cached_window = self._model.cache_spec.windows[group]
        if cached_window and (not window or window > cached_window):
            raise FullpipeError("its attention reads beyond the window of its cache")
        self._calls[id(module)] += 1
        layer = (id(module), self._calls[id(module)])
        slots, num_blocks = self._slot_mappings[group], self._batch.num_blocks[group]
        key_pool = self._kv_cache.write((layer, "key"), slots, key[0].transpose(0, 1), num_blocks)
        value_pool = self._kv_cache.write((layer, "value"), slots, value[0].transpose(0, 1), num_blocks)
        _, heads, _, head_dim = query.shape
        kv_heads = key.shape[1]
        kind = (group, window, heads // kv_heads, query.dtype)
        if kind not in self._groups:
            self._groups[kind] = list(self._attention_groups(*kind))
        by_token, results = query[0].transpose(0, 1), []
        for tokens, blocks, mask in self._groups[kind]:
            rows = len(mask)
            keys, values = _gather_blocks(key_pool, blocks, rows), _gather_blocks(value_pool, blocks, rows)
            # The query heads that share a KV head are treated as more queries, so that no key is repeated.
            queries = by_token[tokens].view(rows, -1, heads, head_dim).transpose(1, 2)
            result = _attention(queries.reshape(rows, kv_heads, -1, head_dim), keys, values, mask, **options)
            results.append(result.reshape(rows, heads, -1, value.shape[-1]).transpose(1, 2).flatten(0, 1))
        return torch.cat(results)[None]

    def _attention_groups(
        self, cache_group: int, window: int | None, queries_per_kv: int, dtype: torch.dtype
    ) -> Iterator[_AttentionGroup]:
        """Yields the batch's rows in groups of similar length, each with its block tables and its causal mask."""
        device, done = self._model.device, 0
        max_keys = _CPU_GATHERED_TOKENS if device.type == "cpu" else MAX_GATHERED_TOKENS
        for rows in _group_similar_rows(self._batch.rows, window, max_keys):
            firsts = [(row, _first_block_in_window(row, window)) for row in rows]
            tables = [row.block_tables[cache_group][first:] for row, first in firsts]
            width, length = max(map(len, tables)), len(rows[0].tokens)
            blocks = [block for table in tables for block in table + table[:1] * (width - len(table))]
            starts = torch.tensor([row.num_computed_tokens - first * BLOCK_SIZE for row, first in firsts])
            queries = (starts[:, None] + torch.arange(length)).repeat(1, queries_per_kv).to(device)
            distance = queries[:, None, :, None] - torch.arange(width * BLOCK_SIZE, device=device)
            masked = (distance < 0) | (distance >= window) if window else distance < 0
            mask = torch.zeros(masked.shape, dtype=dtype, device=device).masked_fill_(masked, -torch.inf)
            yield _AttentionGroup(slice(done, done + len(rows) * length), torch.tensor(blocks, device=device), mask)
            done += len(rows) * length


def _gather_blocks(pool: Tensor, blocks: Tensor, rows: int) -> Tensor:
    """Returns the keys or values in `blocks`, as [rows, KV heads, tokens, head size]."""
    gathered = pool.view(-1, BLOCK_SIZE, *pool.shape[1:]).index_select(0, blocks)
    return gathered.view(rows, -1, *pool.shape[1:]).transpose(1, 2)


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
