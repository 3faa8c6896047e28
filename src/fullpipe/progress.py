"""Progress reports for slow phases: a bar on a terminal, and elsewhere a line every few seconds."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

IMPORTING = "importing torch and transformers"
StatusCallback = Callable[[str], None]

_SECONDS_BETWEEN_LINES = 5.0
_MAX_SECONDS_BETWEEN_LINES = 60.0
_SECONDS_BEFORE_BAR, _SECONDS_BETWEEN_FRAMES = 0.5, 0.2


@dataclass(eq=False)
class _Phase:
    title: str
    total: float | None = None
    done: float = 0
    started: float = field(default_factory=time.monotonic)
    elapsed_at_update: float = 0

    def update(self, done: float) -> None:
        self.elapsed_at_update, self.done = time.monotonic() - self.started, done

    def retitle(self, title: str) -> None:
        self.title = title

    def status(self) -> str:
        elapsed = time.monotonic() - self.started
        if not (self.total and self.done):
            return f"{timedelta(seconds=round(elapsed))} so far"
        share = min(1.0, self.done / self.total)
        left = max(0.0, self.elapsed_at_update / share - elapsed)  # so that it counts down between two reports
        return f"{share:.0%}, {timedelta(seconds=round(left))} left"

    def __rich__(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(self.title), ProgressBar(self.total, self.done, width=30), Text(self.status()))
        return row


_consoles: list[Console] = []  # of the commands that are running
_phases: list[_Phase] = []  # from the outermost to the innermost


@contextmanager
def progress_on(console: Console) -> Iterator[None]:
    """Sends all progress reports within this context to `console`."""
    _consoles.append(console)
    try:
        yield
    finally:
        _consoles.pop()


@contextmanager
def progress(title: str, total: float | None = None, *, announce: bool = False) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with how much of `total` is done. Without a total, the elapsed time is shown.

    A phase that ends quickly shows nothing, unless `announce` prints its title at once. Outside `progress_on`, rank 0
    writes to standard error.
    """
    console = _consoles[-1] if _consoles else Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")
    if announce:
        _print(console, f"{title} ...")
    with _displayed(_Phase(title, total), console) as phase:
        yield phase.update


@contextmanager
def status_line(quiet: bool = False) -> Iterator[StatusCallback]:
    """Yields a function that sets the text of a progress report on standard error, for work with changing steps."""
    with _displayed(_Phase("working"), Console(stderr=True, quiet=quiet)) as phase:
        yield phase.retitle


def ignore_status(text: str) -> None:
    """A `StatusCallback` that shows nothing."""


@contextmanager
def _displayed(phase: _Phase, console: Console) -> Iterator[_Phase]:
    """Shows `phase` on `console` from a background thread until the context ends."""
    ended = threading.Event()
    show = _show_bar if console.is_interactive else _show_lines
    thread = threading.Thread(target=show, args=(console, phase, ended), name="fullpipe-progress", daemon=True)
    _phases.append(phase)
    thread.start()
    try:
        yield phase
    finally:
        ended.set()
        thread.join()
        _phases.remove(phase)


@contextmanager
def importing() -> Iterator[None]:
    """Wraps a command's first import of torch, which takes seconds, and minutes on a network file system.

    The import makes a million long-lived objects. Pausing the garbage collector saves a quarter of its time.
    """
    if "transformers" in sys.modules:
        yield
        return
    gc.disable()
    try:
        with progress(IMPORTING, announce=False):
            yield
    finally:
        gc.freeze()
        gc.enable()


def _show_bar(console: Console, phase: _Phase, ended: threading.Event) -> None:
    if ended.wait(_SECONDS_BEFORE_BAR):
        return
    plain = {"redirect_stdout": False, "redirect_stderr": False}
    with Live(phase, console=console, transient=True, auto_refresh=False, **plain) as live:  # type: ignore[arg-type]
        console.show_cursor()  # a rank that is killed could not bring a hidden cursor back
        while not ended.wait(_SECONDS_BETWEEN_FRAMES):
            live.refresh()


def _show_lines(console: Console, phase: _Phase, ended: threading.Event) -> None:
    """Prints the innermost phase's status at growing intervals, so that a phase of hours does not fill a log."""
    pause = _SECONDS_BETWEEN_LINES
    while not ended.wait(pause):
        if _phases[-1] is phase:
            _print(console, f"{phase.title}: {phase.status()}")
        pause = min(_MAX_SECONDS_BETWEEN_LINES, max(pause, (time.monotonic() - phase.started) / 10))


def _print(console: Console, line: str) -> None:
    console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
