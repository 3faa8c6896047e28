"""What a run prints: a line for each step and, on a terminal, a progress bar. A failed write never ends the run."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fullpipe.formatting import format_bytes
from fullpipe.runtime.record import StepRecord

_RECENT_STEPS = 20


def run_console(quiet: bool) -> Console:
    """Returns a plain-text console on standard output, which ignores write errors."""
    file: Any = _FailSafeStream(sys.stdout)
    return Console(file=file, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


def rank0_console() -> Console:
    """Returns a `run_console` that prints only on rank 0. It needs no process group."""
    return run_console(quiet=os.environ.get("RANK", "0") != "0")


class _FailSafeStream:
    """A stream that is redirected to /dev/null once a write fails, as on a closed pipe or a full disk.

    Characters that its encoding lacks are written as escapes.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._try_io(lambda: self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding)))

    def flush(self) -> None:
        self._try_io(self._stream.flush)

    def _try_io(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError:
            with Path(os.devnull).open("wb") as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())


def show_progress(
    records: Iterable[StepRecord], steps: int, epoch: Callable[[int], float], console: Console
) -> Iterator[StepRecord]:
    """Prints each record and yields it. `epoch` maps a step to the number of epochs done after it."""
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    recent: deque[float] = deque(maxlen=_RECENT_STEPS)
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    with bar if console.is_interactive else nullcontext():
        console.show_cursor()  # a rank that is killed could not bring a hidden cursor back
        task = bar.add_task("", total=steps)
        for record in records:
            recent.append(record.seconds)
            left = f"{timedelta(seconds=round(fmean(recent) * (steps - record.step)))} left"
            bar.update(task, completed=record.step, description=left, refresh=console.is_interactive)
            line = _describe_step(record, steps, epoch(record.step))
            console.print(line if console.is_interactive else f"{line}  {left}")
            yield record


def describe_evaluation(values: Mapping[str, float]) -> str:
    formats = {"eval_perplexity": ",.2f", "eval_token_accuracy": ".1%"}
    words = (
        f"{name.removeprefix('eval_').replace('_', ' ')} {value:{formats.get(name, '.4f')}}"
        for name, value in values.items()
    )
    return f"eval {'  '.join(words)}"


def _describe_step(record: StepRecord, steps: int, epoch: float) -> str:
    line = (
        f"step {record.step:>{len(str(steps))}}/{steps}  epoch {epoch:.2f}  loss {record.loss:.4f}  "
        f"grad norm {record.grad_norm:.2f}  lr {record.lr:.2e}  {record.tokens_per_second:,.0f} tokens/s  "
        f"bubble {record.bubble:.1%}  memory {format_bytes(max(record.peak_memory))}"
    )
    line += f"  shared {record.shared_tokens / record.real_tokens:.0%}" if record.shared_tokens else ""
    line += f"  expert imbalance {record.expert_imbalance:.2f}" if record.expert_imbalance else ""
    line += "".join(f"  {name} {value:.3f}" for name, value in record.metrics.items())
    return f"{line}  skipped: not finite" if record.skipped else line
