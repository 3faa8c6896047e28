"""All of a turn's tokens as one row with no padding, through fullpipe's attention on the pages."""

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

_MAX_PADDING = 1.25  # rows attend together while padding makes their keys at most this many more
_CPU_GATHERED_TOKENS = 2048  # tokens whose keys and values are read at once there, so that they stay in its cache


class _AttentionGroup(NamedTuple):
    """Neighbouring rows that bring equally many tokens."""

    tokens: slice
    blocks: Tensor
    mask: Tensor  # [rows, 1, groups of heads × tokens, keys]


class PackedForward:
    def __init__(self, model: ModelInfo, store: KVCache, turn: ScheduledBatch) -> None:
        self._model, self._kv_cache, self._batch, rows = model, store, turn, turn.rows
        self._starts = list(accumulate((len(row.tokens) for row in rows), initial=0))
        self.shape, device = (1, self._starts[-1]), model.device
        wanted = [start + at for row, start in zip(rows, self._starts, strict=False) for at in logits_indices(row)]
        self._logits_indices = torch.tensor(wanted or [0], device=device)
        positions = [
            at for row in rows for at in range(row.num_computed_tokens, row.num_computed_tokens + len(row.tokens))
        ]
        self._arguments = {
            "input_ids": torch.tensor([[token for row in rows for token in row.tokens]], device=device),
            "position_ids": torch.tensor([positions], device=device),
            "use_cache": False,
        } | model.accepted_arguments(logits_to_keep=self._logits_indices)
        self._slot_mappings = [slot_mapping(rows, kind, device) for kind in range(len(turn.num_blocks))]
        self._groups: dict[Any, list[_AttentionGroup]] = {}
        self._calls: Counter[int] = Counter()

    def run(self, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """The stage's hidden state, or on the last stage the logits that the rows want."""
        output: Tensor = cut.infer(hidden, self._arguments, self._attend)
        if not cut.last:
            return output
        return output[0] if "logits_to_keep" in self._arguments else output[0, self._logits_indices]

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        kind, turn = self._model.cache_group_of(module), self._batch
        if (kept := self._model.cache_spec.windows[kind]) and (window or kept + 1) > kept:
            raise FullpipeError("its attention reads beyond the window of its cache")
        self._calls[id(module)] += 1
        name, (_, heads, _, width), key_heads = (id(module), self._calls[id(module)]), query.shape, key.shape[1]
        pools = [
            self._kv_cache.write(
                (name, part), self._slot_mappings[kind], states[0].transpose(0, 1), turn.num_blocks[kind]
            )
            for part, states in enumerate((key, value))
        ]
        if (form := (kind, window, heads // key_heads, query.dtype)) not in self._groups:
            self._groups[form] = list(self._attention_groups(*form))
        by_token, results = query[0].transpose(0, 1), []
        for tokens, pages, mask in self._groups[form]:
            rows = len(mask)
            keys, values = (
                pool.view(-1, BLOCK_SIZE, *pool.shape[1:])
                .index_select(0, pages)
                .view(rows, -1, *pool.shape[1:])
                .transpose(1, 2)
                for pool in pools
            )
            # The heads that share a key head stand as more queries, so that no key is repeated.
            queries = by_token[tokens].view(rows, -1, heads, width).transpose(1, 2).reshape(rows, key_heads, -1, width)
            result = _attention(queries, keys, values, mask, **options)
            results.append(result.reshape(rows, heads, -1, value.shape[-1]).transpose(1, 2).flatten(0, 1))
        return torch.cat(results)[None]

    def _attention_groups(
        self, kind: int, window: int | None, groups: int, dtype: torch.dtype
    ) -> Iterator[_AttentionGroup]:
        device, done = self._model.device, 0
        for rows in _group_similar_rows(
            self._batch.rows, window, _CPU_GATHERED_TOKENS if device.type == "cpu" else MAX_GATHERED_TOKENS
        ):
            firsts = [_first_block_in_window(row, window) for row in rows]
            tables = [row.block_tables[kind][first:] for row, first in zip(rows, firsts, strict=True)]
            most, length = max(map(len, tables)), len(rows[0].tokens)
            pages = torch.tensor([page for own in tables for page in own + own[:1] * (most - len(own))], device=device)
            starts = torch.tensor(
                [row.num_computed_tokens - first * BLOCK_SIZE for row, first in zip(rows, firsts, strict=True)]
            )
            queries = (starts[:, None] + torch.arange(length)).repeat(1, groups).to(device)
            behind = queries[:, None, :, None] - torch.arange(most * BLOCK_SIZE, device=device)
            hidden = (behind < 0) | (behind >= window) if window else behind < 0
            mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
            yield _AttentionGroup(slice(done, done := done + len(rows) * length), pages, mask)


def _first_block_in_window(row: ScheduledRow, window: int | None) -> int:
    return max(0, row.num_computed_tokens - window + 1) // BLOCK_SIZE if window else 0


def _group_similar_rows(rows: Sequence[ScheduledRow], window: int | None, most: int) -> Iterator[list[ScheduledRow]]:
    for _, run in groupby(rows, lambda row: len(row.tokens)):
        bunch: list[ScheduledRow] = []
        sizes: list[int] = []
        for row in run:
            size = (
                row.num_computed_tokens
                + len(row.tokens)
                + BLOCK_SIZE
                - _first_block_in_window(row, window) * BLOCK_SIZE
            )
            padded = max(size, *sizes, 0) * (len(sizes) + 1)
            if bunch and (padded > _MAX_PADDING * (sum(sizes) + size) or padded > most):
                yield bunch
                bunch, sizes = [], []
            bunch.append(row)
            sizes.append(size)
        yield bunch


def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if softcap is None and sinks is None:
        return nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = (queries @ keys.mT).float() * scale
    scores = (scores if softcap is None else (scores / softcap).tanh() * softcap) + mask
    if sinks is not None:
        per_query = (
            sinks.float().view(keys.shape[1], -1).repeat_interleave(scores.shape[2] * keys.shape[1] // len(sinks), 1)
        )
        scores = torch.cat([scores, per_query[None, :, :, None].expand(len(scores), -1, -1, -1)], -1)
    return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values
