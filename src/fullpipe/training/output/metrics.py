"""A run's metrics.jsonl."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fullpipe.training.output.folder import RunFolder
from fullpipe.training.output.trackers import Trackers


def read_metrics(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields the values of each complete line, with the file offset of its end."""
    with path.open("rb") as file:
        for line in file:
            try:
                values = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(values, dict) and isinstance(values.get("step"), int):
                yield values, file.tell()


class MetricsLog:
    """Appends to metrics.jsonl and to the trackers. Lines after step `start` are dropped, as those steps run again."""

    def __init__(self, folder: RunFolder, start: int, trackers: Trackers | None = None) -> None:
        self._folder, self._trackers = folder, trackers
        with folder.writing():
            folder.metrics.touch()
            kept = ((end, values) for values, end in read_metrics(folder.metrics) if start and values["step"] <= start)
            end, self.last = max(kept, default=(0, dict[str, Any]()))
            os.truncate(folder.metrics, end)

    def add(self, values: Mapping[str, Any]) -> None:
        """Appends one line. NaN and infinity become null, since JSON has neither."""
        self.last = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in values.items()
        }
        with self._folder.writing(), self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.last) + "\n")
        if self._trackers:
            self._trackers.log(self.last)

    def sync(self) -> None:
        """Flushes the log to disk. Call it before a checkpoint, so that none outlives the lines of its steps."""
        with self._folder.writing(), self._folder.metrics.open("ab") as file:
            os.fsync(file.fileno())
        if self._trackers:
            self._trackers.flush()
