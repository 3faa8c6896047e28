"""Join the parts of a weight that vocabulary parallelism has spread over a pipeline."""

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.features.vocabulary.weights import vocab_shard_range
from fullpipe.launch import watchdog


def gather_vocab_shards(mesh: Mesh, own: Tensor, rows: int, target: int, device: torch.device) -> Tensor | None:
    """All `rows`, on the pipeline rank `target`. The pipeline's ranks call this together, between steps."""
    with watchdog.enforce_timeout("joining the vocabulary"):
        if mesh.pp_rank != target:
            dist.send(own.to(mesh.comm_device).contiguous(), mesh.global_rank_of(target))
            return None
        whole = own.new_empty((rows, *own.shape[1:]), device=device)
        for rank in range(mesh.pp):
            place, piece = whole.narrow(0, *vocab_shard_range(rows, mesh.pp, rank)), own
            if rank != target:
                dist.recv(piece := torch.empty_like(place, device=mesh.comm_device), mesh.global_rank_of(rank))
            place.copy_(piece)
        return whole
