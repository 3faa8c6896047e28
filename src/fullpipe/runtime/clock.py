"""Time each op without making the host wait for the device."""

import time
from typing import Any

import torch

from fullpipe.schedule.ops import Op
from fullpipe.schedule.timeline import Event


class OpTimer:
    """Starts when it is made. On a GPU it marks the stream with events, which are read only when asked for."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._start = self.mark()
        self._marks: list[tuple[Op, Any, Any]] = []

    def begin(self) -> tuple[Any, int]:
        return self.mark(), len(self._marks)

    def note(self, op: Op, begun: tuple[Any, int]) -> None:
        """The op ends now. If it took turns with another, it counts from that one's end."""
        self._marks.append((op, begun[0] if begun[1] == len(self._marks) else self._marks[-1][2], self.mark()))

    def events(self) -> tuple[Event, ...]:
        return tuple(Event(op, self._seconds(start), self._seconds(end)) for op, start, end in self._marks)

    def mark(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, mark: Any) -> float:
        if not self._cuda:
            return float(mark - self._start)
        mark.synchronize()
        return float(self._start.elapsed_time(mark)) / 1000
