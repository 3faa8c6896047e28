"""A block's weights under FSDP: each replica has some rows of each, and gathers the rest when it needs them.

A large weight is gathered straight into the memory that the model reads, and its gradient is reduced where it lies, so
neither is ever held twice. Only the small ones share a message, through a copy.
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

_SMALL = 1 / 64  # of a block's values


class FSDPParam:
    """Of one weight. `master` only adds up its whole gradient, and `working` has values only while it is gathered."""

    def __init__(self, name: str, value: Tensor, master: Tensor, working: Tensor, slices: DTensorFactory) -> None:
        self.name, self.master, self.working, self._slices = name, master, working, slices
        self.group = slices.replica_group(name)
        self._ranks, self._rank = self.group.size(), self.group.rank()
        self._rows = -(-len(value) // self._ranks)  # as torch.chunk splits
        self.local_shard = self._own(value.detach()).to(master.device, master.dtype, copy=True).contiguous()
        self.parameter = nn.Parameter(slices.from_fsdp_shard(name, self.local_shard), master.requires_grad)
        # Autograd may have saved views of this, so it stays, and only its memory comes and goes.
        self.unsharded = working.new_empty(self._ranks * self._rows, *value.shape[1:], requires_grad=False)
        self._view, self._absent = (
            self.unsharded[: len(value)],
            placeholder_like(working.data, torch.nan, *_kind(working)),
        )
        self.reshard()

    def alloc_gather_buffer(self) -> Tensor:
        """Room for all the values, a row for each replica, with this one's in place."""
        self.unsharded.untyped_storage().resize_(self.unsharded.nbytes)
        self._own(self._view).copy_(self.local_shard)
        return self.unsharded.view(self._ranks, -1)

    def use_unsharded(self) -> None:
        self.working.data = self._view

    def reshard(self) -> None:
        self.working.data = self._absent
        self.unsharded.untyped_storage().resize_(0)

    def pop_unsharded_grad(self) -> Tensor:
        """A row for each replica."""
        grad, self.master.grad = self.master.grad, None
        if grad is None or grad.shape != self.unsharded.shape:
            found, grad = grad, self.unsharded.new_zeros(self.unsharded.shape, dtype=self.master.dtype)
            if found is not None:
                grad[: len(found)] = found
        return grad.contiguous().view(self._ranks, -1)

    def accumulate_sharded_grad(self, row: Tensor) -> None:
        own = row[: self.local_shard.numel()].view(self.local_shard.shape)
        if self.parameter.grad is None:
            self.parameter.grad = self._slices.from_fsdp_shard(self.name, own.clone())
        else:
            local_tensor(self.parameter.grad).add_(own)

    def release_master_weight(self) -> None:
        """Keep the values only in the type that is computed in."""
        self.local_shard = self.local_shard.to(self.working.dtype)
        blank = placeholder_like(self.local_shard, torch.nan, *_kind(self.master))
        self.parameter = nn.Parameter(self._slices.from_fsdp_shard(self.name, blank), self.parameter.requires_grad)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor[self._rank * self._rows : (self._rank + 1) * self._rows]


def _kind(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


class FSDPParamGroup:
    """Weights that are gathered and reduced together. Asking again for what is done, or under way, does nothing."""

    def __init__(self, shards: Sequence[FSDPParam]) -> None:
        self.params = shards
        self._gathers: list[tuple[Any, Sequence[Tensor], Tensor]] | None = None  # None while it holds only its shards
        self._reductions: list[tuple[Any, Sequence[FSDPParam], Tensor]] = []
        self._on_nccl = "nccl" in dist.get_backend_config(shards[0].group)

    def unshard(self) -> None:
        if self._gathers is None:
            self._gathers = []
            for bucket in self._buckets(self.params):
                flat = _side_by_side(parts := [shard.alloc_gather_buffer() for shard in bucket])
                group = bucket[0].group
                self._gathers.append((compat.start_all_gather(flat.view(-1), flat[group.rank()], group), parts, flat))

    def wait_for_unshard(self) -> None:
        while self._gathers:
            work, parts, flat = self._gathers.pop(0)
            watchdog.wait(work)
            if len(parts) > 1:
                for part, gathered in zip(parts, flat.split([part.shape[1] for part in parts], 1), strict=True):
                    part.copy_(gathered)
        for shard in self.params:
            shard.use_unsharded()

    def reshard(self) -> None:
        if self._gathers is not None:
            self.wait_for_unshard()
            for shard in self.params:
                shard.reshard()
            self._gathers = None

    def reduce_grads(self) -> None:
        """Each micro-batch's loss is scaled by its share of all replicas' tokens, so the gradients are summed."""
        for bucket in self._buckets([shard for shard in self.params if shard.master.requires_grad]):
            flat = _side_by_side([shard.pop_unsharded_grad() for shard in bucket])
            own = flat[(group := bucket[0].group).rank()]
            if self._on_nccl:
                work = compat.start_reduce_scatter(own, flat.view(-1), group)
            else:  # Gloo's own reduce-scatter is an all-reduce of a copy
                work = dist.all_reduce(flat, group=group, async_op=True)
            self._reductions.append((work, bucket, own))

    def wait_for_reduce_grads(self) -> None:
        while self._reductions:
            work, bucket, own = self._reductions.pop(0)
            watchdog.wait(work)
            widths = [shard.unsharded.numel() // shard.group.size() for shard in bucket]
            for shard, row in zip(bucket, own.split(widths), strict=True):
                shard.accumulate_sharded_grad(row)

    def _buckets(self, shards: Sequence[FSDPParam]) -> Iterator[list[FSDPParam]]:
        small: dict[object, list[FSDPParam]] = {}
        limit = _SMALL * sum(shard.unsharded.numel() for shard in self.params)
        for shard in (shard for shard in shards if shard.unsharded.numel()):
            if shard.unsharded.numel() < limit:
                small.setdefault((shard.master.dtype, shard.working.dtype, id(shard.group)), []).append(shard)
            else:
                yield [shard]
        yield from small.values()


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
