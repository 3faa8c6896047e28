"""The collectives of tensor parallelism, each with its mirror image as its backward pass.

| | forward | backward |
| `replicate` | identity | all-reduce |
| `add_up` | all-reduce | identity |
| `gather` | all-gather | slice |
| `slice` | slice | all-gather |
| `gather_shared` | all-gather | reduce-scatter |
| `scatter_sum` | reduce-scatter | all-gather |
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fullpipe.features.tensor.plan import chunk_range

_MIRRORS = {"keep": "sum", "sum": "keep", "join": "cut", "cut": "join", "share": "scatter", "scatter": "share"}
_groups: "WeakValueDictionary[int, TensorParallelGroup]" = WeakValueDictionary()
_numbers = count()


class _Mirrored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: "TensorParallelGroup", how: str, width: int) -> Tensor:
        ctx.mirror = group, _MIRRORS[how], width
        return group.run_collective(
            tensor, how, width
        ).detach()  # no longer a view, so the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        group, how, width = ctx.mirror
        # The gradient is copied because a deferred weight gradient may still read it.
        grad = grad.clone(memory_format=torch.contiguous_format) if how == "sum" else grad
        return group.run_collective(grad, how, width), None, None, None


class _Traced(torch.autograd.Function):
    """To the compiler, an exchange is an opaque op that names its group by a number."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, number: int, how: str, width: int, own: int) -> Tensor:
        ctx.mirror = number, _MIRRORS[how], width, own
        return tensor.clone() if how == "keep" else _exchange(tensor, number, how, width, own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        number, how, width, own = ctx.mirror
        return grad if how == "keep" else _exchange(grad, number, how, width, own), None, None, None, None


@torch.library.custom_op("fullpipe::exchange", mutates_args=())
def _exchange(tensor: Tensor, number: int, how: str, width: int, own: int) -> Tensor:
    result = _groups[number].run_collective(tensor.clone() if how == "sum" else tensor, how, width)
    return result.clone() if how == "cut" else result  # an op's result may be no view of its input


@_exchange.register_fake
def _(tensor: Tensor, number: int, how: str, width: int, own: int) -> Tensor:
    return tensor.new_empty(*tensor.shape[:-1], own if how in ("cut", "scatter") else width)


class TensorParallelGroup:
    """Tensors are split along their last dimension, whose whole size is `width`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._group, self._size, self._rank = mesh.get_group(), mesh.size(), mesh.get_local_rank()
        self._number = next(_numbers)
        _groups[self._number] = self

    @property
    def rank_and_size(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        return self._rank, self._size

    def shard_range(self, width: int) -> tuple[int, int]:
        return chunk_range(width, self._size, self._rank)

    def copy_to_region(self, whole: Tensor) -> Tensor:
        return self._apply(whole, "keep", whole.shape[-1])

    def reduce_from_region(self, term: Tensor) -> Tensor:
        """May overwrite `term`."""
        return self._apply(term, "sum", term.shape[-1])

    def gather_from_region(self, part: Tensor, width: int) -> Tensor:
        return self._apply(part, "join", width)

    def scatter_to_region(self, whole: Tensor) -> Tensor:
        return self._apply(whole, "cut", whole.shape[-1])

    def gather_to_region(self, part: Tensor, width: int) -> Tensor:
        """`replicate` of `gather`, with less traffic."""
        return self._apply(part, "share", width)

    def reduce_scatter_from_region(self, term: Tensor) -> Tensor:
        """`slice` of `add_up`, with less traffic. The ranks must divide the width."""
        return self._apply(term, "scatter", term.shape[-1])

    def free_storage(self, whole: Tensor) -> None:
        """Free a gathered tensor's memory, though autograd has saved it."""
        whole.untyped_storage().resize_(0)

    def restore_storage(self, whole: Tensor, values: Tensor) -> None:
        whole.untyped_storage().resize_(values.untyped_storage().nbytes())
        whole.copy_(values)

    def run_collective(self, tensor: Tensor, how: str, width: int) -> Tensor:
        """Outside autograd. A sum may be taken in place."""
        if how == "sum":
            return self.all_reduce(tensor.contiguous())
        if how == "scatter":
            return self._reduce_scatter(tensor)
        return (
            tensor if how == "keep" else self._local_shard(tensor) if how == "cut" else self._all_gather(tensor, width)
        )

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place, and outside autograd."""
        dist.all_reduce(tensor, op, self._group)
        return tensor

    def _apply(self, tensor: Tensor, how: str, width: int) -> Tensor:
        result: Tensor
        if torch.compiler.is_compiling():
            result = _Traced.apply(tensor, self._number, how, width, self.shard_range(width)[1])
        else:
            result = _Mirrored.apply(tensor, self, how, width)
        return result

    def _reduce_scatter(self, term: Tensor) -> Tensor:
        parts = [part.contiguous() for part in term.chunk(self._size, -1)]
        dist.reduce_scatter(own := torch.empty_like(parts[0]), parts, group=self._group)
        return own

    def _local_shard(self, whole: Tensor) -> Tensor:
        return whole.narrow(-1, *self.shard_range(whole.shape[-1])).contiguous()

    def _all_gather(self, part: Tensor, width: int) -> Tensor:
        missing = chunk_range(width, self._size, 0)[1] - part.shape[-1]
        padded = (nn.functional.pad(part, (0, missing)) if missing else part).contiguous()
        parts = [torch.empty_like(padded) for _ in range(self._size)]
        dist.all_gather(parts, padded, self._group)
        return torch.cat([part[..., : chunk_range(width, self._size, rank)[1]] for rank, part in enumerate(parts)], -1)
