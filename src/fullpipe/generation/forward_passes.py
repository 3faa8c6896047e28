"""The calls of the model that make up a turn."""

from collections.abc import Sequence

from fullpipe.generation.kv_cache.packed import PackedForward
from fullpipe.generation.kv_cache.padded import PaddedForward, RecurrentStates, padded_forwards
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.scheduled_batch import ScheduledBatch

ForwardPass = PackedForward | PaddedForward


def forward_passes(
    model: ModelInfo, store: KVCache, states: RecurrentStates, turn: ScheduledBatch
) -> Sequence[ForwardPass]:
    return (
        [PackedForward(model, store, turn)]
        if model.uses_packed_forward
        else list(padded_forwards(model, store, states, turn))
    )
