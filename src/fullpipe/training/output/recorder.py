"""What a run records beside its weights: run.json, the metrics, the model card and the report."""

import os
import platform
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from rich.console import Console

from fullpipe.declaring import declared_options
from fullpipe.distributed.mesh import Mesh
from fullpipe.pipeline import Pipeline
from fullpipe.report.curves import charts
from fullpipe.schedule import Costs, Timeline
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import RunFolder, as_json
from fullpipe.training.output.model_card import model_card
from fullpipe.training.output.report import describe_stragglers, render_run_report
from fullpipe.training.output.trackers import Trackers
from fullpipe.training.state import TrainState

_RECENT_STEPS = 100
_LIBRARIES = ("fullpipe", "torch", "transformers", "tokenizers", "safetensors", "peft", "bitsandbytes", "datasets")


@dataclass
class Recorder:
    """Writes a run's records. All ranks make the same calls, and only rank 0 writes."""

    options: TrainOptions
    mesh: Mesh
    launch: dict[str, Any]  # from `describe_launch`
    trackers: Trackers
    console: Console

    def __post_init__(self) -> None:
        self._folder, self._writes = RunFolder(self.options.out), self.mesh.rank == 0
        self._last_metrics: dict[str, Any] = {}
        self._busy_seconds: deque[list[float]] = deque(maxlen=_RECENT_STEPS)

    def begin(self, identity: dict[str, Any], best: dict[str, Any] | None) -> None:
        """Records this launch in run.json and opens the metrics. It is the first change to the run's folder."""
        with self.mesh.sync_errors():
            if self._writes:
                self._folder.begin(identity, replace=self.options.force)
                self._folder.record_launch(self.launch, self.trackers.ids, best)
                self._last_metrics = self._folder.truncate_metrics(self.launch["step"])
                self.trackers.begin(self.launch)

    def log(self, values: Mapping[str, Any]) -> None:
        if self._writes:
            self._last_metrics = self._folder.append_metrics(values)
            self.trackers.log(self._last_metrics)
        if values["step"] > self.launch["step"] + 1:  # the first step warms up
            self._busy_seconds.append(values["busy_seconds"])

    def sync(self) -> None:
        """Flushes the metrics to disk. Call it before a checkpoint, so that none outlives the lines of its steps."""
        if self._writes:
            with self._folder.writing(), self._folder.metrics.open("ab") as file:
                os.fsync(file.fileno())
            self.trackers.flush()

    @contextmanager
    def adding_card(self, adapter: bool) -> Iterator[None]:
        """Wraps the saving of the model, and replaces the source's card that it copies. A user's own card stays."""
        with self.mesh.sync_errors():
            may_write = self._writes and self._folder.clear_card()
        yield
        with self.mesh.sync_errors():
            if may_write:
                self._folder.write_card(model_card(self.options, self.launch, self._last_metrics, adapter))

    def report(self, step: int, measured: Timeline, predicted: Timeline, costs: Costs) -> None:
        """Writes report.html with the timelines of `step`, and prints any stragglers. Collective."""
        options, folder = self.options, self._folder
        hosts = self.mesh.all_gather_object(socket.gethostname())
        with self.mesh.sync_errors():
            if not self._writes:
                return
            rows = [len(range(replica, options.batch_size, options.dp)) for replica in range(options.dp)]
            stragglers = describe_stragglers(self._busy_seconds, predicted, rows, hosts)
            note = " The first replica is shown." if options.dp > 1 else ""
            about = f"Step {step}, the last, on {self.launch['layout']}.{note}"
            curves = charts(values for values, _ in folder.read_metrics())
            sections = {"charts": curves, "findings": stragglers, "launches": folder.state().get("launches", [])}
            page = render_run_report(options.model, about, measured, predicted, costs, **sections)
            outcome = "see the run in {}" if folder.write_report(page) else "left {} as it was"
            self.console.print("\n".join([*stragglers, outcome.format(folder.report)]))


def describe_launch(
    options: TrainOptions, pipe: Pipeline, identity: Mapping[str, Any], layout: str, state: TrainState
) -> dict[str, Any]:
    """Returns run.json's record of this launch, which is enough to repeat it. `options` have defaults resolved."""
    schedule, model = pipe.schedule, identity["model"]
    values = {name: getattr(options, name) for name, option in declared_options(TrainOptions).items() if option.panel}
    values |= {"schedule": schedule.name, "microbatches": schedule.microbatches, "chunks": schedule.chunks}
    values |= {"partition": pipe.partition, "vocab_parallel": schedule.vocab_parallel, "steps": state.steps}
    if pipe.device.type == "cuda" and not pipe.pipeline_config.model.compile:  # so that a resumed run stays unfused
        values["compile"] = False
    launch = {
        "step": state.step,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": options.command,
        "job_ids": sorted(options.job_ids),
        "model": {"name": options.model, **{key: model[key] for key in ("commit", "weights", "adapter's commit")}},
        "layout": layout,
        "device": torch.cuda.get_device_name(pipe.device) if pipe.device.type == "cuda" else platform.machine(),
        "options": {"model": options.model, **values},
        "versions": _library_versions(),
    }
    return as_json(launch)


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
