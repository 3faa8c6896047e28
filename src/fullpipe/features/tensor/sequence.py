"""Sequence parallelism (Korthikanti et al., 2022): outside attention and the MLP, each rank has a part of the tokens.

A row is padded to a multiple of the group's size. Flattened, its tokens are then split as features are.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.features.tensor.sequence_plan import Sublayer
from fullpipe.models.blocks import call_with_hidden, get_input_hidden, get_output_hidden, replace_output_hidden
from fullpipe.models.inspection.structure import ShardedTensorSpec, TensorSpec
from fullpipe.models.wrapping import Wrapper


class SequenceParallel:
    """`length` is that of the whole rows while a block runs on parts of them, and 0 while the model generates."""

    def __init__(self, group: TensorParallelGroup) -> None:
        self.group, self._size = group, group.rank_and_size[1]
        self.length, self.regathers = 0, False

    def spec(self, whole: TensorSpec) -> TensorSpec:
        rows, length, *rest = whole.shape
        return ShardedTensorSpec((rows, -(-length // self._size), *rest), whole.dtype)

    def split(self, whole: Tensor, summing: bool = False) -> Tensor:
        """With `summing`, the ranks each have a term of the whole."""
        missing = -whole.shape[1] % self._size
        flat = (nn.functional.pad(whole.movedim(1, -1), (0, missing)).movedim(-1, 1) if missing else whole).flatten(1)
        part = self.group.reduce_scatter_from_region(flat) if summing else self.group.scatter_to_region(flat)
        return part.view(len(whole), -1, *whole.shape[2:])

    def join(self, part: Tensor, length: int, shared: bool = False) -> Tensor:
        """With `shared`, the ranks will each have a term of the result's gradient."""
        flat = part.flatten(1)
        whole = (self.group.gather_to_region if shared else self.group.gather_from_region)(
            flat, flat.shape[1] * self._size
        )
        return whole.view(len(part), -1, *part.shape[2:])[:, :length].contiguous()

    def run(self, length: int, recomputed: bool, block: Callable[[Any], Any], part: Any) -> Any:
        outer = self.length, self.regathers
        self.length, self.regathers = length, torch.is_grad_enabled() and not recomputed
        try:
            return block(part)
        finally:
            self.length, self.regathers = outer


class GatherSequence(Wrapper):
    """Around a mixer. Its whole input is freed after F, and gathered again just before its backward reads it."""

    def __init__(self, sequence: SequenceParallel, mixer: Sublayer) -> None:
        self._sequence, self._shared, self._scatters = (
            sequence,
            bool(mixer.input_layers),
            mixer.output_layer is not None,
        )

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        sequence = self._sequence
        if not (length := sequence.length):
            return self.inner(*args, **kwargs)
        whole = sequence.join(part := get_input_hidden(args, kwargs), length, self._shared)
        regathers = not torch.compiler.is_compiling() and sequence.regathers
        version = whole._version if regathers else None
        result = call_with_hidden(self.inner, whole, args, kwargs)
        made = get_output_hidden(result) if self._scatters else sequence.split(get_output_hidden(result))
        if regathers and whole._version == version and made.requires_grad:
            made = _Regather.apply(made, part.detach(), [whole], sequence)
        return replace_output_hidden(result, made)


class _Regather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: Tensor, part: Tensor, box: list[Tensor], sequence: SequenceParallel) -> Tensor:
        ctx.save_for_backward(part)
        ctx.whole, ctx.sequence = box[0].data, sequence
        sequence.group.free_storage(ctx.whole)
        return made.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        whole, ctx.whole = ctx.whole, None
        ctx.sequence.group.restore_storage(whole, ctx.sequence.join(ctx.saved_tensors[0], whole.shape[1]))
        return grad, None, None, None
