"""A turn for a model that keeps its own attention, or has a recurrent state: through transformers' `Cache`.

Each piece of a prompt runs alone, and rows that bring one token run together. Their keys are read from the pages so
that all rows end in the same column. Distances between columns are then those between tokens, and its masks hold.

    row 0   . . . a b c | d
    row 1   p q r s t u | v
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from fullpipe.generation.cache.store import Store, new_places
from fullpipe.generation.model import Model
from fullpipe.generation.sampling import wanted_logits
from fullpipe.generation.turn import GATHERED_TOKENS, PAGE, Row, Turn
from fullpipe.models import compat
from fullpipe.stages.cut import LanguageModelCut

# By stage and slot, each recurrent layer with one request's state.
States = dict[tuple[int, int], dict[int, Any]]


def padded_parts(model: Model, store: Store, states: States, turn: Turn) -> Iterator["Padded"]:
    for decoding, rows in groupby(turn.rows, lambda row: len(row.tokens) == 1 and row.cached > 0):
        for part in _batches(rows) if decoding else ((row,) for row in rows):
            yield Padded(model, store, states, turn._replace(rows=part))


def _batches(rows: Iterable[Row]) -> Iterator[tuple[Row, ...]]:
    """Split decoding rows, so that one long row does not pad all the others to its length."""
    batch: list[Row] = []
    longest = 0
    for row in rows:
        if batch and row.pages and max(longest, row.cached) * (len(batch) + 1) > GATHERED_TOKENS:
            yield tuple(batch)
            batch, longest = [], 0
        batch.append(row)
        longest = max(longest, row.cached)
    yield tuple(batch)


class Padded:
    def __init__(self, model: Model, store: Store, states: States, turn: Turn) -> None:
        self._model, self._store, self._states, self._turn, rows = model, store, states, turn, turn.rows
        self.shape, device = (len(rows), len(rows[0].tokens)), model.device
        self.start = max(row.cached for row in rows)  # the column at which it writes
        self.end = self.start + self.shape[1]
        positions = torch.arange(self.end, device=device) - self.start
        positions = positions + torch.tensor([[row.cached] for row in rows], device=device)
        self._every = any(row.targets for row in rows)
        self._arguments = {"input_ids": torch.tensor([row.tokens for row in rows], device=device), "use_cache": True}
        self._arguments |= {"attention_mask": (positions >= 0).long()} if turn.pages else {}
        self._arguments |= model.optional(position_ids=positions[:, self.start :], logits_to_keep=int(not self._every))
        self._new = [new_places(rows, kind, device) for kind in range(len(turn.pages))]
        self._all = [_places(rows, kind, positions.clamp(min=0)) for kind in range(len(turn.pages))]

    def run(self, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """The stage's hidden state, or on the last stage the logits that the rows want."""
        model, rows = self._model, self._turn.rows
        layers = [self._layer(index, id(cut)) for index in range(len(model.layers))]
        output: Tensor = cut.infer(hidden, self._arguments | {model.cache_name: Cache(layers=layers)})
        for at, row in enumerate(rows if model.needs.recurrent else ()):
            own = partial(_one_row, at)
            self._states[id(cut), row.slot] = {i: _mapped(own, [layers[i]]) for i in model.recurrent_layers}
        if not cut.last:
            return output
        length = self.shape[1]
        wanted = [(at, column - length) for at, row in enumerate(rows) for column in wanted_logits(row)]
        logits: Tensor = output[[at for at, _ in wanted], [column for _, column in wanted]]
        return logits

    def exchange(self, index: int, part: int, states: Tensor) -> Tensor:
        """Write a layer's new keys or values, and give all of them."""
        kind = self._model.kinds[index]
        by_token = states.movedim(-2, 1).flatten(0, 1)
        pool = self._store.write((index, part), self._new[kind], by_token, self._turn.pages[kind])
        by_row = pool.index_select(0, self._all[kind]).view(len(states), -1, *pool.shape[1:])
        return by_row.movedim(1, -2).contiguous()

    def _layer(self, index: int, stage: int) -> Any:
        blank, rows = self._model.layers[index], self._turn.rows
        if index not in self._model.recurrent_layers:
            layer: Any = _paging(DynamicLayer)()
        elif self.start:
            layer = _mapped(torch.cat, [self._states[stage, row.slot][index] for row in rows])
            compat.mark_as_continuing(layer, self.start)  # the model may ask a layer whose block is another stage's
        else:
            layer = object.__new__(_paging(type(blank)) if isinstance(blank, DynamicLayer) else type(blank))
            vars(layer).update(copy.deepcopy(vars(blank)))
        if isinstance(layer, _Paging):
            layer.part, layer.index, layer.length, layer.is_sliding = self, index, self.start, False
        return layer


def _places(rows: Sequence[Row], kind: int, positions: Tensor) -> Tensor:
    """A page that has left its window is read as any other, and the model's mask hides it."""
    most = max(len(row.pages[kind]) for row in rows)
    tables = torch.tensor([row.pages[kind] + (0,) * (most - len(row.pages[kind])) for row in rows]).clamp(min=0)
    return (tables.to(positions.device).gather(1, positions // PAGE) * PAGE + positions % PAGE).flatten()


class _Paging:
    """Knows the length even for a block of another rank, since the model may ask any layer for it."""

    part: Padded
    index: int
    length: int
    is_sliding: bool

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (
            self.part.exchange(self.index, 0, key_states),
            self.part.exchange(self.index, 1, value_states),
        )
        self.length, self.is_initialized = self.part.end, True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.part.end, 0


@cache
def _paging(kind: type) -> type:
    return type(kind.__name__, (_Paging, kind), {"layer_type": None, "_layer_type": None})


def _one_row(at: int, tensors: list[Tensor]) -> Tensor:
    return tensors[0][at : at + 1].clone()


def _mapped(function: Callable[[list[Tensor]], Tensor], layers: Sequence[Any]) -> Any:
    """A recurrent layer whose states are made from those of `layers`."""

    def mapped(values: list[Any]) -> Any:
        if isinstance(first := values[0], dict):
            return {key: mapped([value[key] for value in values]) for key in first}
        return (function(values) if first.ndim else first.clone()) if isinstance(first, Tensor) else first

    layer = copy.copy(layers[0])
    for name in vars(layer):
        vars(layer)[name] = None if name in ("keys", "values", "part") else mapped([vars(one)[name] for one in layers])
    return layer
