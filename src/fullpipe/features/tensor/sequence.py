"""Sequence parallelism (Korthikanti et al., 2022): outside attention and the MLP, the tokens are sharded.

A sequence is padded to a multiple of the group's size. Flattened, its tokens are then sharded as features are.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.features.tensor.collectives import TensorParallelGroup, group_by_id
from fullpipe.models import compat
from fullpipe.models.blocks import call_with_hidden, get_input_hidden, get_output_hidden, replace_output_hidden
from fullpipe.models.inspection.structure import ShardedTensorSpec, TensorSpec


class SequenceParallel:
    """Shards hidden states along the sequence over a tensor-parallel group, and all-gathers them again.

    It is active while a block runs on a shard of sequences whose full length is `length`, and not in generation.
    Compiled code reads only `is_active`, as it would be compiled again for each length.
    """

    def __init__(self, group: TensorParallelGroup) -> None:
        self.group, self._size = group, group.rank_and_size[1]
        self.is_active, self.length, self.regathers = False, 0, False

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

    def reduce_scatter(self, partial_sum: Tensor) -> Tensor:
        """Returns this rank's tokens of the sum over the ranks."""
        if torch.compiler.is_compiling():
            shard: Tensor = _reduce_scatter_op(partial_sum, self.group.id)
            return shard
        return self.split(partial_sum, reduce=True)

    def join(self, shard: Tensor, length: int, partial_grad: bool = False) -> Tensor:
        """All-gathers the tokens, cut to `length`. With `partial_grad`, the gradient is reduce-scattered, not split."""
        flat = shard.flatten(1)
        gather = self.group.gather_to_region if partial_grad else self.group.gather_from_region
        full = gather(flat, flat.shape[1] * self._size)
        return full.view(len(shard), -1, *shard.shape[2:])[:, :length].contiguous()

    def run(self, length: int, recomputed: bool, block: Callable[[Any], Any], shard: Any) -> Any:
        """Runs `block` on a shard of sequences whose full length is `length`."""
        outer = self.is_active, self.length, self.regathers
        self.is_active, self.length, self.regathers = True, length, torch.is_grad_enabled() and not recomputed
        try:
            return block(shard)
        finally:
            self.is_active, self.length, self.regathers = outer

    def run_sublayer(
        self, partial_grad: bool, output_is_sharded: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs an attention or MLP module's `forward` on all-gathered tokens, and returns this rank's shard.

        The gathered input is freed after the forward pass, and gathered again just before the backward pass reads it.
        """
        if not self.is_active:
            return forward(*args, **kwargs)
        shard = get_input_hidden(args, kwargs)
        full = self.join(shard, self.length, partial_grad)
        version = compat.version_of(full) if self.regathers else None
        result = call_with_hidden(forward, full, args, kwargs)
        output = get_output_hidden(result) if output_is_sharded else self.split(get_output_hidden(result))
        if self.regathers and compat.version_of(full) == version and output.requires_grad:
            output = _Regather.apply(output, shard.detach(), [full], self)
        return replace_output_hidden(result, output)


# To the compiler these two are opaque, so that one graph serves the lengths that need padding and those that do not.
@torch.library.custom_op("fullpipe::reduce_scatter_tokens", mutates_args=())
def _reduce_scatter_op(partial_sum: Tensor, group_id: int) -> Tensor:
    return SequenceParallel(group_by_id(group_id)).split(partial_sum, reduce=True)


@torch.library.custom_op("fullpipe::all_gather_tokens", mutates_args=())
def _all_gather_op(shard: Tensor, group_id: int, length: int) -> Tensor:
    return SequenceParallel(group_by_id(group_id)).join(shard, length)


@_reduce_scatter_op.register_fake
def _(partial_sum: Tensor, group_id: int) -> Tensor:
    (rows, length, *rest), size = partial_sum.shape, group_by_id(group_id).rank_and_size[1]
    return partial_sum.new_empty(rows, (length + size - 1) // size, *rest)


@_all_gather_op.register_fake
def _(shard: Tensor, group_id: int, length: int) -> Tensor:
    return shard.new_empty(shard.shape[0], length, *shard.shape[2:])


def _setup_op_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.group_id, ctx.length = inputs[1], inputs[0].shape[1]


_reduce_scatter_op.register_autograd(
    lambda ctx, grad: (_all_gather_op(grad, ctx.group_id, ctx.length), None), setup_context=_setup_op_context
)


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
