"""The check that the disk has space for what a run saves."""

import math
import shutil
from typing import NamedTuple

from fullpipe.costs.optimizers import optimizer_memory
from fullpipe.errors import FullpipeError
from fullpipe.formatting import format_bytes, pluralize
from fullpipe.pipeline import Pipeline
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import RunFolder

_MARGIN = 1.02  # for headers, the tokenizer and the metrics


class SavedBytes(NamedTuple):
    """The size of one checkpoint with its optimizer state, and that of the saved model or adapter."""

    checkpoint: int
    model: int


def saved_bytes(pipe: Pipeline, options: TrainOptions) -> SavedBytes:
    """Estimates the sizes of what a run saves, before its first step. Collective."""
    trained = {name for name, weight in pipe.named_parameters() if weight.requires_grad}
    saves_bf16 = options.dtype == "bf16" and "float32" not in str(pipe.config.dtype)
    model_itemsize = 4 if (options.save_dtype or ("bf16" if saves_bf16 else "fp32")) == "fp32" else 2
    local = {}
    for name, shard in pipe.local_shards(saved=True).items():
        numel = math.prod(shard.shape)
        state = optimizer_memory(options.optimizer, name, shard.shape).state if name in trained else 0
        local[name] = (numel + state) * shard.tensor.element_size(), numel * model_itemsize
    sizes = {name: pair for rank_sizes in pipe.all_gather_object(local) for name, pair in rank_sizes.items()}.values()
    return SavedBytes(*(math.ceil(_MARGIN * sum(pair[column] for pair in sizes)) for column in (0, 1)))


def check_disk_space(folder: RunFolder, options: TrainOptions, saved: SavedBytes, steps_left: int) -> None:
    """Raises FullpipeError if --out lacks space. Existing checkpoints count as free, since they will be pruned."""
    checkpoints = folder.checkpoints.glob("step-[0-9]*")
    existing = [sum(file.stat().st_size for file in path.glob("fullpipe-*")) for path in checkpoints]
    count = _max_checkpoints_on_disk(options, 0 if options.force else len(existing), steps_left)
    free = shutil.disk_usage(folder.nearest_existing_path()).free + (sum(existing) if count or options.force else 0)
    needed = saved.model + count * saved.checkpoint
    if needed <= free:
        return
    max_keep = (free - saved.model) // saved.checkpoint - 1 - options.keep_best
    advice = f", or use --keep {max_keep}" if max_keep > 0 else ""
    if not advice and count and saved.model <= free:
        advice = ", or do without checkpoints by --save-minutes 0" + " and no --save-every" * bool(options.save_every)
    parts = f" and {pluralize(count, 'checkpoint')} of {format_bytes(saved.checkpoint)} at a time" if count else ""
    raise FullpipeError(
        f"--out {folder.path} has room for {format_bytes(free)}, but the run needs {format_bytes(needed)}, "
        f"for {format_bytes(saved.model)} of weights{parts}; free some, choose another --out{advice}."
    )


def _max_checkpoints_on_disk(options: TrainOptions, existing: int, steps_left: int) -> int:
    """Returns how many checkpoints exist at once. One is pruned only after its successor is saved, hence --keep + 1."""
    if options.checkpoint_minutes or options.keep_best:
        saves = steps_left
    else:
        saves = math.ceil(steps_left / options.save_every) + 1 if options.save_every else int(existing > 0)
    return min(options.keep + 1 + options.keep_best, existing + min(saves, steps_left))
