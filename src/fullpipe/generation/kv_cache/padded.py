"""The padded forward pass, for a model that keeps its own attention or has a recurrent state.

The model gets a transformers `Cache`, whose keys are gathered from the blocks and left-padded so that all rows end in
the same column. Distances between columns are then those between tokens, and the model's own masks hold.

    row 0   . . . a b c | d
    row 1   p q r s t u | v
"""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from fullpipe.generation.kv_cache.tensors import KVCache, slot_mapping
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.sampling import logits_indices
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledBatch, ScheduledRow
from fullpipe.models import compat
from fullpipe.models.devices import upload
from fullpipe.stages.cut import LanguageModelCut


class PaddedForward:
    """One call of the model on a single prefill chunk, or on some decode rows. Each of a rank's stages runs it."""

    def __init__(self, model: ModelInfo, kv_cache: KVCache, batch: ScheduledBatch) -> None:
        self._model, self._kv_cache = model, kv_cache
        self._batch = batch
        rows, device = batch.rows, model.device
        self.shape = (len(rows), len(rows[0].tokens))
        self.start = max(row.num_computed_tokens for row in rows)  # the column of the first new token
        self.end = self.start + self.shape[1]
        positions = torch.arange(self.end, device=device) - self.start
        positions = positions + upload([[row.num_computed_tokens] for row in rows], device)
        kept = 0 if any(row.logprob_targets for row in rows) else 1  # 0 keeps all logits
        self._arguments = {"input_ids": upload([row.tokens for row in rows], device), "use_cache": True}
        self._arguments |= {"attention_mask": (positions >= 0).long()} if batch.num_blocks else {}
        self._arguments |= model.accepted_arguments(position_ids=positions[:, self.start :], logits_to_keep=kept)
        groups = range(len(batch.num_blocks))
        self._slot_mappings = [slot_mapping(rows, group, device) for group in groups]
        self._context_slots = [_context_slots(rows, group, positions.clamp(min=0)) for group in groups]

    def run(self, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """Runs one stage. Returns its hidden states, or on the last stage the logits that the sampler needs."""
        model, rows = self._model, self._batch.rows
        layers = [self._cache_layer(index, id(cut)) for index in range(len(model.cache_layers))]
        output: Tensor = cut.infer(hidden, self._arguments | {model.cache_argument: Cache(layers=layers)})
        for at, row in enumerate(rows if model.cache_spec.recurrent else ()):
            self._kv_cache.recurrent_states[id(cut), row.slot] = {
                index: _map_states(partial(_select_row, at), [layers[index]]) for index in model.recurrent_layers
            }
        if not cut.last:
            return output
        wanted = [(at, column - self.shape[1]) for at, row in enumerate(rows) for column in logits_indices(row)]
        indices = upload(torch.tensor(wanted, dtype=torch.int64).view(-1, 2), model.device)
        return output[indices[:, 0], indices[:, 1]]

    def write_and_gather(self, layer: int, name: str, states: Tensor) -> Tensor:
        """Writes a layer's new keys or values to the KV cache, and returns those of the whole padded context."""
        group = self._model.layer_groups[layer]
        by_token = states.movedim(-2, 1).flatten(0, 1)
        pool = self._kv_cache.write((layer, name), self._slot_mappings[group], by_token, self._batch.num_blocks[group])
        by_row = pool.index_select(0, self._context_slots[group]).view(len(states), -1, *pool.shape[1:])
        return by_row.movedim(1, -2).contiguous()

    def _cache_layer(self, index: int, stage: int) -> Any:
        """Returns one layer of the transformers `Cache` for this call, with the rows' recurrent states if any."""
        empty = self._model.cache_layers[index]
        if index not in self._model.recurrent_layers:
            layer: Any = _paged_layer_class(DynamicLayer)()
        elif self.start:
            states = self._kv_cache.recurrent_states
            layer = _map_states(torch.cat, [states[stage, row.slot][index] for row in self._batch.rows])
            compat.mark_as_continuing(layer, self.start)  # the model may ask a layer that lies in another stage
        else:
            layer = object.__new__(_paged_layer_class(type(empty)) if isinstance(empty, DynamicLayer) else type(empty))
            vars(layer).update(copy.deepcopy(vars(empty)))
        if isinstance(layer, _PagedLayer):
            layer.forward_pass, layer.index = self, index
            layer.length, layer.is_sliding = self.start, False
        return layer


def _context_slots(rows: Sequence[ScheduledRow], group: int, positions: Tensor) -> Tensor:
    """Returns the pool index of each position. A block outside the window reads as block 0, which the model masks."""
    width = max(len(row.block_tables[group]) for row in rows)
    tables = torch.tensor([row.block_tables[group] + (0,) * (width - len(row.block_tables[group])) for row in rows])
    blocks = upload(tables.clamp(min=0), positions.device).gather(1, positions // BLOCK_SIZE)
    return (blocks * BLOCK_SIZE + positions % BLOCK_SIZE).flatten()


class _PagedLayer:
    """A mixin that makes a transformers cache layer keep its keys and values in the paged KV cache."""

    forward_pass: PaddedForward
    index: int
    length: int  # known even for a layer on another rank, since the model may ask any layer for it
    is_sliding: bool

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Caches the new keys and values, and returns those of the whole context."""
        self.keys = self.forward_pass.write_and_gather(self.index, "key", key_states)
        self.values = self.forward_pass.write_and_gather(self.index, "value", value_states)
        self.length, self.is_initialized = self.forward_pass.end, True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.forward_pass.end, 0


@cache
def _paged_layer_class(base: type) -> type:
    """Returns a subclass of a transformers cache layer that uses the paged KV cache."""
    return compat.unregistered_cache_layer_class(base.__name__, (_PagedLayer, base))


def _select_row(row: int, tensors: list[Tensor]) -> Tensor:
    return tensors[0][row : row + 1].clone()


def _map_states(function: Callable[[list[Tensor]], Tensor], layers: Sequence[Any]) -> Any:
    """Returns a recurrent cache layer in which each state is `function` of that state in all of `layers`."""

    def mapped(values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, dict):
            return {key: mapped([value[key] for value in values]) for key in first}
        return (function(values) if first.ndim else first.clone()) if isinstance(first, Tensor) else first

    result = copy.copy(layers[0])
    for name in vars(result):
        is_transient = name in ("keys", "values", "forward_pass")
        vars(result)[name] = None if is_transient else mapped([vars(layer)[name] for layer in layers])
    return result
