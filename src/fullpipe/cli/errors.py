"""How a command fails: one line, printed once, and a non-zero exit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import typer

from fullpipe.cli.spelling import with_flags
from fullpipe.errors import FullpipeError
from fullpipe.launch.failure import REFUSED, RankError, raised
from fullpipe.launch.torchrun import report


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (FullpipeError, RankError, KeyboardInterrupt) as error:
        failure = raised(int(os.environ.get("RANK", "0")), error)
        report(replace(failure, message=with_flags(failure.message)) if failure.code == REFUSED else failure)
        raise typer.Exit(failure.code) from None
