"""What a run keeps beside its weights: run.json, the metrics, the model card and the report.

All ranks make the same calls, and rank 0 writes.
"""

import socket
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from fullpipe.distributed.mesh import Mesh
from fullpipe.report.curves import charts
from fullpipe.schedule import Costs, Timeline
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.output.metrics import MetricsLog, read_metrics
from fullpipe.training.output.model_card import model_card
from fullpipe.training.output.step_report import render_run_report
from fullpipe.training.output.stragglers import describe_stragglers
from fullpipe.training.output.trackers import Trackers

_RECENT_STEPS = 100


class Recorder:
    def __init__(
        self, options: TrainOptions, mesh: Mesh, launch: dict[str, Any], trackers: Trackers, console: Console
    ) -> None:
        self._options, self._mesh, self._launch = options, mesh, launch
        self._trackers, self._console, self._folder = trackers, console, RunFolder(options.out)
        self._log: MetricsLog | None = None  # on rank 0, once the run has begun
        self._busy: deque[list[float]] = deque(maxlen=_RECENT_STEPS)

    def begin(self, identity: dict[str, Any], best: dict[str, Any] | None) -> None:
        """The first change to the run's folder."""
        with self._mesh.sync_errors():
            if self._mesh.rank == 0:
                self._folder.begin(identity, replace=self._options.force)
                self._folder.record_launch(self._launch, self._trackers.ids, best)
                self._log = MetricsLog(self._folder, self._launch["step"], self._trackers)
                self._trackers.begin(self._launch)

    def add(self, values: Mapping[str, Any]) -> None:
        if self._log is not None:
            self._log.add(values)
        if values["step"] > self._launch["step"] + 1:  # the first step warms up
            self._busy.append(values["busy_seconds"])

    def sync(self) -> None:
        if self._log is not None:
            self._log.sync()

    @contextmanager
    def adding_card(self, adapter: bool) -> Iterator[None]:
        """Around the saving of the model, which brings the source's card with it. The user's own stays."""
        with self._mesh.sync_errors():
            is_free = self._log is not None and self._folder.clear_card()
        yield
        with self._mesh.sync_errors():
            if is_free and self._log is not None:
                self._folder.write_card(model_card(self._options, self._launch, self._log.last, adapter))

    def report(self, step: int, measured: Timeline, predicted: Timeline, costs: Costs) -> None:
        options, folder, hosts = self._options, self._folder, self._mesh.all_gather_object(socket.gethostname())
        with self._mesh.sync_errors():
            if self._mesh.rank:
                return
            rows = [len(range(replica, options.batch_size, options.dp)) for replica in range(options.dp)]
            slow = describe_stragglers(self._busy, predicted, rows, hosts)
            shown = " The first replica is shown." if options.dp > 1 else ""
            about = f"Step {step}, the last, on {self._launch['layout']}.{shown}"
            curves = charts(values for values, _ in read_metrics(folder.metrics))
            launches = folder.state().get("launches", [])
            page = render_run_report(options.model, about, measured, predicted, costs, curves, slow, launches)
            seen = f"see the run in {folder.report}" if folder.write_report(page) else f"left {folder.report} as it was"
            self._console.print("\n".join([*slow, seen]))
