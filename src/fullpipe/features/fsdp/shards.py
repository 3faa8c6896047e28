"""A block's weights under FSDP: each replica has some rows of each, and gathers the rest when it needs them.

A large weight is gathered straight into the memory that the model reads, and its gradient is reduced where it lies, so
neither is ever held twice. Only the small ones share a message, through a copy.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fullpipe.distributed.dtensors import Slices, local
from fullpipe.launch import watchdog
from fullpipe.models import compat
from fullpipe.models.tensors import stand_in

_SMALL = 1 / 64  # of a block's values


class Shard:
    """Of one weight. `master` only adds up its whole gradient, and `working` has values only while it is gathered."""

    def __init__(self, name: str, value: Tensor, master: Tensor, working: Tensor, slices: Slices) -> None:
        self.name, self.master, self.working, self._slices = name, master, working, slices
        self.group = slices.replicas(name)
        self._ranks, self._rank = self.group.size(), self.group.rank()
        self._rows = -(-len(value) // self._ranks)  # as torch.chunk splits
        self.values = self._own(value.detach()).to(master.device, master.dtype, copy=True).contiguous()
        self.parameter = nn.Parameter(slices.sharded(name, self.values), master.requires_grad)
        # Autograd may have saved views of this, so it stays, and only its memory comes and goes.
        self.whole = working.new_empty(self._ranks * self._rows, *value.shape[1:], requires_grad=False)
        self._view, self._absent = self.whole[: len(value)], stand_in(working.data, torch.nan, *_kind(working))
        self.take_back()

    def spread(self) -> Tensor:
        """Room for all the values, a row for each replica, with this one's in place."""
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        self._own(self._view).copy_(self.values)
        return self.whole.view(self._ranks, -1)

    def lend(self) -> None:
        self.working.data = self._view

    def take_back(self) -> None:
        self.working.data = self._absent
        self.whole.untyped_storage().resize_(0)

    def take_gradient(self) -> Tensor:
        """A row for each replica."""
        grad, self.master.grad = self.master.grad, None
        if grad is None or grad.shape != self.whole.shape:
            found, grad = grad, self.whole.new_zeros(self.whole.shape, dtype=self.master.dtype)
            if found is not None:
                grad[: len(found)] = found
        return grad.contiguous().view(self._ranks, -1)

    def add_gradient(self, row: Tensor) -> None:
        own = row[: self.values.numel()].view(self.values.shape)
        if self.parameter.grad is None:
            self.parameter.grad = self._slices.sharded(self.name, own.clone())
        else:
            local(self.parameter.grad).add_(own)

    def give_up_master(self) -> None:
        """Keep the values only in the type that is computed in."""
        self.values = self.values.to(self.working.dtype)
        blank = stand_in(self.values, torch.nan, *_kind(self.master))
        self.parameter = nn.Parameter(self._slices.sharded(self.name, blank), self.parameter.requires_grad)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor[self._rank * self._rows : (self._rank + 1) * self._rows]


def _kind(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


class Unit:
    """Weights that are gathered and reduced together. Asking again for what is done, or under way, does nothing."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._gathers: list[tuple[Any, Sequence[Tensor], Tensor]] | None = None  # None while it holds only its shards
        self._reductions: list[tuple[Any, Sequence[Shard], Tensor]] = []
        self._on_nccl = "nccl" in dist.get_backend_config(shards[0].group)

    def gather(self) -> None:
        if self._gathers is None:
            self._gathers = []
            for bucket in self._buckets(self.shards):
                flat = _side_by_side(parts := [shard.spread() for shard in bucket])
                group = bucket[0].group
                self._gathers.append((compat.start_all_gather(flat.view(-1), flat[group.rank()], group), parts, flat))

    def await_gather(self) -> None:
        while self._gathers:
            work, parts, flat = self._gathers.pop(0)
            watchdog.wait(work)
            if len(parts) > 1:
                for part, gathered in zip(parts, flat.split([part.shape[1] for part in parts], 1), strict=True):
                    part.copy_(gathered)
        for shard in self.shards:
            shard.lend()

    def take_back(self) -> None:
        if self._gathers is not None:
            self.await_gather()
            for shard in self.shards:
                shard.take_back()
            self._gathers = None

    def reduce(self) -> None:
        """Each micro-batch's loss is scaled by its share of all replicas' tokens, so the gradients are summed."""
        for bucket in self._buckets([shard for shard in self.shards if shard.master.requires_grad]):
            flat = _side_by_side([shard.take_gradient() for shard in bucket])
            own = flat[(group := bucket[0].group).rank()]
            if self._on_nccl:
                work = compat.start_reduce_scatter(own, flat.view(-1), group)
            else:  # Gloo's own reduce-scatter is an all-reduce of a copy
                work = dist.all_reduce(flat, group=group, async_op=True)
            self._reductions.append((work, bucket, own))

    def await_reduce(self) -> None:
        while self._reductions:
            work, bucket, own = self._reductions.pop(0)
            watchdog.wait(work)
            widths = [shard.whole.numel() // shard.group.size() for shard in bucket]
            for shard, row in zip(bucket, own.split(widths), strict=True):
                shard.add_gradient(row)

    def _buckets(self, shards: Sequence[Shard]) -> Iterator[list[Shard]]:
        small: dict[object, list[Shard]] = {}
        limit = _SMALL * sum(shard.whole.numel() for shard in self.shards)
        for shard in (shard for shard in shards if shard.whole.numel()):
            if shard.whole.numel() < limit:
                small.setdefault((shard.master.dtype, shard.working.dtype, id(shard.group)), []).append(shard)
            else:
                yield [shard]
        yield from small.values()


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
