import io
import os
from pathlib import Path

import pytest
from rich.console import Console

from fullpipe.runtime.record import StepRecord
from fullpipe.training.output.console import run_console, show_progress


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_has_loss_speed_bubble_and_time_left(terminal):
    record = StepRecord(1, 2.5, 1.0, skipped=False, lr=1e-4, tokens=4096, seconds=2.0, bubble=0.125, peak_memory=(1,))
    console = Console(file=io.StringIO(), force_terminal=terminal, width=120, highlight=False, _environ={})
    assert list(show_progress([record], 31, lambda step: step / 4, console)) == [record]
    shown = console.file.getvalue()
    assert all(part in shown for part in ("loss 2.5000", "2,048 tokens/s", "bubble 12.5%", "0:01:00 left"))
    assert all(part in shown for part in ("epoch 0.25", "lr 1.00e-04", "memory 1 B"))
    assert ("\x1b" in shown) == terminal


def test_a_console_outlives_its_reader(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream:
        monkeypatch.setattr("sys.stdout", stream)
        for _ in range(2):
            run_console(quiet=False).print("step")
        assert os.path.samestat(os.fstat(writer), Path(os.devnull).stat())
