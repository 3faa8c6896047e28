"""Starts the ranks of `fullpipe check`."""

from functools import partial

from fullpipe.formatting import pluralize
from fullpipe.launch.launcher import launch
from fullpipe.launch.preflight import announce, first_line
from fullpipe.progress import importing
from fullpipe.training.job import check_model_and_layout
from fullpipe.training.options import TrainOptions
from fullpipe.unsupported import check_features


def run_check(options: TrainOptions) -> tuple[list[str], bool]:
    """Checks a job's layout on local ranks. Returns the lines to print, and whether it passed."""
    check_features({**options.features, "fullpipe check": True})
    check_model_and_layout(options)
    ranks = "" if options.layout else f" on {pluralize(options.ranks, 'rank')}"
    announce(first_line(f"checking a tiny copy of {options.model}{ranks}"))
    if options.layout:
        with importing():
            from fullpipe.training.auto_layout import choose_layout
        options = choose_layout(options)
    return launch(partial(_run_rank, options), options.ranks)


def _run_rank(options: TrainOptions) -> tuple[list[str], bool]:
    with importing():
        from fullpipe.checking.checker import check
    return check(options)
