"""Between the plain slices that a stage computes with and the DTensors that the optimizer sees."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fullpipe.distributed.mesh import Mesh
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.models import compat

_FETCH = "fullpipe_fetch"


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def cpu_copy(tensor: Tensor) -> Tensor:
    """A copy. A DTensor's stays on its mesh."""
    return tensor.detach().to("cpu", copy=True)


def lazy_full_tensor(shape: torch.Size, like: Tensor, fetch: Callable[[], Tensor]) -> Tensor:
    """A blank whose values `gathered` fetches."""
    blank = torch.zeros((), dtype=like.dtype, device="cpu").expand(shape).requires_grad_(like.requires_grad)
    setattr(blank, _FETCH, fetch)
    return blank


def is_sharded(tensor: Tensor) -> bool:
    split = isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements)
    return split or hasattr(tensor, _FETCH)


def full_tensor(tensor: Tensor) -> Tensor:
    """All of a tensor, on every rank. Collective for a DTensor."""
    if hasattr(tensor, _FETCH):
        return cast(Tensor, getattr(tensor, _FETCH)())
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    groups = tensor.device_mesh.get_all_groups()
    if "nccl" in dist.get_backend_config(groups[0]):
        return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
    # Gloo crashes in full_tensor() on GPU memory. FSDP shards a TP slice, so the mesh's order undoes both.
    whole = tensor.to_local().cpu()
    for group, placement in zip(groups, tensor.placements, strict=True):
        if not placement.is_replicate():
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, whole.clone(), group=group)
            whole = torch.cat(parts, placement.dim)  # type: ignore[attr-defined]
    return whole


class DTensorFactory:
    """`shapes` are what a replica's tensor-parallel ranks hold between them."""

    def __init__(self, mesh: Mesh, plan: ShardingPlan, shapes: Mapping[str, torch.Size]) -> None:
        self._mesh, self._plan, self._shapes, self._axis = mesh, plan, shapes, cache(mesh.submesh)

    def replica_group(self, name: str) -> dist.ProcessGroup:
        """The ranks that have copies of a weight, or shards of it."""
        return self._axis(self._across(name)).get_group()

    def from_tp_shard(self, name: str, tensor: Tensor) -> Tensor:
        """The whole weight or gradient of which `tensor` is this rank's slice. They share memory."""
        # Weights that are not split become DTensors too: fused optimizers cannot take a mix.
        return self._placed(name, tensor, {"tp": self._placement(name)}) if self._mesh.tp > 1 else tensor

    def from_fsdp_shard(self, name: str, tensor: Tensor) -> Tensor:
        """The same for FSDP's shard, which is some rows of the slice."""
        tp = self._mesh.tp
        rows = compat.rows_of_slice(tp) if self._plan.shard_dims.get(name) == 0 else Shard(0)
        return self._placed(
            name, tensor, {self._across(name): rows} | ({"tp": self._placement(name)} if tp > 1 else {})
        )

    def _across(self, name: str) -> str:
        return "edp" if name in self._plan.expert_weights else "dp"

    def _placement(self, name: str) -> Any:
        return Shard(self._plan.shard_dims[name]) if name in self._plan.shard_dims else Replicate()

    def _placed(self, name: str, tensor: Tensor, placements: Mapping[str, Any]) -> Tensor:
        mesh, shape = self._axis(*placements), self._shapes[name]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(tensor.detach(), mesh, list(placements.values()), shape=shape, stride=stride)
