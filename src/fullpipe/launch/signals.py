"""Graceful stopping: SIGTERM and Ctrl-C become a request to stop, where the running code can honour one."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

STOP = threading.Event()
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_FROM_HANDLER = 0x80  # marks the copy of a signal that comes from its Python handler
_received: list[int] = []
_stoppable_scopes: list[None] = []


@contextmanager
def stoppable() -> Iterator[None]:
    """Within this context, on a rank of `launch(..., graceful=True)`, the first signal only sets `STOP`."""
    _stoppable_scopes.append(None)
    try:
        yield
    finally:
        _stoppable_scopes.pop()


def stop_signal() -> int | None:
    """Returns the number of the signal that set `STOP` on this rank, if any."""
    return _received[0] if _received else None


def may_stop() -> bool:
    """Returns whether a signal would now be taken as a first request to stop."""
    return bool(_stoppable_scopes) and not _received


def request_stop(number: int) -> bool:
    """Sets `STOP` if the rank is stoppable, and returns whether it will stop by itself.

    One signal may arrive by two routes, so a repeat changes nothing.
    """
    if may_stop():
        _received.append(number)
        STOP.set()
    return bool(_received)


class SignalPipe:
    """A pipe that signals are written to, so that a thread can `wait` for them.

    A Python handler runs only once the main thread is out of native code, which a rank that waits for a peer is not.
    The wake-up descriptor is written at once. The handler writes too, in case an event loop takes that over.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._seen: Counter[int] = Counter()
        self._previous_handlers: dict[int, object] = {}
        self._owns_wakeup_fd = False

    def fileno(self) -> int:
        return self._reader

    def listen(self, numbers: Sequence[int]) -> None:
        """Redirects these signals into the pipe. It does nothing outside the main thread."""
        if not numbers or threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            self._previous_handlers.setdefault(number, signal.signal(number, self._on_signal))
        if not self._owns_wakeup_fd:
            other = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            self._owns_wakeup_fd = other == -1
            if not self._owns_wakeup_fd:
                signal.set_wakeup_fd(other)

    def read(self) -> list[int]:
        new = []
        with suppress(BlockingIOError):
            for byte in os.read(self._reader, 256):
                self._seen[byte] += 1
                number = byte & ~_FROM_HANDLER
                ours = number in self._previous_handlers and signal.getsignal(number) == self._on_signal
                if ours and self._seen[byte] > self._seen[byte ^ _FROM_HANDLER]:
                    new.append(number)
        return new

    def wake(self) -> None:
        """Wakes a thread that waits on the pipe, without a signal."""
        self._write(0)

    def restore(self) -> None:
        """Reinstates the previous handlers. A forked child must, or its signals would count as its parent's."""
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler or signal.SIG_DFL)  # type: ignore[arg-type]
        if self._owns_wakeup_fd:
            signal.set_wakeup_fd(-1)
        self._previous_handlers, self._owns_wakeup_fd = {}, False

    def close(self) -> None:
        self.restore()
        os.close(self._reader)
        os.close(self._writer)

    def _on_signal(self, number: int, frame: object) -> None:
        self._write(number | _FROM_HANDLER)

    def _write(self, byte: int) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, bytes([byte]))
