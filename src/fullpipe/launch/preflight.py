"""What a command does before it imports torch: it refuses what is wrong for any model, and says what it will do."""

import os
import sys
from contextlib import suppress

from fullpipe.costs.partition import check_partition, check_stage_count
from fullpipe.errors import FullpipeError
from fullpipe.launch.launcher import check_local_ranks
from fullpipe.options import CommandOptions
from fullpipe.schedule.families import placement
from fullpipe.schedule.families.custom import has_fixed_size, is_custom, resolve_schedule
from fullpipe.text import expand_user


def announce(line: str) -> None:
    """Prints a command's first line on standard error, unless this process is a rank other than the first."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):
            print(line, file=sys.stderr, flush=True)


def first_line(doing: str) -> str:
    """Returns the first line of a command that needs torch, such as for `doing="planning llama3-8b"`."""
    from fullpipe.progress import IMPORTING  # and with it rich, which `simulate` does without

    return f"{doing}; {IMPORTING} ..."


def check_model_path(name: str | None) -> None:
    """Raises FullpipeError if a model or an adapter is named by a path, and nothing is there."""
    if not name or os.path.lexists(expand_user(name)):
        return
    if name.endswith(".json"):
        raise FullpipeError(f"the file {name} does not exist; pass a config.json, a model's folder or a hub name.")
    if name.startswith((".", "~", os.sep)):
        raise FullpipeError(f"the folder {name} does not exist; pass a model's folder or a hub name.")


def check_schedule(schedule: str, chunks: int | None) -> None:
    """Raises FullpipeError for an unknown name, chunks that do not fit it, or a missing file. Runs no user's code."""
    if not is_custom(schedule):
        if schedule != "auto":
            placement(schedule, 1, chunks)
    elif not os.path.lexists(schedule if has_fixed_size(schedule) else schedule.rpartition(":")[0] or schedule):
        resolve_schedule(schedule, 1, None)  # which says what is missing


def check_layout(options: CommandOptions, schedule: str) -> None:
    """Raises FullpipeError if the ranks, the schedule and the partition do not fit each other or this machine."""
    check_local_ranks(options.ranks)
    pp, chunks, partition = options.pp, options.chunks, options.partition
    stages = None  # unless it follows from the partition, or from the user's function
    if has_fixed_size(schedule):
        stages = resolve_schedule(schedule, pp, options.microbatches, chunks, slices=options.slices).stages
    elif not is_custom(schedule) and schedule not in ("auto", "interleaved"):
        stages = len(placement(schedule, pp, chunks))
    if partition is None:
        return
    check_partition(partition, sum(partition))
    check_stage_count(partition, stages or len(partition), pp)
