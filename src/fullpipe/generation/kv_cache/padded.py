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

from fullpipe.generation.kv_cache.tensors import KVCache, slot_mapping
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.sampling import logits_indices
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, MAX_GATHERED_TOKENS, ScheduledBatch, ScheduledRow
from fullpipe.models import compat
from fullpipe.stages.cut import LanguageModelCut

# By stage and slot, each recurrent layer with one request's state.
RecurrentStates = dict[tuple[int, int], dict[int, Any]]


def padded_forwards(
    model: ModelInfo, store: KVCache, states: RecurrentStates, turn: ScheduledBatch
) -> Iterator["PaddedForward"]:
    for decoding, rows in groupby(turn.rows, lambda row: len(row.tokens) == 1 and row.num_computed_tokens > 0):
        for part in _split_decode_rows(rows) if decoding else ((row,) for row in rows):
            yield PaddedForward(model, store, states, turn._replace(rows=part))


def _split_decode_rows(rows: Iterable[ScheduledRow]) -> Iterator[tuple[ScheduledRow, ...]]:
    """Split decoding rows, so that one long row does not pad all the others to its length."""
    batch: list[ScheduledRow] = []
    longest = 0
    for row in rows:
        if (
            batch
            and row.block_tables
            and max(longest, row.num_computed_tokens) * (len(batch) + 1) > MAX_GATHERED_TOKENS
        ):
            yield tuple(batch)
            batch, longest = [], 0
        batch.append(row)
        longest = max(longest, row.num_computed_tokens)
    yield tuple(batch)


class PaddedForward:
    def __init__(self, model: ModelInfo, store: KVCache, states: RecurrentStates, turn: ScheduledBatch) -> None:
        self._model, self._kv_cache, self._states, self._batch, rows = model, store, states, turn, turn.rows
        self.shape, device = (len(rows), len(rows[0].tokens)), model.device
        self.start = max(row.num_computed_tokens for row in rows)  # the column at which it writes
        self.end = self.start + self.shape[1]
        positions = torch.arange(self.end, device=device) - self.start
        positions = positions + torch.tensor([[row.num_computed_tokens] for row in rows], device=device)
        self._every = any(row.logprob_targets for row in rows)
        self._arguments = {"input_ids": torch.tensor([row.tokens for row in rows], device=device), "use_cache": True}
        self._arguments |= {"attention_mask": (positions >= 0).long()} if turn.num_blocks else {}
        self._arguments |= model.accepted_arguments(
            position_ids=positions[:, self.start :], logits_to_keep=int(not self._every)
        )
        self._slot_mappings = [slot_mapping(rows, kind, device) for kind in range(len(turn.num_blocks))]
        self._context_slots = [
            _context_slots(rows, kind, positions.clamp(min=0)) for kind in range(len(turn.num_blocks))
        ]

    def run(self, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """The stage's hidden state, or on the last stage the logits that the rows want."""
        model, rows = self._model, self._batch.rows
        layers = [self._cache_layer(index, id(cut)) for index in range(len(model.cache_layers))]
        output: Tensor = cut.infer(hidden, self._arguments | {model.cache_argument: Cache(layers=layers)})
        for at, row in enumerate(rows if model.cache_spec.recurrent else ()):
            own = partial(_select_row, at)
            self._states[id(cut), row.slot] = {i: _map_states(own, [layers[i]]) for i in model.recurrent_layers}
        if not cut.last:
            return output
        length = self.shape[1]
        wanted = [(at, column - length) for at, row in enumerate(rows) for column in logits_indices(row)]
        logits: Tensor = output[[at for at, _ in wanted], [column for _, column in wanted]]
        return logits

    def write_and_gather(self, index: int, part: int, states: Tensor) -> Tensor:
        """Write a layer's new keys or values, and give all of them."""
        kind = self._model.layer_groups[index]
        by_token = states.movedim(-2, 1).flatten(0, 1)
        pool = self._kv_cache.write((index, part), self._slot_mappings[kind], by_token, self._batch.num_blocks[kind])
        by_row = pool.index_select(0, self._context_slots[kind]).view(len(states), -1, *pool.shape[1:])
        return by_row.movedim(1, -2).contiguous()

    def _cache_layer(self, index: int, stage: int) -> Any:
        blank, rows = self._model.cache_layers[index], self._batch.rows
        if index not in self._model.recurrent_layers:
            layer: Any = _paged_layer_class(DynamicLayer)()
        elif self.start:
            layer = _map_states(torch.cat, [self._states[stage, row.slot][index] for row in rows])
            compat.mark_as_continuing(layer, self.start)  # the model may ask a layer whose block is another stage's
        else:
            layer = object.__new__(_paged_layer_class(type(blank)) if isinstance(blank, DynamicLayer) else type(blank))
            vars(layer).update(copy.deepcopy(vars(blank)))
        if isinstance(layer, _PagedLayer):
            layer.part, layer.index, layer.length, layer.is_sliding = self, index, self.start, False
        return layer


def _context_slots(rows: Sequence[ScheduledRow], kind: int, positions: Tensor) -> Tensor:
    """A page that has left its window is read as any other, and the model's mask hides it."""
    most = max(len(row.block_tables[kind]) for row in rows)
    tables = torch.tensor([row.block_tables[kind] + (0,) * (most - len(row.block_tables[kind])) for row in rows]).clamp(
        min=0
    )
    return (
        tables.to(positions.device).gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE
    ).flatten()


class _PagedLayer:
    """Knows the length even for a block of another rank, since the model may ask any layer for it."""

    part: PaddedForward
    index: int
    length: int
    is_sliding: bool

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (
            self.part.write_and_gather(self.index, 0, key_states),
            self.part.write_and_gather(self.index, 1, value_states),
        )
        self.length, self.is_initialized = self.part.end, True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.part.end, 0


@cache
def _paged_layer_class(kind: type) -> type:
    return type(kind.__name__, (_PagedLayer, kind), {"layer_type": None, "_layer_type": None})


def _select_row(at: int, tensors: list[Tensor]) -> Tensor:
    return tensors[0][at : at + 1].clone()


def _map_states(function: Callable[[list[Tensor]], Tensor], layers: Sequence[Any]) -> Any:
    """A recurrent layer whose states are made from those of `layers`."""

    def mapped(values: list[Any]) -> Any:
        if isinstance(first := values[0], dict):
            return {key: mapped([value[key] for value in values]) for key in first}
        return (function(values) if first.ndim else first.clone()) if isinstance(first, Tensor) else first

    layer = copy.copy(layers[0])
    for name in vars(layer):
        vars(layer)[name] = None if name in ("keys", "values", "part") else mapped([vars(one)[name] for one in layers])
    return layer
