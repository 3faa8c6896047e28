"""Sequence parallelism (Korthikanti et al., 2022): outside attention and the MLP, the tokens are sharded.

A sequence is padded to a multiple of the group's size. Flattened, its tokens are then sharded as features are.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.models import compat
from fullpipe.models.blocks import call_with_hidden, get_input_hidden, get_output_hidden, replace_output_hidden
from fullpipe.models.inspection.structure import ShardedTensorSpec, TensorSpec


class SequenceParallel:
    """Shards hidden states along the sequence over a tensor-parallel group, and all-gathers them again.

    `length` is the full sequence length while a block runs on a shard, and 0 otherwise, as in generation.
    """

    def __init__(self, group: TensorParallelGroup) -> None:
        self.group, self._size = group, group.rank_and_size[1]
        self.length, self.regathers = 0, False

    def spec(self, full: TensorSpec) -> TensorSpec:
        """Returns the spec of this rank's shard of a hidden state."""
        rows, length, *rest = full.shape
        return ShardedTensorSpec((rows, -(-length // self._size), *rest), full.dtype)

    def split(self, full: Tensor, reduce: bool = False) -> Tensor:
        """Returns this rank's tokens. With `reduce`, `full` is a partial sum and is reduce-scattered."""
        missing = -full.shape[1] % self._size
        flat = (nn.functional.pad(full.movedim(1, -1), (0, missing)).movedim(-1, 1) if missing else full).flatten(1)
        shard = self.group.reduce_scatter_from_region(flat) if reduce else self.group.scatter_to_region(flat)
        return shard.view(len(full), -1, *full.shape[2:])

    def join(self, shard: Tensor, length: int, partial_grad: bool = False) -> Tensor:
        """All-gathers the tokens, cut to `length`. With `partial_grad`, the gradient is reduce-scattered, not split."""
        flat = shard.flatten(1)
        gather = self.group.gather_to_region if partial_grad else self.group.gather_from_region
        full = gather(flat, flat.shape[1] * self._size)
        return full.view(len(shard), -1, *shard.shape[2:])[:, :length].contiguous()

    def run(self, length: int, recomputed: bool, block: Callable[[Any], Any], shard: Any) -> Any:
        """Runs `block` on a shard of sequences whose full length is `length`."""
        outer = self.length, self.regathers
        self.length, self.regathers = length, torch.is_grad_enabled() and not recomputed
        try:
            return block(shard)
        finally:
            self.length, self.regathers = outer

    def run_sublayer(
        self, partial_grad: bool, output_is_sharded: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs an attention or MLP module's `forward` on all-gathered tokens, and returns this rank's shard.

        The gathered input is freed after the forward pass, and gathered again just before the backward pass reads it.
        """
        if not self.length:
            return forward(*args, **kwargs)
        shard = get_input_hidden(args, kwargs)
        full = self.join(shard, self.length, partial_grad)
        regathers = not torch.compiler.is_compiling() and self.regathers
        version = compat.version_of(full) if regathers else None
        result = call_with_hidden(forward, full, args, kwargs)
        output = get_output_hidden(result) if output_is_sharded else self.split(get_output_hidden(result))
        if regathers and compat.version_of(full) == version and output.requires_grad:
            output = _Regather.apply(output, shard.detach(), [full], self)
        return replace_output_hidden(result, output)


class _Regather(torch.autograd.Function):
    """Frees a sublayer's gathered input, and all-gathers it again when the gradient of its output arrives."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, shard: Tensor, box: list[Tensor], sequence: SequenceParallel) -> Tensor:
        ctx.save_for_backward(shard)
        ctx.full, ctx.sequence = box[0].data, sequence
        sequence.group.free_storage(ctx.full)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        full, ctx.full = ctx.full, None
        ctx.sequence.group.restore_storage(full, ctx.sequence.join(ctx.saved_tensors[0], full.shape[1]))
        return grad, None, None, None
