"""Gathers the weights that vocabulary parallelism shards over the pipeline ranks, to save them or to generate."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from fullpipe.distributed.dtensors import full_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.features.vocabulary.weights import vocab_shard_range
from fullpipe.launch import watchdog
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.stages.local_model import LocalModel


def gather_vocab_tensors(mesh: Mesh, local_model: LocalModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weights in `tensors`, with the vocab-parallel ones gathered to the first stage's CPU. Collective.

    The other pipeline ranks' results lack those. A rank whose dp or tp rank is not 0 gets zeros of the full shape.
    """
    result = dict(tensors)
    target, cpu = local_model.placement[0], torch.device("cpu")
    for name in local_model.vocab_rows:
        shard, shape = full_tensor(tensors[name].detach()), local_model.shapes[name]
        if mesh.dp_rank or mesh.tp_rank:
            full = shard.new_zeros((), device=cpu).expand(shape) if mesh.pp_rank == target else None
        else:
            full = _gather_shards(mesh, shard, shape[0], target, cpu)
        if full is None:
            del result[name]
        else:
            result[name] = full.requires_grad_(tensors[name].requires_grad)
    return result


@contextmanager
def unsharded_vocabulary(mesh: Mesh, local_model: LocalModel, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """Gives the first stage the full embedding and the last stage the full head within the context. Collective."""
    model = local_model.model
    placeholders = {name: model.get_parameter(name).data for name in local_model.vocab_rows}
    try:
        for name, placeholder in placeholders.items():
            shard = full_tensor(parameters[name].detach()).to(placeholder.dtype)
            stages = (0 if owner == PRELUDE else -1 for owner in local_model.owners[name])
            for target in sorted({local_model.placement[stage] for stage in stages}):
                full = _gather_shards(mesh, shard, len(placeholder), target, mesh.device)
                if full is not None:
                    model.get_parameter(name).data = full
        yield
    finally:
        for name, placeholder in placeholders.items():
            model.get_parameter(name).data = placeholder


def _gather_shards(mesh: Mesh, shard: Tensor, num_rows: int, target: int, device: torch.device) -> Tensor | None:
    """Concatenates the pipeline ranks' shards on the pipeline rank `target`. The other ranks get None."""
    with watchdog.enforce_timeout("gathering the vocabulary"):
        if mesh.pp_rank != target:
            watchdog.wait(mesh.isend(shard.to(mesh.comm_device).contiguous(), target))
            return None
        full = shard.new_empty((num_rows, *shard.shape[1:]), device=device)
        for rank in range(mesh.pp):
            rows = full.narrow(0, *vocab_shard_range(num_rows, mesh.pp, rank))
            received = shard
            if rank != target:
                received = torch.empty_like(rows, device=mesh.comm_device)
                watchdog.wait(mesh.irecv(received, rank))
            rows.copy_(received)
        return full
