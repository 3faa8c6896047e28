"""The calls of the model that compute a scheduled batch."""

from collections.abc import Iterator, Sequence

from fullpipe.generation.graphs import DecodeGraphs, GraphedForward
from fullpipe.generation.kv_cache.packed import PackedForward, PackedInputs
from fullpipe.generation.kv_cache.padded import PaddedForward
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.scheduled_batch import MAX_GATHERED_TOKENS, ScheduledBatch, ScheduledRow

ForwardPass = GraphedForward | PackedForward | PaddedForward


def forward_passes(
    model: ModelInfo, kv_cache: KVCache, batch: ScheduledBatch, graphs: DecodeGraphs | None = None
) -> Sequence[ForwardPass]:
    """Returns the forward passes that compute a batch: a single packed one if the model allows, or else padded ones."""
    if graphs and graphs.accepts(batch):
        return [GraphedForward(graphs, batch)]
    if model.uses_packed_forward:
        return [PackedForward(model, kv_cache, batch, PackedInputs.upload(batch, model.device))]
    return [PaddedForward(model, kv_cache, batch._replace(rows=tuple(rows))) for rows in _padded_groups(batch.rows)]


def _padded_groups(rows: Sequence[ScheduledRow]) -> Iterator[list[ScheduledRow]]:
    """Yields each prefill chunk alone, and decode rows in groups whose padded keys stay within the limit."""
    group: list[ScheduledRow] = []
    longest = 0
    for row in rows:
        is_decode = len(row.tokens) == 1 and row.num_computed_tokens > 0
        padded_keys = max(longest, row.num_computed_tokens) * (len(group) + 1) if row.block_tables else 0
        if group and (not is_decode or padded_keys > MAX_GATHERED_TOKENS):
            yield group
            group, longest = [], 0
        if is_decode:
            group.append(row)
            longest = max(longest, row.num_computed_tokens)
        else:
            yield [row]
    if group:
        yield group
