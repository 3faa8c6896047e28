"""Sharded weights under FSDP: each replica has some rows of each weight, and all-gathers the rest when it needs them.

A large weight is all-gathered straight into the memory that the model reads, and its gradient is reduce-scattered in
place, so neither is ever held twice. Only small weights are copied into a shared bucket.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fullpipe.distributed.dtensors import DTensorFactory, local_tensor
from fullpipe.launch import watchdog
from fullpipe.models import compat
from fullpipe.models.tensors import placeholder_like

_BUCKETED_BELOW = 1 / 64  # the fraction of a group's elements under which a weight shares a collective


class FSDPParam:
    """One weight under FSDP. `parameter` is the sharded DTensor that the optimizer sees.

    `working` is what the model computes with, and has values only while it is unsharded. `master` has no values, and
    only accumulates the unsharded gradient.
    """

    def __init__(self, name: str, value: Tensor, master: Tensor, working: Tensor, dtensors: DTensorFactory) -> None:
        self.name = name
        self.master, self.working = master, working
        self._dtensors = dtensors
        self.group = dtensors.replica_group(name)
        self._num_ranks, self._rank = self.group.size(), self.group.rank()
        self._rows_per_rank = -(-len(value) // self._num_ranks)  # as torch.chunk splits
        self.local_shard = self._local_rows(value.detach()).to(master.device, master.dtype, copy=True).contiguous()
        self.parameter = nn.Parameter(dtensors.from_fsdp_shard(name, self.local_shard), master.requires_grad)
        # Autograd may have saved views of this tensor, so it stays, and only its storage is freed and allocated.
        self.unsharded = working.new_empty(self._num_ranks * self._rows_per_rank, *value.shape[1:], requires_grad=False)
        self._unpadded = self.unsharded[: len(value)]
        self._placeholder = placeholder_like(working.data, torch.nan, working.dtype, working.device)
        self.reshard()

    def alloc_gather_buffer(self) -> Tensor:
        """Allocates the unsharded storage, copies the local shard in, and returns it with one row for each rank."""
        self.unsharded.untyped_storage().resize_(self.unsharded.nbytes)
        self._local_rows(self._unpadded).copy_(self.local_shard)
        return self.unsharded.view(self._num_ranks, -1)

    def use_unsharded(self) -> None:
        self.working.data = self._unpadded

    def reshard(self) -> None:
        """Frees the all-gathered values, and points the model's weight at a NaN placeholder."""
        self.working.data = self._placeholder
        self.unsharded.untyped_storage().resize_(0)

    def pop_unsharded_grad(self) -> Tensor:
        """Removes the unsharded gradient from `master`, and returns it zero-padded with one row for each rank."""
        grad, self.master.grad = self.master.grad, None
        if grad is None or grad.shape != self.unsharded.shape:
            unpadded, grad = grad, self.unsharded.new_zeros(self.unsharded.shape, dtype=self.master.dtype)
            if unpadded is not None:
                grad[: len(unpadded)] = unpadded
        return grad.contiguous().view(self._num_ranks, -1)

    def accumulate_sharded_grad(self, row: Tensor) -> None:
        """Adds this rank's flat, padded row of the reduced gradient to the sharded parameter's `.grad`."""
        grad = row[: self.local_shard.numel()].view(self.local_shard.shape)
        if self.parameter.grad is None:
            self.parameter.grad = self._dtensors.from_fsdp_shard(self.name, grad.clone())
        else:
            local_tensor(self.parameter.grad).add_(grad)

    def release_master_weight(self) -> None:
        """Keeps the local shard only in the compute dtype, for an optimizer that has the master weights on the CPU."""
        self.local_shard = self.local_shard.to(self.working.dtype)
        placeholder = placeholder_like(self.local_shard, torch.nan, self.master.dtype, self.master.device)
        sharded = self._dtensors.from_fsdp_shard(self.name, placeholder)
        self.parameter = nn.Parameter(sharded, self.parameter.requires_grad)

    def _local_rows(self, tensor: Tensor) -> Tensor:
        return tensor[self._rank * self._rows_per_rank : (self._rank + 1) * self._rows_per_rank]


class FSDPParamGroup:
    """Weights that are unsharded and reduced together, such as a block's. A repeated unshard is a no-op."""

    def __init__(self, params: Sequence[FSDPParam]) -> None:
        self.params = params
        self._gathers: list[tuple[Any, Sequence[Tensor], Tensor]] | None = None  # None while sharded
        self._reductions: list[tuple[Any, Sequence[FSDPParam], Tensor]] = []
        self._on_nccl = "nccl" in dist.get_backend_config(params[0].group)

    def unshard(self) -> None:
        """Starts all-gathering the weights without waiting."""
        if self._gathers is None:
            self._gathers = []
            for bucket in self._buckets(self.params):
                buffers = [param.alloc_gather_buffer() for param in bucket]
                flat = _concat_columns(buffers)
                group = bucket[0].group
                self._gathers.append((compat.start_all_gather(flat.view(-1), flat[group.rank()], group), buffers, flat))

    def wait_for_unshard(self) -> None:
        """Waits for the all-gathers, and points the model at the unsharded weights."""
        while self._gathers:
            work, buffers, flat = self._gathers.pop(0)
            watchdog.wait(work)
            if len(buffers) > 1:
                widths = [buffer.shape[1] for buffer in buffers]
                for buffer, gathered in zip(buffers, flat.split(widths, 1), strict=True):
                    buffer.copy_(gathered)
        for param in self.params:
            param.use_unsharded()

    def reshard(self) -> None:
        """Frees the unsharded weights, after waiting for any pending all-gather."""
        if self._gathers is not None:
            self.wait_for_unshard()
            for param in self.params:
                param.reshard()
            self._gathers = None

    def reduce_grads(self) -> None:
        """Starts reduce-scattering the gradients as sums, since each loss is weighted by its share of all tokens."""
        for bucket in self._buckets([param for param in self.params if param.master.requires_grad]):
            flat = _concat_columns([param.pop_unsharded_grad() for param in bucket])
            group = bucket[0].group
            local_row = flat[group.rank()]
            if self._on_nccl:
                work = compat.start_reduce_scatter(local_row, flat.view(-1), group)
            else:  # Gloo's own reduce-scatter is an all-reduce of a copy
                work = dist.all_reduce(flat, group=group, async_op=True)
            self._reductions.append((work, bucket, local_row))

    def wait_for_reduce_grads(self) -> None:
        """Waits for the reduce-scatters, and adds the results to the sharded gradients."""
        while self._reductions:
            work, bucket, local_row = self._reductions.pop(0)
            watchdog.wait(work)
            widths = [param.unsharded.numel() // param.group.size() for param in bucket]
            for param, row in zip(bucket, local_row.split(widths), strict=True):
                param.accumulate_sharded_grad(row)

    def _buckets(self, params: Sequence[FSDPParam]) -> Iterator[list[FSDPParam]]:
        """Yields the weights of each collective: a large weight alone, and small ones together by dtype and group."""
        small: dict[object, list[FSDPParam]] = {}
        limit = _BUCKETED_BELOW * sum(param.unsharded.numel() for param in self.params)
        for param in (param for param in params if param.unsharded.numel()):
            if param.unsharded.numel() < limit:
                small.setdefault((param.master.dtype, param.working.dtype, id(param.group)), []).append(param)
            else:
                yield [param]
        yield from small.values()


def _concat_columns(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
