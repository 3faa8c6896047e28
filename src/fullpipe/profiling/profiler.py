"""Profiles a model by running one segment of each kind through the code that trains it, on fake tensors."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import torch
from torch import nn

from fullpipe.config import DataConfig
from fullpipe.costs.profile import PassWork, Profile, Segment, WeightGroup
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.slices.choice import estimate_effort
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.models import compat
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.models.meta_model import MetaModel
from fullpipe.profiling.fake import fake_tensor
from fullpipe.profiling.op_counter import OpCounter
from fullpipe.profiling.partial_model import PartialModel, documents_per_row, segment_kinds, weight_groups

_CPU = torch.device("cpu")


def bonds_of(meta_model: MetaModel) -> tuple[tuple[int, int], ...]:
    """Returns the pairs of segments that must share a stage."""
    return tuple({(bond.source - PRELUDE, bond.target - PRELUDE): None for bond in meta_model.structure.constraints})


class Profiler:
    """A source of training profiles for one tensor-parallel rank. `profile(rows, length)` is cached.

    `gpu` says that attention's dropout costs no memory, as in a GPU's kernels.
    """

    def __init__(self, meta_model: MetaModel, plan: ShardingPlan, gpu: bool) -> None:
        self._meta_model, self._tp = meta_model, plan.tp
        self.kinds = segment_kinds(meta_model)
        self._weights: tuple[WeightGroup, ...] = weight_groups(meta_model, plan)
        self._partial_model = PartialModel(meta_model, plan, set(self.kinds), fake_tensor, _CPU)
        if gpu and compat.get_attn_implementation(self._partial_model.model.config) == "sdpa":
            _drop_attention_dropout(self._partial_model.model)
        self.profile = cache(self._profile)

    def profile_for_data(self, rows: int, length: int, data: DataConfig) -> Profile:
        """Returns a profile with the time of the usual micro-batch and the memory of the worst.

        The worst has one document a row, with every token labelled.
        """
        worst = usual = self.profile(rows, length)
        if (documents := documents_per_row(self._meta_model, length, data.document_length)) > 1:
            usual = self.profile(rows * documents, length // documents)

        def mixed(for_memory: tuple[Segment, ...], for_time: tuple[Segment, ...]) -> tuple[Segment, ...]:
            times = [segment.passes for segment in for_time]
            f, b, w = (PassWork(ops=work.ops).plus(replace(work, ops=0), data.labelled_share) for work in times.pop())
            times.append((f, b, w))
            return tuple(Segment(*time, *sizes[3:]) for sizes, time in zip(for_memory, times, strict=True))

        return replace(
            worst,
            segments=mixed(worst.segments, usual.segments),
            recomputed=mixed(worst.recomputed, usual.recomputed),
            token_costs=estimate_effort(self._meta_model),
            seq_len=length,
            document_length=length // documents,
        )

    def _profile(self, rows: int, length: int) -> Profile:
        ids = torch.zeros(rows, length, dtype=torch.int64)
        plain, recomputed, preludes = {}, {}, []
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                for kind in dict.fromkeys(self.kinds):
                    plain[kind], prelude = self._measure(kind, ids, recomputed=False)
                    is_block = 0 < kind < self.kinds[-1]
                    recomputed[kind] = self._measure(kind, ids, recomputed=True)[0] if is_block else plain[kind]
                    preludes.append(prelude)
        except (RuntimeError, IndexError, ValueError, OSError) as error:
            raise FullpipeError(
                f"this {self._meta_model.structure.model_type} model does not run on {rows} × {length} tokens "
                f"({summarize_error(error)}); try a shorter sequence."
            ) from error
        # Every stage's forward runs what the embedding's does, but only the embedding's holder all-reduces anything.
        start = plain[0].forward
        prelude = max(preludes, key=lambda p: (p.activations, p.forward_peak))
        prelude = prelude._replace(forward=replace(start, all_reduce_bytes=0, all_reduces=0))

        def in_order(measured: dict[int, Segment]) -> tuple[Segment, ...]:
            net = {kind: s._replace(forward=s.forward - start) if kind else s for kind, s in measured.items()}
            return tuple(net[kind] for kind in self.kinds)

        templates = self._meta_model.structure.boundary_templates(len(self.kinds) // 2 - 1)
        specs = [template.spec(rows, length) for template in templates]
        boundary = sum(torch.Size(spec.shape).numel() * spec.dtype.itemsize for spec in specs)
        logits = rows * length * self._meta_model.vocab_size * specs[0].dtype.itemsize // self._tp
        return Profile(
            in_order(plain),
            in_order(recomputed),
            prelude,
            self._weights,
            boundary,
            bonds_of(self._meta_model),
            logits,
            experts_per_token=self._partial_model.counting_group.experts_per_token,
        )

    def _measure(self, segment: int, ids: torch.Tensor, recomputed: bool) -> tuple[Segment, Segment]:
        """Returns a segment's profile and, for a block, the memory that the code before the blocks allocates."""
        partial_model, counter = self._partial_model, OpCounter()
        blocks = partial_model.blocks
        stage = partial_model.stage(segment, ids, microbatches=2, recomputed=recomputed, opaque=True)
        prelude_storages: dict[int, int] = {}  # what the prelude has allocated

        def take_above(level: int) -> tuple[PassWork, int]:
            work, peak = counter.take_work_and_peak()
            return work + partial_model.take_traffic(), max(0, peak - level)

        def forward(index: int) -> None:
            inputs = partial_model.boundary_tensors(stage, output=False) if segment else []
            counter.take_work_and_peak()
            partial_model.counting_group.freed_bytes = 0
            received = set(counter.live_storages)

            def record_prelude(*_: object) -> None:
                prelude_storages.update({key: n for key, n in counter.live_storages.items() if key not in received})
                counter.peak = counter.live_bytes

            is_block = 0 < segment <= len(blocks)
            with blocks[segment - 1].register_forward_pre_hook(record_prelude) if is_block else nullcontext():
                stage.forward(index, inputs)

        def gradients() -> list[torch.Tensor]:
            grads = partial_model.boundary_tensors(stage, output=True)
            counter.counted = PassWork()
            return grads

        with counter:
            forward(0)
            f, f_peak = take_above(sum(prelude_storages.values()))
            level = counter.live_bytes
            activations = level - sum(size for key, size in prelude_storages.items() if key in counter.live_storages)
            prelude = Segment(activations=level - activations, forward_peak=sum(prelude_storages.values()))
            prelude_storages.clear()
            freed = partial_model.counting_group.freed_bytes
            kv_bytes = recomputed * sum(count * size for count, size in counter.kv_sizes)
            kv_grad_bytes = sum(count * max(size, 4) for count, size in counter.kv_sizes)
            stage.backward_input(0, gradients())
            b, b_peak = take_above(level)
            deferred = counter.live_bytes
            stage.backward_weights(0)
            w, w_peak = take_above(deferred)
            forward(1)
            take_above(0)
            level = counter.live_bytes
            stage.backward(1, gradients())
            _, fused_peak = take_above(level)
        b += PassWork(routed_bytes=f.routed_bytes)
        peaks = f_peak - freed // 2, b_peak + freed, w_peak, fused_peak + freed // 2
        return Segment(f, b, w, activations - freed, deferred, *peaks, kv_bytes, kv_grad_bytes), prelude


def _drop_attention_dropout(model: nn.Module) -> None:
    for module in model.modules():
        for name in ("attention_dropout", "attn_dropout", "dropout"):
            value = getattr(module, name, None) if "Attention" in type(module).__name__ else None
            if isinstance(value, nn.Dropout):
                value.p = 0.0
            elif isinstance(value, float):
                setattr(module, name, 0.0)
