"""Whether there is room on the disk for what a run saves."""

import math
import shutil
from pathlib import Path
from typing import NamedTuple

from fullpipe.checkpoint.state_shard import weight_key
from fullpipe.costs.optimizers import optimizer_memory
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.formatting import format_bytes, pluralize
from fullpipe.pipeline import Pipeline
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import RunFolder

_SPARE = 1.02  # for headers, the tokenizer and the metrics


class SavedBytes(NamedTuple):
    checkpoint: int
    model: int


def saved_bytes(pipe: Pipeline, mesh: Mesh, options: TrainOptions, bf16: bool) -> SavedBytes:
    """Collective. The size of one checkpoint with the optimizer's state, and that of the saved model or adapter."""
    trained = {weight_key(name): name for name, weight in pipe.named_parameters() if weight.requires_grad}
    stored_as = options.save_dtype or ("bf16" if bf16 and "float32" not in str(pipe.config.dtype) else "fp32")
    own = {}
    for key, piece in pipe._state_shard.shards_to_save().items():
        values = math.prod(piece.shape)
        state = optimizer_memory(options.optimizer, trained[key], piece.shape).state if key in trained else 0
        in_model = values * (4 if stored_as == "fp32" else 2) if key.startswith(weight_key("")) else 0
        own[key] = (values + state) * piece.tensor.element_size(), in_model
    sizes = {key: pair for theirs in mesh.all_gather_object(own) for key, pair in theirs.items()}.values()
    return SavedBytes(*(math.ceil(_SPARE * sum(pair[side] for pair in sizes)) for side in (0, 1)))


def check_disk_space(folder: RunFolder, options: TrainOptions, saved: SavedBytes, steps_left: int) -> None:
    """Checkpoints that are in the folder count as room, since they will be pruned or replaced."""
    existing = [_bytes_in(path) for path in folder.checkpoints.glob("step-[0-9]*")]
    count = _max_checkpoints_on_disk(options, 0 if options.force else len(existing), steps_left)
    nearest = next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
    room = shutil.disk_usage(nearest).free + (sum(existing) if count or options.force else 0)
    if (needed := saved.model + count * saved.checkpoint) <= room:
        return
    fitting = (room - saved.model) // saved.checkpoint - 1 - options.keep_best  # the --keep that would
    other = f", or use --keep {fitting}" if fitting > 0 else ""
    if not other and count and saved.model <= room:
        other = ", or do without checkpoints by --save-minutes 0" + " and no --save-every" * bool(options.save_every)
    parts = f" and {pluralize(count, 'checkpoint')} of {format_bytes(saved.checkpoint)} at a time" if count else ""
    raise FullpipeError(
        f"--out {folder.path} has room for {format_bytes(room)}, but the run needs {format_bytes(needed)}, for {format_bytes(saved.model)} of "
        f"weights{parts}; free some, choose another --out{other}."
    )


def _max_checkpoints_on_disk(options: TrainOptions, existing: int, steps_left: int) -> int:
    """An old checkpoint is pruned only once its successor is whole, so one more than --keep exists for a while."""
    if options.checkpoint_minutes or options.keep_best:
        saves = steps_left
    else:
        saves = math.ceil(steps_left / options.save_every) + 1 if options.save_every else int(existing > 0)
    return min(options.keep + 1 + options.keep_best, existing + min(saves, steps_left))


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("fullpipe-*"))
