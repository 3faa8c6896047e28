"""Profiles a model for inference: F decodes one token for each row, and its "activations" are those rows' KV cache."""

from dataclasses import replace
from functools import cache

import torch

from fullpipe.costs import decoding
from fullpipe.costs.profile import PassWork, Profile, Segment
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tensors import iter_tensors
from fullpipe.profiling.fake import fake_tensor
from fullpipe.profiling.op_counter import OpCounter
from fullpipe.profiling.partial_model import PartialModel, segment_kinds, weight_groups
from fullpipe.profiling.profiler import bonds_of


class DecodeProfiler:
    """A source of decoding profiles for one tensor-parallel rank. `profile(rows, length)` is cached."""

    def __init__(self, meta_model: MetaModel, plan: ShardingPlan, memory: float) -> None:
        """`memory` is the device's, in bytes, which sets the token budget."""
        self._meta_model, self._kinds = meta_model, segment_kinds(meta_model)
        self._weights = weight_groups(meta_model, plan)
        self._partial_model = PartialModel(meta_model, plan, set(self._kinds), fake_tensor, torch.device("cpu"))
        self._partial_model.model.eval()
        self._cached = self._cache_sizes()
        # Recurrent and latent attention go through transformers' cache, and so get no paged kernel and no CUDA graph.
        is_latent = getattr(meta_model.model.config.get_text_config(decoder=True), "kv_lora_rank", None)
        is_recurrent = any(per_row for _, per_row in self._cached)
        self._is_captured = meta_model.uses_fullpipe_attention and not (is_latent or is_recurrent)
        self._chunk_size = decoding.gpu_chunk_size(memory, paged=self._is_captured)
        self.profile = cache(self._profile)

    def _profile(self, rows: int, length: int) -> Profile:
        start, head = self._forward(0, rows, 1)[0], self._kinds[-1]
        segments = {}
        for kind in dict.fromkeys(self._kinds):
            work, peak = self._forward(kind, rows, 1)
            per_token, per_row = self._cached[kind]
            cache_bytes = rows * (length * per_token + per_row)
            if kind == head:  # the server leaves room for its fullest step, whatever the batch
                peak = max(peak, self._head_peak())
            else:
                peak = self._forward(kind, max(1, self._chunk_size // length), min(length, self._chunk_size))[1]
            work = (work - start if kind else work) + PassWork(memory_bytes=cache_bytes)
            segments[kind] = Segment(
                replace(work, ops=0) if self._is_captured else work,
                activations=cache_bytes,
                forward_peak=cache_bytes + peak,
            )
        ordered = tuple(segments[kind] for kind in self._kinds)
        spec = self._meta_model.structure.boundaries[0].spec(rows, 1)
        boundary = torch.Size(spec.shape).numel() * spec.dtype.itemsize
        prelude = Segment(PassWork(start.flops, start.memory_bytes, 1 if self._is_captured else start.ops))
        return Profile(ordered, ordered, prelude, self._weights, boundary, bonds_of(self._meta_model))

    def _head_peak(self) -> int:
        """Returns the bytes of the fullest batch's logits, of sampling from them, and of the CUDA graphs."""
        rows, vocab_size = decoding.max_decode_rows(self._chunk_size), self._meta_model.vocab_size
        sizes = decoding.graph_sizes(rows) if self._is_captured else []
        logits = (rows + decoding.MAX_PREFILL_ROWS + decoding.CPU_CHUNK_SIZE) * vocab_size
        sampling = min(logits, decoding.GPU_SAMPLED_LOGITS) * decoding.SAMPLING_BYTES_PER_LOGIT
        # A batch's logits are held in 16 bits and in 32, and each graph keeps its own in 16.
        return 6 * logits + sampling + 2 * sum(sizes) * vocab_size + len(sizes) * decoding.GRAPH_BYTES

    def _forward(self, segment: int, rows: int, length: int) -> tuple[PassWork, int]:
        """Returns the work and the peak memory of one segment's forward on `rows` × `length` tokens."""
        partial_model = self._partial_model
        stage = partial_model.stage(segment, torch.zeros(rows, length, dtype=torch.int64))
        partial_model.take_traffic()
        with torch.no_grad(), OpCounter() as counter:
            stage.forward(0, partial_model.boundary_tensors(stage, output=False) if segment else [])
        work, peak = counter.take_work_and_peak()
        return work + partial_model.take_traffic(), peak

    def _cache_sizes(self) -> list[tuple[int, int]]:
        """Returns each segment's (KV bytes a token, recurrent bytes a row), from the model's own cache."""
        with torch.no_grad(), OpCounter():
            output = self._partial_model.model(input_ids=torch.zeros(1, 1, dtype=torch.int64), use_cache=True)
        kv_cache = getattr(output, "past_key_values", None) or getattr(output, "cache_params", None)
        layers = getattr(kv_cache, "layers", ())
        sizes = [(_nbytes(each, "keys", "values"), _nbytes(each, "conv_states", "recurrent_states")) for each in layers]
        if len(sizes) != self._meta_model.structure.blocks or not any(map(any, sizes)):
            raise FullpipeError(
                f"this {self._meta_model.structure.model_type} model has no cache with a layer for each block, so it "
                "cannot generate through a pipeline; plan without --inference."
            )
        return [(0, 0), *sizes, (0, 0)]


def _nbytes(layer: object, *names: str) -> int:
    return sum(tensor.nbytes for tensor in iter_tensors([getattr(layer, name, None) for name in names]))
