"""What a run prints is not worth the run: once nobody can read it, the run goes on without it."""

import os
import sys
from collections.abc import Callable
from typing import Any

from rich.console import Console


def run_console(quiet: bool) -> Console:
    file: Any = _Forgiving(sys.stdout)
    return Console(file=file, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


def rank0_console() -> Console:
    """A console that prints on rank 0 alone, for use before the ranks have met."""
    return run_console(quiet=os.environ.get("RANK", "0") != "0")


class _Forgiving:
    """A stream that leads nowhere after a failed write: its pipe was closed, its terminal is gone or its disk full.

    Characters that its encoding lacks are written as escapes.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._attempt(lambda: self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding)))

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)
