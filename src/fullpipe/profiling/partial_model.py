"""A model that holds the weights of a few segments, each of which can run as a stage of its own.

Segments count from the embedding at 0 to the head after the last block.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.attention.kernels import Documents
from fullpipe.config import OPTIMIZERS
from fullpipe.costs.optimizers import optimizer_memory
from fullpipe.costs.profile import PassWork, Variant, WeightGroup
from fullpipe.errors import FullpipeError
from fullpipe.features.compiled import regions
from fullpipe.features.compiled.choice import traces_attention
from fullpipe.features.experts.local_experts import LocalExperts, RoutedTokens
from fullpipe.features.objectives.loss_fn import UserLoss
from fullpipe.features.tensor import layers
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.features.vocabulary.weights import find_vocab_layers
from fullpipe.models import precision
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.classifiers import dummy_labels
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.op_context import op_context
from fullpipe.models.quantized.matrix import QuantizedMatrix, quantized_nbytes
from fullpipe.models.wrapping import wrap
from fullpipe.profiling.fake import fake_tensor
from fullpipe.stages import selective
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.local_model import build_local_copy
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage, StageSpec

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


def segment_kinds(meta_model: MetaModel) -> list[int]:
    """Returns, for each segment, the index of the first segment that has the same structure."""
    blocks = meta_model.model.get_submodule(meta_model.structure.blocks_name)
    types = getattr(meta_model.model.config.get_text_config(), "layer_types", None) or ()
    firsts: dict[str, int] = {}
    signatures = (repr((types[index : index + 1], _block_signature(block))) for index, block in enumerate(blocks))
    return [0, *(firsts.setdefault(sign, index) for index, sign in enumerate(signatures, start=1)), len(blocks) + 1]


def documents_per_row(meta_model: MetaModel, length: int, document: float | None) -> int:
    """Returns how many documents a row counts as. Under a mask, attention costs the same for any number."""
    return max(1, round(length / (document or length))) if meta_model.uses_fullpipe_attention else 1


@lru_cache(maxsize=1)
def _documents(rows: int, length: int, device: torch.device) -> Documents:
    return Documents.from_lengths((length,) * rows, device)


def _block_signature(block: nn.Module) -> list[Any]:
    """Returns the weights' shapes and the settings by which blocks differ, apart from their layer index."""

    def settings(module: nn.Module) -> list[Any]:
        plain = ((name, value) for name, value in vars(module).items() if isinstance(value, int | str | None))
        return [(name, value) for name, value in plain if not ("layer" in name and type(value) is int)]

    weights = [(weight.shape, weight.requires_grad) for weight in block.parameters()]
    return [weights, [(type(module), settings(module)) for module in block.modules()]]


def weight_groups(meta_model: MetaModel, plan: ShardingPlan) -> tuple[WeightGroup, ...]:
    """Returns the sizes of the first rank's shards of all weights, summed by the segments that use them."""
    vocabulary: frozenset[str] = frozenset()
    if not meta_model.sequential:
        with suppress(FullpipeError):
            vocabulary = find_vocab_layers(meta_model.model).weights
    totals: dict[tuple[tuple[int, ...], bool, int], list[int]] = {}
    states: dict[tuple[tuple[int, ...], bool, int], list[tuple[int, int]]] = {}
    for name, tensor in meta_model.state.items():
        shape = _local_shape(plan, name, tensor)
        master, compute = meta_model.master_dtypes[name], meta_model.compute_dtypes[name]
        master_bytes, compute_bytes = math.prod(shape) * master.itemsize, math.prod(shape) * compute.itemsize
        sizes = [master_bytes, compute_bytes, compute_bytes * (compute != master), master_bytes * tensor.requires_grad]
        if name in meta_model.quantized_names:
            sizes = [sum(quantized_nbytes(math.prod(shape))), 0, 0, 0]
        owners = tuple(sorted(owner - PRELUDE for owner in meta_model.structure.owners[name]))
        key = owners, name in vocabulary, shape[0] if name in plan.expert_weights else 0
        totals[key] = [total + size for total, size in zip(totals.get(key, [0] * 4), sizes, strict=True)]
        by_optimizer = states.setdefault(key, [(0, 0)] * len(OPTIMIZERS))
        for index, optimizer in enumerate(OPTIMIZERS if tensor.requires_grad else ()):
            state, scratch = (round(values * master.itemsize) for values in optimizer_memory(optimizer, name, shape))
            by_optimizer[index] = by_optimizer[index][0] + state, max(by_optimizer[index][1], scratch)
    return tuple(WeightGroup._make((key[0], *totals[key], key[1], tuple(states[key]), key[2])) for key in totals)


def _local_shape(plan: ShardingPlan, name: str, tensor: Tensor) -> list[int]:
    """Returns the shape of the first rank's shard of a weight."""
    shape = list(tensor.shape)
    if name in plan.expert_weights:
        shape[0] //= plan.ep
    if window := plan.shard_window(name, shape, 0):
        shape[window[0]] = window[2]
    return shape


class _CountingGroup(TensorParallelGroup):
    """A stand-in for rank 0 of a tensor-parallel group, which counts its collectives and runs none."""

    def __init__(self, size: int) -> None:
        self._size, self._rank, self.counted = size, 0, PassWork()
        self.freed_bytes = 0  # the bytes that a real rank would have freed until the backward
        self.experts_per_token = 0
        self.routed_share = 1.0  # of the rows of a grouped matmul, those that are not another rank's

    def free_storage(self, whole: Tensor) -> None:
        self.freed_bytes += whole.nbytes

    def restore_storage(self, whole: Tensor, values: Tensor) -> None:
        """Does nothing, since the storage was never freed."""

    def _reduce_scatter(self, term: Tensor) -> Tensor:
        self.counted += PassWork(all_reduce_bytes=term.nbytes / 2, all_reduces=1)
        return self._local_shard(term).clone()

    def all_reduce(self, tensor: Tensor, op: Any = None) -> Tensor:
        self.counted += PassWork(all_reduce_bytes=tensor.nbytes, all_reduces=1)
        return tensor

    def _all_gather(self, part: Tensor, width: int) -> Tensor:
        whole = nn.functional.pad(part, (0, width - part.shape[-1]))
        # an all-gather is half an all-reduce
        self.counted += PassWork(all_reduce_bytes=whole.nbytes / 2, all_reduces=1)
        return whole


class _BalancedExperts(LocalExperts):
    """One rank's experts under perfectly balanced routing. It counts the tokens that would be dispatched."""

    def __init__(self, module: nn.Module, ep: int, counter: _CountingGroup, group: TensorParallelGroup | None) -> None:
        super().__init__(module, (0, ep), group, None)
        self._counter, self._ep = counter, ep

    def compute(self, routed: RoutedTokens) -> Tensor:
        self._counter.counted += PassWork(routed_bytes=routed.hidden.nbytes)
        chosen = routed.expert_indices
        self._counter.experts_per_token = chosen.shape[1]
        round_robin = torch.arange(chosen.numel(), device=chosen.device).view_as(chosen)
        return super().compute(routed._replace(expert_indices=round_robin % self.num_local_experts + self._first))

    def keeps_all_choices(self, hidden: Tensor) -> bool:
        keeps = self._ep == 1 and self._skips_sentinels and op_context(self.module).as_cuda
        self._counter.routed_share = 1 / self._tp if keeps else 1.0
        return keeps

    def local_assignments(self, chosen: Tensor) -> tuple[Tensor, ...]:
        places = torch.arange(0, chosen.numel(), self._tp, device=chosen.device)
        return places // chosen.shape[1], places % chosen.shape[1]


@dataclass(frozen=True, eq=False)
class _BlankMatrix(QuantizedMatrix):
    """A stand-in for a 4-bit weight, with the memory and traffic of dequantizing but no need of bitsandbytes."""

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.codes.new_zeros(self.rows, self.columns, dtype=dtype)  # an op that the tracer does not fuse

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(input, self.dequantize(input.dtype), bias)


class PartialModel:
    """A copy of the model with weights from `allocate` for only some segments, to profile or time them.

    Its gradients exist from the start, as they do after a step's first micro-batch.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        plan: ShardingPlan,
        segments: Collection[int],
        allocate: Allocate,
        device: torch.device,
        group: TensorParallelGroup | None = None,
        compiler: regions.RegionRunner | None = None,
    ) -> None:
        """Builds the model. Without a `group`, tensor parallelism's collectives are only counted.

        A `compiler` is given the parts of the blocks that a pipeline would compile.
        """
        self._meta_model, self._device, self.counting_group = meta_model, device, _CountingGroup(plan.tp)
        owners, quantized = meta_model.structure.owners, meta_model.quantized_names
        names = [name for name in meta_model.state if any(owner - PRELUDE in segments for owner in owners[name])]
        matrices = {name: self._quantized_weight(name, allocate) for name in names if name in quantized}
        working = {name: self._allocate_weight(name, plan, allocate) for name in names if name not in quantized}
        self.model = build_local_copy(meta_model, working, matrices, device).train()
        if device.type == "cpu":
            use_cpu_attention(self.model)
        self.blocks = list(self.model.get_submodule(meta_model.structure.blocks_name))
        blocks = [block for segment, block in enumerate(self.blocks, start=1) if segment in segments]
        if compiler:
            sublayers = {self.model.get_submodule(name) for name in plan.sublayers or ()}
            regions.install(blocks, compiler, traces_attention(meta_model), sublayers)
        group = group or self.counting_group
        self._sequence = layers.install(self.model, plan, group, working)
        for name, stack in plan.sharded_experts.items():
            if stack.weights <= working.keys():
                module = self.model.get_submodule(name)
                wrap(module, _BalancedExperts(module, plan.ep, self.counting_group, group if plan.tp > 1 else None))
        dispatching = [self.model.get_submodule(name) for name in plan.sharded_experts if plan.ep > 1]
        for block in blocks:
            selective.install(block, whole=dispatching)

    def stage(
        self, segment: int, ids: Tensor, microbatches: int = 1, variant: Variant = Variant.PLAIN, opaque: bool = False
    ) -> Stage:
        """Returns one segment as a stage, for `ids` with one document a row. `opaque` makes attention one op."""
        documents = None
        if self._meta_model.uses_fullpipe_attention:
            documents = replace(_documents(*ids.shape, self._device), opaque=opaque)
        microbatch = Microbatch(
            {"input_ids": ids, "labels": dummy_labels(self.model, ids)}, 1.0, 0, documents=documents
        )
        count = len(self.blocks)
        blocks = range(max(segment - 1, 0), min(segment, count))
        loss_fn = self._meta_model.loss_fn
        loss_fn = loss_fn.profiling_copy() if isinstance(loss_fn, UserLoss) and segment > count else loss_fn
        redone, is_selective = frozenset(blocks if variant else ()), variant is Variant.SELECTIVE
        spec = StageSpec(blocks, segment == 0, segment > count, self._device, redone, loss_fn, is_selective)
        cut = LanguageModelCut(self.model, spec, self._meta_model.structure)
        cut.sequence_parallel = self._sequence
        return Stage(cut, dict.fromkeys(range(microbatches), microbatch))

    def boundary_tensors(self, stage: Stage, output: bool) -> list[Tensor]:
        """Returns zeros for a stage's inputs, or with `output` for the gradients of its outputs."""
        specs = [] if output and stage.cut.last else stage.specs(0, output) or []
        return [torch.zeros(spec.shape, dtype=spec.dtype, device=self._device) for spec in specs]

    def take_traffic(self) -> PassWork:
        """Returns the collectives that were counted since the last call."""
        counted, self.counting_group.counted = self.counting_group.counted, PassWork()
        return counted

    def _quantized_weight(self, name: str, allocate: Allocate) -> QuantizedMatrix:
        layer = self._meta_model.model.get_submodule(name.removesuffix(".weight"))
        rows, columns = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        if allocate is fake_tensor:
            return _BlankMatrix(torch.zeros(0), torch.zeros(0), rows, columns)
        return QuantizedMatrix.quantize(allocate((rows, columns), self._meta_model.compute_dtypes[name]), self._device)

    def _allocate_weight(self, name: str, plan: ShardingPlan, allocate: Allocate) -> Tensor:
        """Returns a weight's working copy, behind which a parameter has a master weight and a gradient."""
        like = self._meta_model.state[name]
        master_dtype, compute_dtype = self._meta_model.master_dtypes[name], self._meta_model.compute_dtypes[name]
        if not isinstance(like, nn.Parameter):
            return like.detach().to(self._device, compute_dtype, copy=True)
        shape = _local_shape(plan, name, like)
        master = nn.Parameter(allocate(shape, master_dtype), like.requires_grad)
        master.grad = allocate(shape, master_dtype) if like.requires_grad else None
        working = allocate(shape, compute_dtype) if compute_dtype != master_dtype else None
        return precision.make_compute_copy(master, compute_dtype, working)
