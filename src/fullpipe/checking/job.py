"""Starts the ranks of `fullpipe check`."""

from functools import partial

from fullpipe.launch.launcher import launch
from fullpipe.progress import importing
from fullpipe.training.options import TrainOptions
from fullpipe.unsupported import check_features


def run_check(options: TrainOptions) -> tuple[list[str], bool]:
    """Checks a job's layout on local ranks. Returns the lines to print, and whether it passed."""
    check_features({**options.features, "fullpipe check": True})
    if options.layout:
        from fullpipe.training.auto_layout import choose_layout

        options = choose_layout(options)
    return launch(partial(_run_rank, options), options.ranks)


def _run_rank(options: TrainOptions) -> tuple[list[str], bool]:
    with importing(announce=False):
        from fullpipe.checking.checker import check
    return check(options)
