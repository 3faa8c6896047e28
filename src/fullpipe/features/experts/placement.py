"""Give a rank's model its share of the experts, and join the shares again for saving."""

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
    plan, own = local_model.plan, {block for blocks in local_model.blocks_by_stage.values() for block in blocks}
    dispatcher = Dispatcher(mesh, local_model.blocks_by_stage, recomputed) if mesh.ep > 1 else None
    for name, stack in plan.sharded_experts.items():
        if stack.block in own:
            module = local_model.model.get_submodule(name)
            share = wrap(
                module,
                LocalExperts(module, (mesh.ep_rank, mesh.ep), group, dispatcher.run_experts if dispatcher else None),
            )
            if dispatcher:
                dispatcher.blocks[share] = stack.block
    return dispatcher


def gather_experts(mesh: Mesh, own: Tensor, everywhere: bool = False) -> Tensor:
    """All experts' values on the host, or on all ranks but the first replica's a blank. Collective."""
    own = full_tensor(own.detach()).to(mesh.comm_device).contiguous()
    shape, wanted = (mesh.ep * len(own), *own.shape[1:]), everywhere or not (mesh.dp_rank or mesh.tp_rank)
    whole = own.new_empty(shape if wanted else (), device="cpu").expand(shape)
    for rank in range(mesh.ep) if everywhere or (mesh.dp_rank < mesh.ep and not mesh.tp_rank) else ():
        part = own if rank == mesh.ep_rank else torch.empty_like(own)
        dist.broadcast(part, group=mesh.submesh("ep").get_group(), group_src=rank)
        if wanted:
            whole[rank * len(own) : (rank + 1) * len(own)] = part
    return whole
