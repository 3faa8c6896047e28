"""`--report-to`: the metrics for TensorBoard, Weights & Biases, Trackio and MLflow.

Each client is configured by its own environment variables. All but TensorBoard keep their files in their usual place.
"""

import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from rich.console import Console

from fullpipe.errors import FullpipeError, summarize_error

_PROJECT = "fullpipe"


class _Tracker:
    """The interface of an experiment tracker's client. `run_id` is the id that it gave a run that is resumed."""

    id = ""
    advice = "mend its settings"

    def __init__(self, out: Path, run_id: str | None) -> None:
        self._out = out

    def begin(self, step: int, config: dict[str, Any]) -> None: ...  # the steps after `step` are logged next

    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self, failed: bool) -> None: ...


class _TensorBoard(_Tracker):
    _writer: Any = None

    def begin(self, step: int, config: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self._out / "tensorboard"), purge_step=step and step + 1, flush_secs=10)
        self._writer.add_text("options", "\n".join(f"    {name} = {value!r}" for name, value in config.items()), step)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()


class _WandB(_Tracker):
    advice = "run `wandb login`, or set WANDB_MODE=offline"

    def __init__(self, out: Path, run_id: str | None) -> None:
        project, name = os.environ.get("WANDB_PROJECT", _PROJECT), os.environ.get("WANDB_NAME", out.resolve().name)
        self._run = import_module("wandb").init(project=project, name=name, id=run_id, resume=run_id and "allow")
        self.id = self._run.id
        self._run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resumed run does

    def begin(self, step: int, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _Trackio(_Tracker):
    def __init__(self, out: Path, run_id: str | None) -> None:
        self.id, self._client = run_id or f"{out.resolve().name}-{secrets.token_hex(3)}", import_module("trackio")
        project = os.environ.get("TRACKIO_PROJECT", _PROJECT)
        self._run = self._client.init(project=project, name=self.id, resume="allow" if run_id else "never")

    def begin(self, step: int, config: dict[str, Any]) -> None:
        self._run.config.update(config)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log(scalars, step=step)

    def close(self, failed: bool) -> None:
        self._client.finish()


class _MLflow(_Tracker):
    advice = "check MLFLOW_TRACKING_URI"

    def __init__(self, out: Path, run_id: str | None) -> None:
        self._client, run = import_module("mlflow"), None
        with suppress(self._client.MlflowException):  # this store may not have it
            run = run_id and self._client.start_run(run_id=run_id)
        run = run or self._client.start_run(run_name=out.resolve().name)
        self.id, self._params = run.info.run_id, run.data.params

    def begin(self, step: int, config: dict[str, Any]) -> None:
        """Logs the config. MLflow's parameters cannot change, so a resumed run's new values become tags."""
        self._client.log_params({name: value for name, value in config.items() if name not in self._params})
        changed = {name: value for name, value in config.items() if self._params.get(name, str(value)) != str(value)}
        self._client.set_tags({f"from step {step + 1}/{name}": value for name, value in changed.items()})

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._client.log_metrics(scalars, step, synchronous=False)

    def close(self, failed: bool) -> None:
        self._client.flush_async_logging()
        self._client.end_run("FAILED" if failed else "FINISHED")


_TRACKER_CLASSES = {"tensorboard": _TensorBoard, "wandb": _WandB, "trackio": _Trackio, "mlflow": _MLflow}


class Trackers:
    """A run's experiment trackers. Failing to start is an error, and one that fails later is dropped."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._open: dict[str, _Tracker] = {}

    @contextmanager
    def opened(self, names: Sequence[str], out: Path, run_ids: Mapping[str, str]) -> Iterator[None]:
        """Starts the named trackers for this context. `run_ids` has their ids for a run that is resumed."""
        failed = True
        try:
            for name in names:
                try:
                    with redirect_stdout(sys.stderr):
                        self._open[name] = _TRACKER_CLASSES[name](out, run_ids.get(name))
                except Exception as error:  # each client has its own kinds
                    cause, advice = summarize_error(error), _TRACKER_CLASSES[name].advice
                    raise FullpipeError(f"--report-to {name} cannot start ({cause}); {advice}.") from error
            yield
            failed = False
        finally:
            with redirect_stdout(sys.stderr):
                self._call_each(lambda tracker: tracker.close(failed))

    @property
    def ids(self) -> dict[str, str]:
        return {name: tracker.id for name, tracker in self._open.items() if tracker.id}

    def begin(self, launch: Mapping[str, Any]) -> None:
        config = {**launch["options"], "command": launch["command"], "commit": launch["model"]["commit"]}
        config |= {f"{name}_version": version for name, version in launch["versions"].items()}
        self._call_each(lambda tracker: tracker.begin(launch["step"], config))

    def log(self, values: Mapping[str, Any]) -> None:
        self._call_each(lambda tracker: tracker.log(values["step"], dict(_scalars(values))))

    def flush(self) -> None:
        self._call_each(lambda tracker: tracker.flush())

    def _call_each(self, action: Callable[[_Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                del self._open[name]
                cause = summarize_error(error)
                self._console.print(f"warning: {name} failed ({cause}), so only metrics.jsonl has the rest")


def _scalars(values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yields a metrics line's numbers by tag, with one tag for each rank where a value is a list."""
    for key, value in values.items():
        if isinstance(value, list | tuple):
            yield from ((f"{key}/rank_{rank}", float(item)) for rank, item in enumerate(value))
        elif key != "step" and value is not None:
            yield key, float(value)
