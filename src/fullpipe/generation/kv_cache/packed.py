"""The packed forward pass: all of a batch's tokens in one row without padding, with fullpipe's paged attention."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.paged import gather
from fullpipe.generation.paged.arguments import Attend, AttentionShape, PagedBatch, pack_rows
from fullpipe.generation.sampling import logits_indices
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledBatch
from fullpipe.models.devices import upload
from fullpipe.stages.cut import LanguageModelCut


class PackedInputs(NamedTuple):
    """A batch on the device. The first two are laid out as `pack_rows` returns them."""

    tokens: Tensor
    block_tables: Tensor
    logits_indices: Tensor

    @classmethod
    def upload(cls, batch: ScheduledBatch, device: torch.device) -> "PackedInputs":
        starts = accumulate((len(row.tokens) for row in batch.rows), initial=0)
        wanted = [start + at for row, start in zip(batch.rows, starts, strict=False) for at in logits_indices(row)]
        tokens, tables = (upload(torch.from_numpy(each), device) for each in pack_rows(batch.rows))
        return cls(tokens, tables, upload(wanted or [0], device))


class PackedForward:
    """One call of the model on all of a batch's rows, concatenated. Each of a rank's stages runs it.

    With paged kernels it reads only the rows' lengths and the pools' sizes from `batch`, and all else from `inputs`.
    """

    def __init__(self, model: ModelInfo, kv_cache: KVCache, batch: ScheduledBatch, inputs: PackedInputs) -> None:
        self._model, self._kv_cache = model, kv_cache
        self._batch, self._inputs = batch, inputs
        ids, self._positions, *self._slot_mappings = inputs.tokens
        self.shape = (1, len(ids))
        self._arguments = {"input_ids": ids[None], "position_ids": self._positions[None], "use_cache": False}
        self._arguments |= model.accepted_arguments(logits_to_keep=inputs.logits_indices)
        self._plans: dict[tuple[AttentionShape, int, int | None], Attend] = {}  # shared by the layers that attend alike
        self._calls: Counter[int] = Counter()  # a module that is called twice gets two pools

    def run(self, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """Runs one stage. Returns its hidden states, or on the last stage the logits that the sampler needs."""
        with cut.context.override(decoding=self._model.is_fused):
            output: Tensor = cut.infer(hidden, self._arguments, self._attend)
        if not cut.last:
            return output
        return output[0] if "logits_to_keep" in self._arguments else output[0, self._inputs.logits_indices]

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Writes a layer's new keys and values to the KV cache, and returns its attention over the cached ones."""
        spec, group = self._model.cache_spec, self._model.cache_group_of(module)
        if (cached_window := spec.windows[group]) and (not window or window > cached_window):
            raise FullpipeError("its attention reads beyond the window of its cache")
        if query.is_cuda:  # under autocast, the rotary embedding leaves queries and keys in fp32
            query, key = query.to(value.dtype), key.to(value.dtype)
        self._calls[id(module)] += 1
        layer = (id(module), self._calls[id(module)])
        slots, num_blocks = self._slot_mappings[group], self._batch.num_blocks[group] + spec.spare_blocks
        key_pool = self._kv_cache.write((layer, "key"), slots, key[0].transpose(0, 1), num_blocks)
        value_pool = self._kv_cache.write((layer, "value"), slots, value[0].transpose(0, 1), num_blocks)
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        kind = AttentionShape(*sizes, query.dtype, float(scale), softcap, sinks is not None), group, window
        if kind not in self._plans:
            self._plans[kind] = self._plan(*kind, key_pool)
        return self._plans[kind](query[0].transpose(0, 1), key_pool, value_pool, sinks)[None]

    def _plan(self, shape: AttentionShape, group: int, window: int | None, pool: Tensor) -> Attend:
        model, rows = self._model, self._batch.rows
        if not (kernel := model.kernel_for(shape)):
            if pool.is_cuda and torch.cuda.is_current_stream_capturing():  # each replay would gather for these rows
                raise FullpipeError(f"attention with {shape} did not occur in the first call, so it has no kernel")
            return gather.plan(shape, rows, group, window, model.device)
        lengths, tables = [len(row.tokens) for row in rows], self._inputs.block_tables[group]
        return kernel(shape, PagedBatch(tables, self._positions, lengths, len(pool) // BLOCK_SIZE, window))
