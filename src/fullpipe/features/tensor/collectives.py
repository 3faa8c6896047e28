"""The differentiable collectives of tensor parallelism, named as in Megatron's `mappings.py`."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fullpipe.features.tensor.plan import chunk_range

# A custom op's arguments cannot be objects, so a compiled graph names its group by an id. Each group adds only its own
# entry, which goes when the group does.
_groups_by_id: "WeakValueDictionary[int, TensorParallelGroup]" = WeakValueDictionary()
_group_ids = count()


class _Collective(torch.autograd.Function):
    """Runs the collective `kind` in the forward pass and `backward_kind` in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, kind: str, backward_kind: str, width: int) -> Any:
        ctx.backward_args = group, backward_kind, width
        # Detached, the result is no view, so the model may change it in place.
        return group.run_collective(tensor, kind, width).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        group, kind, width = ctx.backward_args
        if kind == "all_reduce":  # it works in place, and a deferred weight gradient may still read `grad`
            grad = grad.clone(memory_format=torch.contiguous_format)
        return group.run_collective(grad, kind, width), None, None, None, None


class _CompiledCollective(torch.autograd.Function):
    """The form of `_Collective` under torch.compile, to which a collective is an opaque custom op."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group_id: int, kind: str, backward_kind: str, width: int, local_width: int
    ) -> Tensor:
        ctx.backward_args = group_id, backward_kind, width, local_width
        return tensor.clone() if kind == "identity" else _collective_op(tensor, group_id, kind, width, local_width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None, None]:
        group_id, kind, width, local_width = ctx.backward_args
        if kind != "identity":
            grad = _collective_op(grad, group_id, kind, width, local_width)
        return grad, None, None, None, None, None


@torch.library.custom_op("fullpipe::exchange", mutates_args=())
def _collective_op(tensor: Tensor, group_id: int, kind: str, width: int, local_width: int) -> Tensor:
    return _groups_by_id[group_id].run_collective(tensor.clone() if kind == "all_reduce" else tensor, kind, width)


@_collective_op.register_fake
def _(tensor: Tensor, group_id: int, kind: str, width: int, local_width: int) -> Tensor:
    return tensor.new_empty(*tensor.shape[:-1], local_width if kind in ("split", "reduce_scatter") else width)


def group_by_id(group_id: int) -> "TensorParallelGroup":
    return _groups_by_id[group_id]


class TensorParallelGroup:
    """The ranks of one tensor-parallel group. Tensors are sharded on their last dimension, of full size `width`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._group = mesh.get_group()
        self._size, self._rank = mesh.size(), mesh.get_local_rank()
        self.id = next(_group_ids)
        _groups_by_id[self.id] = self

    @property
    def rank_and_size(self) -> tuple[int, int]:
        return self._rank, self._size

    def shard_range(self, width: int) -> tuple[int, int]:
        """Returns the start and length of this rank's shard of a dimension of size `width`."""
        return chunk_range(width, self._size, self._rank)

    def copy_to_region(self, full: Tensor) -> Tensor:
        """Returns the tensor unchanged, and all-reduces its gradient."""
        return self._run_with_autograd(full, "identity", "all_reduce", full.shape[-1])

    def reduce_from_region(self, partial_sum: Tensor) -> Tensor:
        """All-reduces `partial_sum`, possibly in place, and passes the gradient through."""
        return self._run_with_autograd(partial_sum, "all_reduce", "identity", partial_sum.shape[-1])

    def gather_from_region(self, shard: Tensor, width: int) -> Tensor:
        """All-gathers the shards, and keeps this rank's shard of the gradient."""
        return self._run_with_autograd(shard, "all_gather", "split", width)

    def scatter_to_region(self, full: Tensor) -> Tensor:
        """Keeps this rank's shard of a replicated tensor, and all-gathers the gradient."""
        return self._run_with_autograd(full, "split", "all_gather", full.shape[-1])

    def gather_to_region(self, shard: Tensor, width: int) -> Tensor:
        """All-gathers the shards, and reduce-scatters the gradient."""
        return self._run_with_autograd(shard, "all_gather", "reduce_scatter", width)

    def reduce_scatter_from_region(self, partial_sum: Tensor) -> Tensor:
        """Reduce-scatters `partial_sum`, whose width the ranks must divide, and all-gathers the gradient."""
        return self._run_with_autograd(partial_sum, "reduce_scatter", "all_gather", partial_sum.shape[-1])

    def free_storage(self, full: Tensor) -> None:
        """Frees an all-gathered tensor's memory, although autograd has saved the tensor."""
        full.untyped_storage().resize_(0)

    def restore_storage(self, full: Tensor, values: Tensor) -> None:
        """Allocates the memory that `free_storage` freed again, and fills it with `values`."""
        full.untyped_storage().resize_(values.untyped_storage().nbytes())
        full.copy_(values)

    def run_collective(self, tensor: Tensor, kind: str, width: int) -> Tensor:
        """Runs the collective of that name outside autograd. An all-reduce may overwrite `tensor`."""
        if kind == "all_reduce":
            return self.all_reduce(tensor.contiguous())
        if kind == "reduce_scatter":
            return self._reduce_scatter(tensor)
        if kind == "all_gather":
            return self._all_gather(tensor, width)
        return self._local_shard(tensor) if kind == "split" else tensor

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduces the tensor in place, outside autograd, and returns it."""
        dist.all_reduce(tensor, op, self._group)
        return tensor

    def _run_with_autograd(self, tensor: Tensor, kind: str, backward_kind: str, width: int) -> Tensor:
        result: Tensor
        if torch.compiler.is_compiling():
            result = _CompiledCollective.apply(tensor, self.id, kind, backward_kind, width, self.shard_range(width)[1])
        else:
            result = _Collective.apply(tensor, self, kind, backward_kind, width)
        return result

    def _reduce_scatter(self, partial_sum: Tensor) -> Tensor:
        shards = [shard.contiguous() for shard in partial_sum.chunk(self._size, -1)]
        shard = torch.empty_like(shards[0])
        dist.reduce_scatter(shard, shards, group=self._group)
        return shard

    def _local_shard(self, full: Tensor) -> Tensor:
        # A view would keep the whole alive, and would lie at another offset on each rank, on which graphs are guarded.
        return full.narrow(-1, *self.shard_range(full.shape[-1])).clone(memory_format=torch.contiguous_format)

    def _all_gather(self, shard: Tensor, width: int) -> Tensor:
        lengths = [chunk_range(width, self._size, rank)[1] for rank in range(self._size)]
        missing = lengths[0] - shard.shape[-1]
        padded = (nn.functional.pad(shard, (0, missing)) if missing else shard).contiguous()
        shards = [torch.empty_like(padded) for _ in range(self._size)]
        dist.all_gather(shards, padded, self._group)
        return torch.cat([shard[..., :length] for shard, length in zip(shards, lengths, strict=True)], -1)
