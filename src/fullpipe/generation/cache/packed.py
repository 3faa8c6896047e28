"""All of a turn's tokens as one row with no padding, through fullpipe's attention on the pages."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.generation.cache.store import Store, new_places
from fullpipe.generation.model import Model
from fullpipe.generation.sampling import wanted_logits
from fullpipe.generation.turn import GATHERED_TOKENS, PAGE, Row, Turn
from fullpipe.stages.cut import LanguageModelCut

_PADDING = 1.25  # rows attend together while padding makes their keys at most this many more
_ON_A_CPU = 2048  # tokens whose keys and values are read at once there, so that they stay in its cache


class _Bunch(NamedTuple):
    """Neighbouring rows that bring equally many tokens."""

    tokens: slice
    pages: Tensor
    mask: Tensor  # [rows, 1, groups of heads × tokens, keys]


class Packed:
    def __init__(self, model: Model, store: Store, turn: Turn) -> None:
        self._model, self._store, self._turn, rows = model, store, turn, turn.rows
        self._starts = list(accumulate((len(row.tokens) for row in rows), initial=0))
        self.shape, device = (1, self._starts[-1]), model.device
        wanted = [start + at for row, start in zip(rows, self._starts, strict=False) for at in wanted_logits(row)]
        self._wanted = torch.tensor(wanted or [0], device=device)
        positions = [at for row in rows for at in range(row.cached, row.cached + len(row.tokens))]
        self._arguments = {
            "input_ids": torch.tensor([[token for row in rows for token in row.tokens]], device=device),
            "position_ids": torch.tensor([positions], device=device),
            "use_cache": False,
        } | model.optional(logits_to_keep=self._wanted)
        self._places = [new_places(rows, kind, device) for kind in range(len(turn.pages))]
        self._bunches: dict[Any, list[_Bunch]] = {}
        self._calls: Counter[int] = Counter()

    def run(self, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """The stage's hidden state, or on the last stage the logits that the rows want."""
        output: Tensor = cut.infer(hidden, self._arguments, self._attend)
        if not cut.last:
            return output
        return output[0] if "logits_to_keep" in self._arguments else output[0, self._wanted]

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        kind, turn = self._model.kind_of(module), self._turn
        if (kept := self._model.needs.windows[kind]) and (window or kept + 1) > kept:
            raise FullpipeError("its attention reads beyond the window of its cache")
        self._calls[id(module)] += 1
        name, (_, heads, _, width), key_heads = (id(module), self._calls[id(module)]), query.shape, key.shape[1]
        pools = [
            self._store.write((name, part), self._places[kind], states[0].transpose(0, 1), turn.pages[kind])
            for part, states in enumerate((key, value))
        ]
        if (form := (kind, window, heads // key_heads, query.dtype)) not in self._bunches:
            self._bunches[form] = list(self._bunch(*form))
        by_token, results = query[0].transpose(0, 1), []
        for tokens, pages, mask in self._bunches[form]:
            rows = len(mask)
            keys, values = (
                pool.view(-1, PAGE, *pool.shape[1:])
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

    def _bunch(self, kind: int, window: int | None, groups: int, dtype: torch.dtype) -> Iterator[_Bunch]:
        device, done = self._model.device, 0
        for rows in _alike(self._turn.rows, window, _ON_A_CPU if device.type == "cpu" else GATHERED_TOKENS):
            firsts = [_first_page(row, window) for row in rows]
            tables = [row.pages[kind][first:] for row, first in zip(rows, firsts, strict=True)]
            most, length = max(map(len, tables)), len(rows[0].tokens)
            pages = torch.tensor([page for own in tables for page in own + own[:1] * (most - len(own))], device=device)
            starts = torch.tensor([row.cached - first * PAGE for row, first in zip(rows, firsts, strict=True)])
            queries = (starts[:, None] + torch.arange(length)).repeat(1, groups).to(device)
            behind = queries[:, None, :, None] - torch.arange(most * PAGE, device=device)
            hidden = (behind < 0) | (behind >= window) if window else behind < 0
            mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
            yield _Bunch(slice(done, done := done + len(rows) * length), pages, mask)


def _first_page(row: Row, window: int | None) -> int:
    return max(0, row.cached - window + 1) // PAGE if window else 0


def _alike(rows: Sequence[Row], window: int | None, most: int) -> Iterator[list[Row]]:
    for _, run in groupby(rows, lambda row: len(row.tokens)):
        bunch: list[Row] = []
        sizes: list[int] = []
        for row in run:
            size = row.cached + len(row.tokens) + PAGE - _first_page(row, window) * PAGE
            padded = max(size, *sizes, 0) * (len(sizes) + 1)
            if bunch and (padded > _PADDING * (sum(sizes) + size) or padded > most):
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
