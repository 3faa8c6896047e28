"""Implements `Pipeline.save_pretrained`, which falls back on a checkpoint if the model's source is lost."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from fullpipe.checkpoint.pretrained.model import save_pretrained
from fullpipe.checkpoint.pretrained.source import SourceLostError
from fullpipe.checkpoint.pretrained.tokenizer import finalize_tokenizer, tokenizer_files
from fullpipe.checkpoint.pretrained.writing import StagingFolder
from fullpipe.checkpoint.state_shard import StateShard
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.models.loading.files import is_trusted


def save_trained_model(
    path: str | os.PathLike[str],
    state_shard: StateShard,
    tensors: dict[str, Tensor],
    overwrite: bool,
    dtype: torch.dtype | None,
    source_dtypes: bool,
) -> None:
    """Saves a pipeline's model or adapter and its tokenizer. Collective; pass one copy of a tied weight."""
    mesh, source = state_shard.mesh, state_shard.source
    folder = Path(path).expanduser()
    save_pretrained(
        folder,
        state_shard.model,
        tensors,
        mesh.control_group,
        overwrite=overwrite,
        writer=mesh.dp_rank == mesh.tp_rank == 0,
        source=source,
        dtype=dtype,
        source_dtypes=source_dtypes,
        keep_side_files=True,
        had_weights=state_shard.had_weights,
        inventory=state_shard.inventory,
        provenance=state_shard.provenance,
    )

    def finish() -> None:
        if source and folder.resolve() == Path(source):  # its tensors may have another type now
            state_shard.take_inventory()
            return
        if state_shard.tokenizer is not None and not tokenizer_files(folder):
            state_shard.tokenizer.save_pretrained(folder)
        finalize_tokenizer(folder, state_shard.model, is_trusted(source))

    StagingFolder(folder, mesh.control_group).run_on_rank_zero(finish)


@contextmanager
def checkpoint_if_source_lost(
    path: str | os.PathLike[str], mesh: Mesh, save_checkpoint: Callable[[Path], object]
) -> Iterator[None]:
    """Saves a checkpoint beside `path` on a SourceLostError, which would otherwise lose the weights. Collective."""
    try:
        yield
    except SourceLostError as error:
        folder = Path(path).expanduser().resolve()
        names = (f"{folder}-checkpoint{f'-{number}' * (number > 1)}" for number in count(1))
        checkpoint = mesh.all_gather_object(next(name for name in names if not os.path.lexists(name)))[0]
        try:
            save_checkpoint(Path(checkpoint))
        except FullpipeError as second:
            raise FullpipeError(f"{error} Nor could a checkpoint be saved: {second}") from second
        command = shlex.join(["fullpipe", "export", checkpoint, "--out", os.fspath(path), "--base", "FOLDER"])
        raise SourceLostError(
            f"{error} The trained weights are kept in {checkpoint}; give the source's new place with `{command}`."
        ) from None
