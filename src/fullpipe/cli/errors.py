"""How a command fails: one line, printed once, and a non-zero exit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import typer

from fullpipe.cli.spelling import spell_as_flags
from fullpipe.errors import FullpipeError
from fullpipe.launch.failure import EXIT_BAD_INPUT, RankError, failure_from_exception
from fullpipe.launch.torchrun import report_failure


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turns a refusal, a rank's failure or Ctrl-C into one printed line and the matching exit code."""
    try:
        yield
    except (FullpipeError, RankError, KeyboardInterrupt) as error:
        failure = failure_from_exception(int(os.environ.get("RANK", "0")), error)
        message = spell_as_flags(failure.message) if failure.code == EXIT_BAD_INPUT else failure.message
        report_failure(replace(failure, message=message))
        raise typer.Exit(failure.code) from None
