"""Profiles a model by running one segment of each kind through the code that trains it, on fake tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from fullpipe.config import DataConfig
from fullpipe.costs.profile import PassWork, Profile, Segment, Variant, WeightGroup
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.compiled import regions
from fullpipe.features.prefixes.choice import estimate_effort
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.models.meta_model import MetaModel
from fullpipe.profiling.fake import fake_tensor
from fullpipe.profiling.fusion import compile_passes
from fullpipe.profiling.gpu import Gpu, parallel_scans, use_gpu_kernels
from fullpipe.profiling.op_counter import OpCounter
from fullpipe.profiling.partial_model import PartialModel, documents_per_row, segment_kinds, weight_groups
from fullpipe.profiling.tracing import Tracer

_CPU = torch.device("cpu")


def bonds_of(meta_model: MetaModel) -> tuple[tuple[int, int], ...]:
    """Returns the pairs of segments that must share a stage."""
    return tuple({(bond.source - PRELUDE, bond.target - PRELUDE): None for bond in meta_model.structure.constraints})


class _Measured(NamedTuple):
    """A segment's profile with the prelude's work still in its forward, and what else its run showed."""

    segment: Segment
    prelude: Segment  # for a block, the memory that the code before the blocks allocates
    input_bytes: int
    kv_bytes: int
    freed_bytes: int  # the gathered inputs that sequence parallelism frees, unless the block is recomputed


class Profiler:
    """A source of training profiles for one tensor-parallel rank. Each measurement is cached.

    With a `gpu` it is of the kernels that would run there, and otherwise of a CPU's.
    """

    def __init__(self, meta_model: MetaModel, plan: ShardingPlan, gpu: Gpu | None) -> None:
        self._meta_model, self._tp, self._gpu = meta_model, plan.tp, gpu
        self.kinds = segment_kinds(meta_model)
        self._block_kinds = set(self.kinds[1:-1])
        self._weights: tuple[WeightGroup, ...] = weight_groups(meta_model, plan)
        self._tracer = Tracer() if gpu and gpu.compiled else None
        self._partial_model = PartialModel(meta_model, plan, set(self.kinds), fake_tensor, _CPU, compiler=self._tracer)
        if gpu:
            use_gpu_kernels(self._partial_model.model, gpu)
        self._head_tracer = Tracer() if self._tracer else None
        if self._head_tracer:
            norms = regions.outer_norms(self._partial_model.model, meta_model.structure.blocks_name)
            regions.install(norms.values(), self._head_tracer, traces_attention=False)
        self._measured = cache(self._measure)

    def profile_for_data(self, rows: int, length: int, data: DataConfig, selective: bool = False) -> Profile:
        """Returns a profile with the time of the usual micro-batch and the memory of the worst.

        The worst has one document a row, with every token labelled.
        """
        worst = usual = self.profile(rows, length, selective)
        if (documents := documents_per_row(self._meta_model, length, data.document_length)) > 1:
            usual = self.profile(rows * documents, length // documents, selective)

        def mixed(for_memory: tuple[Segment, ...], for_time: tuple[Segment, ...]) -> tuple[Segment, ...]:
            def segment(kind: int) -> Segment:
                share = data.head_share if kind == self.kinds[-1] else 1 - data.prefix_share
                return Segment._make((*(work.scaled(share) for work in for_time[kind].passes), *for_memory[kind][3:]))

            return tuple(map(cache(segment), self.kinds))

        return replace(
            worst.map_variants(mixed, usual),
            token_costs=estimate_effort(self._meta_model),
            seq_len=length,
            document_length=length // documents,
        )

    def profile(self, rows: int, length: int, selective: bool = False) -> Profile:
        """Returns the profile of one document a row. Only with `selective` is selective recomputation measured."""

        def measure(kinds: Iterable[int], variant: Variant) -> dict[int, _Measured]:
            return {kind: self._measured(kind, rows, length, variant) for kind in kinds}

        scans = parallel_scans(self._partial_model.model) if self._gpu else nullcontext()
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad(), scans:
                plain = measure(dict.fromkeys(self.kinds), Variant.PLAIN)
                redone = measure(() if self._tracer else self._block_kinds, Variant.RECOMPUTED)
                partly_redone = measure(self._block_kinds if selective else (), Variant.SELECTIVE)
        except (RuntimeError, IndexError, ValueError, OSError) as error:
            raise FullpipeError(
                f"this {self._meta_model.structure.model_type} model does not run on {rows} × {length} tokens "
                f"({summarize_error(error)}); try a shorter sequence."
            ) from error
        # Every stage's forward runs what the embedding's does, but only the embedding's holder all-reduces anything.
        start = plain[0].segment.forward
        prelude = max((each.prelude for each in plain.values()), key=lambda p: (p.activations, p.forward_peak))
        prelude = prelude._replace(forward=replace(start, all_reduce_bytes=0, all_reduces=0))

        def net(kind: int, measured: _Measured) -> Segment:
            segment = measured.segment
            return segment._replace(forward=segment.forward - start) if kind else segment

        segments = {kind: net(kind, measured) for kind, measured in plain.items()}
        recomputed = segments | {kind: net(kind, measured) for kind, measured in redone.items()}
        for kind in self._block_kinds - redone.keys():
            recomputed[kind] = _recomputed_graph(segments[kind], plain[kind])
        partly = segments | {kind: net(kind, measured) for kind, measured in partly_redone.items()}
        templates = self._meta_model.structure.boundary_templates(len(self.kinds) // 2 - 1)
        specs = [template.spec(rows, length) for template in templates]
        logits = rows * length * self._meta_model.vocab_size * specs[0].dtype.itemsize // self._tp
        return Profile(
            tuple(segments[kind] for kind in self.kinds),
            tuple(recomputed[kind] for kind in self.kinds),
            prelude,
            self._weights,
            _nbytes(specs),
            bonds_of(self._meta_model),
            logits,
            experts_per_token=self._partial_model.counting_group.experts_per_token,
            selective=tuple(partly[kind] for kind in self.kinds) if selective else (),
        )

    def _measure(self, segment: int, rows: int, length: int, variant: Variant) -> _Measured:
        """Runs one micro-batch through F, B and W, and a second through F and BW."""
        partial_model, is_block = self._partial_model, segment in self._block_kinds
        tracer = self._tracer if is_block else self._head_tracer if segment else None
        counter = OpCounter(tracer)
        ids = torch.zeros(rows, length, dtype=torch.int64)
        stage = partial_model.stage(segment, ids, microbatches=2, variant=variant, opaque=True)
        prelude_storages: dict[int, int] = {}  # what the prelude has allocated
        traces = []

        def take_above(level: int) -> tuple[PassWork, int]:
            work, peak = counter.take_work_and_peak()
            skipped = counter.grouped_flops * (1 - partial_model.counting_group.routed_share)
            counter.grouped_flops = 0
            return work + partial_model.take_traffic() - PassWork(skipped), max(0, peak - level)

        def forward(index: int) -> None:
            inputs = partial_model.boundary_tensors(stage, output=False) if segment else []
            counter.take_work_and_peak()
            partial_model.counting_group.freed_bytes = 0
            received = set(counter.live_storages)

            def enter_block(*_: object) -> None:
                prelude_storages.update({key: n for key, n in counter.live_storages.items() if key not in received})
                counter.peak = counter.live_bytes
                if tracer:
                    traces.append(tracer.start(inputs))

            if tracer and not is_block:
                traces.append(tracer.start(inputs))
            hook = partial_model.blocks[segment - 1].register_forward_pre_hook(enter_block) if is_block else None
            with hook or nullcontext():
                outputs = stage.forward(index, inputs)
            if tracer:
                tracer.end_pass(inputs, outputs)

        def backward(run: Callable[..., object], index: int) -> None:
            grads = partial_model.boundary_tensors(stage, output=True)
            counter.forget_work()
            with stage.cut.context.override(blocks_ahead=1):  # so that the tracer sees it outside any region
                stage.recompute(index)
            input_grads = run(index, grads)
            if tracer:
                tracer.end_pass(grads, input_grads)

        with counter:
            forward(0)
            f, f_peak = take_above(sum(prelude_storages.values()))
            level = counter.live_bytes
            activations = level - sum(size for key, size in prelude_storages.items() if key in counter.live_storages)
            prelude = Segment(activations=level - activations, forward_peak=sum(prelude_storages.values()))
            prelude_storages.clear()
            freed = partial_model.counting_group.freed_bytes
            kv_bytes = sum(count * size for count, size in counter.kv_sizes)
            kv_grad_bytes = sum(count * max(size, 4) for count, size in counter.kv_sizes)
            backward(stage.backward_input, 0)
            b, b_peak = take_above(level)
            deferred = counter.live_bytes
            stage.backward_weights(0)
            w, w_peak = take_above(deferred)
            forward(1)
            take_above(0)
            level = counter.live_bytes
            backward(stage.backward, 1)
            _, fused_peak = take_above(level)
        if tracer and not is_block:
            *within_f, _ = compile_passes(traces[0])
            f -= sum((each.saving for each in within_f), PassWork())
            f_peak = max(each.peak for each in within_f)
        elif tracer:
            (in_f, in_b), (_, in_bw) = (compile_passes(trace, variant is Variant.SELECTIVE) for trace in traces)
            f, b, activations = f - in_f.saving, b - in_b.saving, in_f.level
            f_peak, b_peak, fused_peak = in_f.peak, in_b.peak - activations, in_bw.peak - activations
        b += PassWork(routed_bytes=f.routed_bytes)
        peaks = f_peak - freed // 2, b_peak + freed, w_peak, fused_peak + freed // 2
        found = Segment(f, b, w, activations - freed, deferred, *peaks, kv_bytes * bool(variant), kv_grad_bytes)
        input_bytes = _nbytes((stage.specs(0, output=False) or [])[:1]) if is_block else 0
        return _Measured(found, prelude, input_bytes, kv_bytes, freed)


def _nbytes(specs: Sequence[TensorSpec]) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def _recomputed_graph(block: Segment, measured: _Measured) -> Segment:
    """Returns a compiled block's profile under activation checkpointing, which runs its whole forward again."""
    held = block.activations + measured.freed_bytes
    forward_peak = block.forward_peak + measured.freed_bytes // 2

    def peak(of_backward: int) -> int:  # while the forward runs again, the output's gradient waits
        return max(forward_peak, held + of_backward - measured.input_bytes)

    return block._replace(
        backward=block.forward + block.backward,
        activations=measured.input_bytes,
        forward_peak=forward_peak,
        backward_peak=peak(block.backward_peak - measured.freed_bytes),
        fused_peak=peak(block.fused_peak - measured.freed_bytes // 2),
        kv_bytes=measured.kv_bytes,
    )
