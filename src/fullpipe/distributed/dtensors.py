"""Conversions between the plain local shards that a stage computes with and the DTensors that the optimizer sees."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fullpipe.distributed.mesh import Mesh
from fullpipe.models import compat
from fullpipe.stages.local_model import LocalModel

_FETCH = "fullpipe_fetch"


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local shard, sharing its memory, or a plain tensor as it is."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def cpu_copy(tensor: Tensor) -> Tensor:
    """Returns a detached copy in CPU memory. The copy of a DTensor keeps its mesh and placements."""
    return tensor.detach().to("cpu", copy=True)


def lazy_full_tensor(shape: torch.Size, like: Tensor, fetch: Callable[[], Tensor]) -> Tensor:
    """Returns a placeholder of `shape` that takes no memory, for which `full_tensor` returns `fetch()`."""
    placeholder = torch.zeros((), dtype=like.dtype, device="cpu").expand(shape).requires_grad_(like.requires_grad)
    setattr(placeholder, _FETCH, fetch)
    return placeholder


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether `full_tensor` needs other ranks' shards for this tensor."""
    sharded = isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements)
    return sharded or hasattr(tensor, _FETCH)


def full_tensor(tensor: Tensor) -> Tensor:
    """Returns the unsharded tensor on every rank. Collective for a DTensor or a `lazy_full_tensor`."""
    if hasattr(tensor, _FETCH):
        return cast(Tensor, getattr(tensor, _FETCH)())
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    groups = tensor.device_mesh.get_all_groups()
    if "nccl" in dist.get_backend_config(groups[0]):
        return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
    # Gloo crashes in full_tensor() on GPU memory. FSDP shards a TP shard, so the mesh's order undoes both.
    full = tensor.to_local().cpu()
    for group, placement in zip(groups, tensor.placements, strict=True):
        if not placement.is_replicate():
            shards: list[Any] = [None] * group.size()
            dist.all_gather_object(shards, full.clone(), group=group)
            full = torch.cat(shards, placement.dim)  # type: ignore[attr-defined]
    return full


class DTensorFactory:
    """Wraps this rank's shards of the model's weights, or of their gradients, as DTensors that share their memory."""

    def __init__(self, mesh: Mesh, local_model: LocalModel) -> None:
        self._tp = mesh.tp
        self._submesh = cache(mesh.submesh)
        self._plan, self._shapes = local_model.plan, local_model.stage_shapes

    def replica_group(self, name: str) -> dist.ProcessGroup:
        """Returns the data-parallel group whose ranks hold copies, or FSDP shards, of the named weight."""
        return self._submesh(self._replica_axis(name)).get_group()

    def from_tp_shard(self, name: str, shard: Tensor) -> Tensor:
        """Wraps the tensor-parallel shard of the named weight. Without tensor parallelism it stays a plain tensor."""
        # Replicated weights become DTensors too: fused optimizers cannot take a mix.
        return self._from_local(name, shard, self._tp_placement(name)) if self._tp > 1 else shard

    def from_fsdp_shard(self, name: str, shard: Tensor) -> Tensor:
        """Wraps the FSDP shard of the named weight, which is some rows of its tensor-parallel shard."""
        rows = compat.strided_shard_placement(self._tp) if self._plan.shard_dims.get(name) == 0 else Shard(0)
        return self._from_local(name, shard, {self._replica_axis(name): rows} | self._tp_placement(name))

    def _replica_axis(self, name: str) -> str:
        return "edp" if name in self._plan.expert_weights else "dp"

    def _tp_placement(self, name: str) -> dict[str, Any]:
        if self._tp == 1:
            return {}
        return {"tp": Shard(self._plan.shard_dims[name]) if name in self._plan.shard_dims else Replicate()}

    def _from_local(self, name: str, shard: Tensor, placements: Mapping[str, Any]) -> Tensor:
        mesh, shape = self._submesh(*placements), self._shapes[name]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(shard.detach(), mesh, list(placements.values()), shape=shape, stride=stride)
