"""Sets up expert parallelism on a rank's model, and gathers the sharded experts again for saving."""

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.dtensors import full_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.features.experts.dispatch import Dispatcher
from fullpipe.features.experts.local_experts import LocalExperts
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.models.wrapping import wrap
from fullpipe.stages.local_model import LocalModel


def install(
    local_model: LocalModel, mesh: Mesh, group: TensorParallelGroup | None, recomputed: frozenset[int]
) -> Dispatcher | None:
    """Makes each sharded MoE layer compute with its local experts. Returns the dispatcher, or None if `ep` is 1."""
    dispatcher = Dispatcher(mesh, local_model.context, local_model.blocks_by_stage, recomputed) if mesh.ep > 1 else None
    run_experts = dispatcher.run_experts if dispatcher else None
    for name, stack in local_model.plan.sharded_experts.items():
        if stack.block in local_model.local_blocks:
            module = local_model.model.get_submodule(name)
            experts = wrap(module, LocalExperts(module, (mesh.ep_rank, mesh.ep), group, run_experts))
            if dispatcher:
                dispatcher.block_of[experts] = stack.block
    return dispatcher


def gather_experts(mesh: Mesh, shard: Tensor, everywhere: bool = False) -> Tensor:
    """Collective. Returns all experts' values on the host: `everywhere`, or else on the first replica's first rank.

    Other ranks get an uninitialized placeholder of the full shape.
    """
    shard = full_tensor(shard.detach()).to(mesh.comm_device).contiguous()
    shape = mesh.ep * len(shard), *shard.shape[1:]
    receives = everywhere or not (mesh.dp_rank or mesh.tp_rank)
    takes_part = everywhere or (mesh.dp_rank < mesh.ep and not mesh.tp_rank)
    full = shard.new_empty(shape if receives else (), device="cpu").expand(shape)
    for rank in range(mesh.ep) if takes_part else ():
        part = shard if rank == mesh.ep_rank else torch.empty_like(shard)
        dist.broadcast(part, group=mesh.submesh("ep").get_group(), group_src=rank)
        if receives:
            full[rank * len(shard) : (rank + 1) * len(shard)] = part
    return full
