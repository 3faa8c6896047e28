"""Loads a checkpoint into any parallel layout. All checks come before anything is changed."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from fullpipe.checkpoint import folder, optimizers, storage
from fullpipe.checkpoint.adapters import check_same_base, match_adapter_layers
from fullpipe.checkpoint.state_shard import StateShard, check_same_model
from fullpipe.models.adapters.lora import base_weight_name


def load_checkpoint(
    path: str | os.PathLike[str], state_shard: StateShard, optimizer: Optimizer | None, scheduler: Any
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Loads the weights, optimizer and scheduler, and returns the saved random state and `extra`. Collective."""
    mesh = state_shard.mesh
    with mesh.sync_errors():  # only rank 0 looks, so that all ranks load the same checkpoint
        found, skipped = folder.locate(Path(path).expanduser()) if mesh.rank == 0 else (Path(), [])
    for line in skipped:
        warnings.warn(line, stacklevel=3)
    checkpoint = mesh.all_gather_object(found)[0]
    with mesh.sync_errors():
        optimizers.check_arguments(optimizer, scheduler)
        metadata = folder.read_metadata(checkpoint)
        shapes, saved_names = match_adapter_layers(checkpoint, metadata, state_shard.shapes)
        check_same_model(checkpoint, shapes, state_shard.shapes)
        check_same_base(checkpoint, metadata, state_shard)
        new_names = state_shard.shapes.keys() - saved_names.keys()
        loader = optimizer and optimizers.OptimizerLoader(
            checkpoint, metadata, state_shard, optimizer, scheduler, new_names
        )
        folder.verify(checkpoint, mesh.rank, mesh.size)
    with mesh.sync_errors():
        shards = state_shard.prepare_load(metadata["tensors"], saved_names)
        storage.read(checkpoint, metadata["tensors"], shards | (loader.allocate() if loader else {}))
        state_shard.refresh_buffers()
        state_shard.restore_special_tokens(metadata["model"])
        if loader:
            loader.finish()
    new_names = {name for name in new_names if ".lora_" in name}
    if new_names and mesh.rank == 0:
        example = base_weight_name(min(new_names).partition(".lora_")[0])
        warnings.warn(
            f"{checkpoint} has no adapter on {len(new_names) // 2} of the layers that have one here, such as "
            f"{example}; theirs start from zero, with no optimizer state.",
            stacklevel=3,
        )
    return tuple(metadata["randomness"]), metadata["extra"]
