"""The `fullpipe train` command."""

from pathlib import Path
from typing import Any

import typer

from fullpipe.cli.errors import one_line_errors
from fullpipe.cli.job_file import command_line, given_options, job_options
from fullpipe.cli.options import JOB_FLAGS, with_option_flags
from fullpipe.errors import FullpipeError

EXAMPLE = "Example: fullpipe train --model HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt --out runs/book --pp 2"


@with_option_flags(JOB_FLAGS)
def train(**flags: Any) -> None:
    """Train or fine-tune a model. Starts its own local ranks, or joins torchrun's."""
    from fullpipe.training.job import run_job

    with one_line_errors():
        given = given_options(flags)
        if given.get("preview"):
            given.setdefault("out", Path())
        for name in ("data", "out"):
            if not given.get(name):
                raise FullpipeError(f"--{name} is missing; give it as a flag, or as a key in a --job file.")
        stopped_by = run_job(job_options(given, command_line(flags)))
    if stopped_by:
        raise typer.Exit(128 + stopped_by)
