"""Timing of each op, without a host-device sync."""

import time
from typing import Any

import torch

from fullpipe.schedule import Event, Op


class OpTimer:
    """A stopwatch for ops that starts when it is made. On a GPU it records CUDA events and reads them late."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._origin = self._mark()
        self._spans: list[tuple[Op, Any, Any]] = []

    def start(self) -> tuple[Any, int]:
        """Marks the start of an op, and returns the token to pass to `stop`."""
        return self._mark(), len(self._spans)

    def stop(self, op: Op, started: tuple[Any, int]) -> None:
        """Marks the end of `op`. If the op that it is paired with ended meanwhile, it counts from that one's end."""
        start, num_spans = started
        self._spans.append((op, start if num_spans == len(self._spans) else self._spans[-1][2], self._mark()))

    def events(self) -> tuple[Event, ...]:
        """Returns each op's start and end in seconds. On a GPU this waits for the ops to finish."""
        return tuple(Event(op, self._seconds(start), self._seconds(end)) for op, start, end in self._spans)

    def _mark(self) -> Any:
        if not self._is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, mark: Any) -> float:
        if not self._is_cuda:
            return float(mark - self._origin)
        mark.synchronize()
        return float(self._origin.elapsed_time(mark)) / 1000
