"""Load a training's state into any layout. Everything that can be refused is refused before anything changes."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from fullpipe.checkpoint import background, folder, optimizers, storage
from fullpipe.checkpoint.adapters import check_same_base
from fullpipe.checkpoint.retargeting import match_adapter_layers
from fullpipe.checkpoint.state_shard import StateShard, check_same_model
from fullpipe.distributed.mesh import Mesh
from fullpipe.models.adapters.lora import base_weight_name


def load_checkpoint(
    path: str | os.PathLike[str], state_shard: StateShard, optimizer: Optimizer | None, scheduler: Any
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Collective. Returns the randomness and the `extra` that were saved."""
    background.wait()
    mesh = state_shard.mesh
    found = _locate(Path(path).expanduser(), mesh)
    with mesh.sync_errors():
        optimizers.check_arguments(state_shard, optimizer, scheduler)
        metadata = folder.read_metadata(found)
        shapes, names = match_adapter_layers(found, metadata, state_shard.shapes)
        check_same_model(found, shapes, state_shard.shapes)
        check_same_base(found, metadata, state_shard)
        new = state_shard.shapes.keys() - names.keys()
        restoration = optimizer and optimizers.OptimizerLoader(found, metadata, state_shard, optimizer, scheduler, new)
        folder.verify(found, mesh.rank, mesh.size)
    with mesh.sync_errors():
        tensors = metadata["tensors"]
        pieces = state_shard.prepare_load(tensors, names)
        storage.read(found, tensors, pieces | (restoration.allocate() if restoration else {}))
        state_shard.refresh_buffers()
        state_shard.restore_special_tokens(metadata["model"])
        if restoration:
            restoration.finish()
    if (new := {name for name in new if ".lora_" in name}) and mesh.rank == 0:
        warnings.warn(
            f"{found} has no adapter on {len(new) // 2} of the layers that have one here, such as "
            f"{base_weight_name(min(new).partition('.lora_')[0])}; theirs start from zero, with no optimizer state.",
            stacklevel=3,
        )
    return tuple(metadata["randomness"]), metadata["extra"]


def _locate(path: Path, mesh: Mesh) -> Path:
    """Rank 0 chooses, so that all ranks load the same one."""
    passed: list[str] = []
    with mesh.sync_errors():
        if mesh.rank == 0:
            path, passed = folder.locate(path)
    for line in passed:
        warnings.warn(line, stacklevel=4)
    return mesh.all_gather_object(path)[0]
