"""Profiles a model for inference: F decodes one token for each row, and its "activations" are those rows' KV cache."""

from functools import cache

import torch

from fullpipe.costs.profile import PassWork, Profile, Segment
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.limits import GPU_PREFILL_CHUNK
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tensors import iter_tensors
from fullpipe.profiling.fake import fake_tensor
from fullpipe.profiling.op_counter import OpCounter
from fullpipe.profiling.partial_model import PartialModel, segment_kinds, weight_groups
from fullpipe.profiling.profiler import bonds_of

# At a step's peak, for each token of the vocabulary: 192 rows of logits, with their sorted copies and noise.
SAMPLING_BYTES = 192 * 48


class DecodeProfiler:
    """A source of decoding profiles for one tensor-parallel rank. `profile(rows, length)` is cached."""

    def __init__(self, meta_model: MetaModel, plan: ShardingPlan) -> None:
        self._meta_model, self._kinds = meta_model, segment_kinds(meta_model)
        self._weights = weight_groups(meta_model, plan)
        self._partial_model = PartialModel(meta_model, plan, set(self._kinds), fake_tensor, torch.device("cpu"))
        self._partial_model.model.eval()
        self._cached = self._cache_sizes()
        self.profile = cache(self._profile)

    def _profile(self, rows: int, length: int) -> Profile:
        start, head = self._forward(0, rows, 1)[0], self._kinds[-1]
        segments = {}
        for kind in dict.fromkeys(self._kinds):
            work, peak = self._forward(kind, rows, 1)
            per_token, per_row = self._cached[kind]
            cache_bytes = rows * (length * per_token + per_row)
            if kind == head:  # the server leaves room for its fullest step, whatever the batch
                peak = max(peak, SAMPLING_BYTES * self._meta_model.vocab_size)
            else:
                peak = self._forward(kind, 1, min(length, GPU_PREFILL_CHUNK))[1]
            segments[kind] = Segment(
                (work - start if kind else work) + PassWork(memory_bytes=cache_bytes),
                activations=cache_bytes,
                forward_peak=cache_bytes + peak,
            )
        ordered = tuple(segments[kind] for kind in self._kinds)
        spec = self._meta_model.structure.boundaries[0].spec(rows, 1)
        boundary = torch.Size(spec.shape).numel() * spec.dtype.itemsize
        prelude = Segment(PassWork(start.flops, start.memory_bytes, start.ops))
        return Profile(ordered, ordered, prelude, self._weights, boundary, bonds_of(self._meta_model))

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
