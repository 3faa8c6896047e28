import io
import time
from types import SimpleNamespace

import pytest
from rich.console import Console

from fullpipe import progress as module
from fullpipe.progress import progress, progress_on, status_line
from fullpipe.training.output.console import run_console


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("_SECONDS_BETWEEN_LINES", "_SECONDS_BEFORE_BAR", "_SECONDS_BETWEEN_FRAMES"):
        monkeypatch.setattr(module, name, 0.01)


def await_text(console, text):
    deadline = time.monotonic() + 30
    while text not in console.file.getvalue():
        assert time.monotonic() < deadline, console.file.getvalue()
        time.sleep(0.005)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_slow_phase_shows_its_time_so_far_or_its_time_left(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=100, _environ={"TERM": "xterm"})
    with progress_on(console), progress("loading [bold]", announce=True):
        assert console.file.getvalue().startswith("loading [bold] ...\n")
        await_text(console, " so far")
        with progress("reading", 200) as reached:
            reached(50)
            await_text(console, "25%, 0:00:")
    assert " left" in console.file.getvalue()


def test_the_time_left_counts_down_between_two_reports(monkeypatch):
    phase = module._Phase("reading", 4, started=0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=iter([10, 10, 25]).__next__))
    phase.update(1)
    assert [phase.status(), phase.status()] == ["25%, 0:00:30 left", "25%, 0:00:15 left"]


def test_a_quick_phase_of_a_script_shows_nothing(monkeypatch, capsys):
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_LINES", 60)
    with progress("reading", 2) as reached:
        reached(2)
    assert capsys.readouterr() == ("", "")


def test_a_status_line_shows_its_latest_text(monkeypatch):
    console = Console(file=io.StringIO())
    monkeypatch.setattr(module, "Console", lambda **options: console)
    with status_line() as show:
        for text in ("measuring", "searching"):
            show(text)
            await_text(console, f"{text}: 0:00:")


def test_a_console_escapes_what_its_encoding_lacks(monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    run_console(quiet=False).print("2 × café")
    assert stream.buffer.getvalue() == b"2 \\xd7 caf\\xe9\n"
