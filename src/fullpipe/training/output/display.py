"""Show how a run is going: a line a step, and on a terminal a bar below them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fullpipe.formatting import format_bytes
from fullpipe.runtime.record import StepRecord

_RECENT_STEPS = 20


def show_progress(
    records: Iterable[StepRecord], steps: int, epoch: Callable[[int], float], console: Console
) -> Iterator[StepRecord]:
    """Pass the records through, and show each. `epoch` gives the passes that are done after a step."""
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    recent: deque[float] = deque(maxlen=_RECENT_STEPS)
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    with bar if console.is_interactive else nullcontext():
        # A rank that is killed could not bring a hidden cursor back.
        console.show_cursor()
        task = bar.add_task("", total=steps)
        for record in records:
            recent.append(record.seconds)
            left = f"{timedelta(seconds=round(fmean(recent) * (steps - record.step)))} left"
            bar.update(task, completed=record.step, description=left, refresh=console.is_interactive)
            line = _describe(record, steps, epoch(record.step))
            console.print(line if console.is_interactive else f"{line}  {left}")
            yield record


def describe_evaluation(values: Mapping[str, float]) -> str:
    forms = {"eval_perplexity": ",.2f", "eval_token_accuracy": ".1%"}
    words = (
        f"{name.removeprefix('eval_').replace('_', ' ')} {v:{forms.get(name, '.4f')}}" for name, v in values.items()
    )
    return f"eval {'  '.join(words)}"


def _describe(record: StepRecord, steps: int, epoch: float) -> str:
    line = (
        f"step {record.step:>{len(str(steps))}}/{steps}  epoch {epoch:.2f}  loss {record.loss:.4f}  "
        f"grad norm {record.grad_norm:.2f}  lr {record.lr:.2e}  {record.tokens_per_second:,.0f} tokens/s  "
        f"bubble {record.bubble:.1%}  memory {format_bytes(max(record.peak_memory))}"
    )
    line += f"  expert imbalance {record.expert_imbalance:.2f}" if record.expert_imbalance else ""
    line += "".join(f"  {name} {value:.3f}" for name, value in record.metrics.items())
    return f"{line}  skipped: not finite" if record.skipped else line
