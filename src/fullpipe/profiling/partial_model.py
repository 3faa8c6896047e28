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
from fullpipe.costs.optimizers import needs
from fullpipe.costs.profile import Pass, Weight
from fullpipe.errors import FullpipeError
from fullpipe.features.experts.local_experts import Routed, Share
from fullpipe.features.objectives.loss_fn import OwnLoss
from fullpipe.features.tensor import layers
from fullpipe.features.tensor.collectives import TensorGroup
from fullpipe.features.tensor.plan import TensorPlan
from fullpipe.features.vocabulary.weights import find_ends
from fullpipe.models import precision
from fullpipe.models.attention_backend import with_plain_attention
from fullpipe.models.classifiers import trial_labels
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.quantized.matrix import Matrix, bytes_for
from fullpipe.models.wrapping import wrap
from fullpipe.options import OPTIMIZERS
from fullpipe.profiling.fake import fake
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.local_model import assemble
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.section import Section
from fullpipe.stages.stage import Stage

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


def kinds_of_segment(meta_model: MetaModel) -> list[int]:
    """For each segment, the first one that is built like it."""
    blocks = meta_model.model.get_submodule(meta_model.structure.blocks_name)
    types = getattr(meta_model.model.config.get_text_config(), "layer_types", None) or ()
    firsts: dict[str, int] = {}
    signatures = (repr((types[index : index + 1], _build(block))) for index, block in enumerate(blocks))
    return [0, *(firsts.setdefault(sign, index) for index, sign in enumerate(signatures, start=1)), len(blocks) + 1]


def documents_in(meta_model: MetaModel, length: int, document: float | None) -> int:
    """How many documents a row is priced as. Under a mask, attention costs the same whatever they are."""
    return max(1, round(length / (document or length))) if meta_model.own_attention else 1


@lru_cache(maxsize=1)
def _documents(rows: int, length: int, device: torch.device) -> Documents:
    return Documents.of((length,) * rows, device)


def _build(block: nn.Module) -> list[Any]:
    def settings(module: nn.Module) -> list[Any]:
        plain = ((name, value) for name, value in vars(module).items() if isinstance(value, int | str | None))
        return [(name, value) for name, value in plain if not ("layer" in name and type(value) is int)]

    weights = [(weight.shape, weight.requires_grad) for weight in block.parameters()]
    return [weights, [(type(module), settings(module)) for module in block.modules()]]


def weights_of(meta_model: MetaModel, plan: TensorPlan) -> tuple[Weight, ...]:
    totals: dict[tuple[tuple[int, ...], bool, int], list[int]] = {}
    states: dict[tuple[tuple[int, ...], bool, int], list[tuple[int, int]]] = {}
    ends: frozenset[str] = frozenset()
    with suppress(FullpipeError):
        ends = ends if meta_model.sequential else find_ends(meta_model.model).weights
    for name, tensor in meta_model.state.items():
        count = math.prod(shape := _local_shape(plan, name, tensor))
        kept, used = meta_model.kept_dtypes[name], meta_model.used_dtypes[name]
        sizes = [kept.itemsize, used.itemsize, used.itemsize * (used != kept), kept.itemsize * tensor.requires_grad]
        sizes = [sum(bytes_for(count)), 0, 0, 0] if name in meta_model.quantized else [count * size for size in sizes]
        owners = tuple(sorted(owner - PRELUDE for owner in meta_model.structure.owners[name]))
        total = totals.setdefault(key := (owners, name in ends, shape[0] if name in plan.experts else 0), [0] * 4)
        total[:] = (before + size for before, size in zip(total, sizes, strict=True))
        by_optimizer = states.setdefault(key, [(0, 0)] * len(OPTIMIZERS))
        for index, optimizer in enumerate(OPTIMIZERS if tensor.requires_grad else ()):
            state, scratch = (round(values * kept.itemsize) for values in needs(optimizer, name, shape))
            by_optimizer[index] = by_optimizer[index][0] + state, max(by_optimizer[index][1], scratch)
    return tuple(Weight._make((key[0], *sizes, key[1], tuple(states[key]), key[2])) for key, sizes in totals.items())


def _local_shape(plan: TensorPlan, name: str, tensor: Tensor) -> list[int]:
    shape = list(tensor.shape)
    if name in plan.experts:
        shape[0] //= plan.ep
    if window := plan.window(name, shape, 0):
        shape[window[0]] = window[2]
    return shape


class _LoneRank(TensorGroup):
    """The first rank of a tensor-parallel group. It counts what it would exchange."""

    def __init__(self, size: int) -> None:
        self._size, self._rank, self.counted = size, 0, Pass()
        self.released = 0  # the bytes that a real rank would have freed until the backward
        self.choices = 0  # experts for each token

    def release(self, whole: Tensor) -> None:
        self.released += whole.nbytes

    def restore(self, whole: Tensor, values: Tensor) -> None:
        """It was never freed."""

    def _scatter(self, term: Tensor) -> Tensor:
        self.counted += Pass(reduced=term.nbytes / 2, reductions=1)
        return self._cut(term).clone()

    def reduce(self, tensor: Tensor, op: Any = None) -> Tensor:
        self.counted += Pass(reduced=tensor.nbytes, reductions=1)
        return tensor

    def _join(self, part: Tensor, width: int) -> Tensor:
        whole = nn.functional.pad(part, (0, width - part.shape[-1]))
        self.counted += Pass(reduced=whole.nbytes / 2, reductions=1)  # an all-gather is half an all-reduce
        return whole


class _EvenShare(Share):
    """Gets its even part of all replicas' choices, and counts the tokens that would travel."""

    def __init__(self, module: nn.Module, ep: int, lone: _LoneRank, group: TensorGroup | None) -> None:
        super().__init__(module, (0, ep), group, None)
        self._lone = lone

    def compute(self, routed: Routed) -> Tensor:
        self._lone.counted += Pass(routed=routed.hidden.nbytes)
        self._lone.choices = routed.chosen.shape[1]
        in_turn = torch.arange(routed.chosen.numel(), device=routed.chosen.device).view_as(routed.chosen)
        return super().compute(routed._replace(chosen=in_turn % self.count + self._first))

    def own_choices(self, chosen: Tensor) -> tuple[Tensor, ...]:
        places = torch.arange(0, chosen.numel(), self._tp, device=chosen.device)
        return places // chosen.shape[1], places % chosen.shape[1]


@dataclass(frozen=True, eq=False)
class _BlankMatrix(Matrix):
    """Takes the memory and the traffic of dequantising, and needs no bitsandbytes."""

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return self.codes.new_zeros(self.rows, self.columns, dtype=dtype)

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(input, self.dequantized(input.dtype), bias)


class PartialModel:
    """Its gradients exist from the start, as they do after a step's first micro-batch."""

    def __init__(
        self,
        meta_model: MetaModel,
        plan: TensorPlan,
        segments: Collection[int],
        allocate: Allocate,
        device: torch.device,
        group: TensorGroup | None = None,
    ) -> None:
        """Without a `group`, tensor parallelism's exchanges are only counted."""
        self._meta_model, self._device, self.lone = meta_model, device, _LoneRank(plan.size)
        owners = meta_model.structure.owners
        own = [name for name in meta_model.state if any(owner - PRELUDE in segments for owner in owners[name])]
        matrices = {name: self._matrix(name, allocate) for name in own if name in meta_model.quantized}
        working = {
            name: self._weight(name, _local_shape(plan, name, meta_model.state[name]), allocate)
            for name in own
            if name not in matrices
        }
        self.model = assemble(meta_model, working, matrices, device).train()
        if device.type == "cpu":
            with_plain_attention(self.model)
        self._sequence = layers.install(self.model, plan, group or self.lone, working)
        for name, stack in plan.stacks.items():
            if stack.weights <= working.keys():
                module = self.model.get_submodule(name)
                wrap(module, _EvenShare(module, plan.ep, self.lone, (group or self.lone) if plan.size > 1 else None))
        self.blocks = list(self.model.get_submodule(meta_model.structure.blocks_name))

    def stage(
        self, segment: int, ids: Tensor, microbatches: int = 1, again: bool = False, opaque: bool = False
    ) -> Stage:
        """Each row of `ids` is one document. With `opaque`, fullpipe's attention is a single op."""
        documents = replace(_documents(*ids.shape, self._device), opaque=opaque)
        microbatch = Microbatch(
            {"input_ids": ids, "labels": trial_labels(self.model, ids)},
            1.0,
            0,
            documents=documents if self._meta_model.own_attention else None,
        )
        count = len(self.blocks)
        blocks = range(max(segment - 1, 0), min(segment, count))
        recomputed = frozenset(blocks if again else ())
        loss_fn = self._meta_model.loss_fn
        loss_fn = loss_fn.stand_in() if isinstance(loss_fn, OwnLoss) and segment > count else loss_fn
        section = Section(blocks, segment == 0, segment > count, self._device, recomputed, loss_fn)
        cut = LanguageModelCut(self.model, section, self._meta_model.structure)
        cut.sequence = self._sequence
        return Stage(cut, [microbatch] * microbatches)

    def boundary(self, stage: Stage, output: bool) -> list[Tensor]:
        """Zeros for what the stage receives: its inputs, or with `output` the gradients of its outputs."""
        specs = [] if output and stage.cut.last else stage.specs(0, output) or []
        return [torch.zeros(spec.shape, dtype=spec.dtype, device=self._device) for spec in specs]

    def exchanged(self) -> Pass:
        """Among the tensor-parallel ranks, since the last call."""
        counted, self.lone.counted = self.lone.counted, Pass()
        return counted

    def _matrix(self, name: str, allocate: Allocate) -> Matrix:
        layer = self._meta_model.model.get_submodule(name.removesuffix(".weight"))
        rows, columns = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        if allocate is not fake:
            return Matrix.of(allocate((rows, columns), self._meta_model.used_dtypes[name]), self._device)
        return _BlankMatrix(torch.zeros(0), torch.zeros(0), rows, columns)

    def _weight(self, name: str, shape: list[int], allocate: Allocate) -> Tensor:
        meta_model = self._meta_model
        like, kept, used = meta_model.state[name], meta_model.kept_dtypes[name], meta_model.used_dtypes[name]
        if not isinstance(like, nn.Parameter):
            return like.detach().to(self._device, used, copy=True)
        master = nn.Parameter(allocate(shape, kept), like.requires_grad)
        master.grad = allocate(shape, kept) if like.requires_grad else None
        return precision.working_copy(master, used, allocate(shape, used) if used != kept else None)
