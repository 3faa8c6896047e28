"""The `fullpipe check` command."""

import os
from pathlib import Path
from typing import Any

import typer

from fullpipe.cli.errors import one_line_errors
from fullpipe.cli.job_file import given_options, job_options
from fullpipe.cli.options import JOB_FLAGS, with_option_flags
from fullpipe.declaring import Option, declared_options, flag
from fullpipe.options import PipelineOptions

EXAMPLE = "Example: fullpipe check --model HuggingFaceTB/SmolLM2-135M-Instruct --pp 4"

# The flags that decide the layout, or how a step runs on a given batch.
_USED = {"model", "job", "plan", "batch_size", "seq_len", "recompute_blocks", *declared_options(PipelineOptions)}
_USED |= {"objective", "beta", "layout"}
# The partition depends on how much of the data is labelled.
_USED |= {"data", "data_weights", "chat_template", "pack", "holdout", "cache"}
_UNUSED = Option("", "Accepted as in train, not used")


@with_option_flags(
    {name: option if name in _USED else _UNUSED._replace(kind=option.kind) for name, option in JOB_FLAGS.items()}
)
def check(**flags: Any) -> None:
    """Compare a layout's gradients with the unsplit model's, on a tiny copy of the model. Downloads no weights."""
    from fullpipe.checking.job import run_check

    with one_line_errors():
        given = given_options(flags)
        used = {name: value for name, value in given.items() if name in _USED}
        lines, passed = run_check(job_options({"data": [], **used, "out": Path()}))
    unused = ", ".join(flag(name) for name in JOB_FLAGS if name in given and name not in used)
    if os.environ.get("RANK", "0") == "0":
        typer.echo("\n".join([*([f"not used  {unused}"] if unused else []), *lines]))
    if not passed:
        raise typer.Exit(1)
