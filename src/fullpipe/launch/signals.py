"""Turn SIGTERM and Ctrl-C into a request to stop, where the code that is running can honour one."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

STOP = threading.Event()
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_LATE = 0x80  # marks the copy of a signal that comes from its Python handler
_received: list[int] = []
_scopes: list[None] = []


@contextmanager
def stoppable() -> Iterator[None]:
    """Within this, on a rank of `launch(..., graceful=True)`, the first signal only sets `STOP`."""
    _scopes.append(None)
    try:
        yield
    finally:
        _scopes.pop()


def stop_signal() -> int | None:
    """The number of the signal that set `STOP` on this rank."""
    return _received[0] if _received else None


def may_stop() -> bool:
    return bool(_scopes) and not _received


def request_stop(number: int) -> bool:
    """Whether the rank will stop by itself. One signal may come by two routes, so a repeat changes nothing."""
    if may_stop():
        _received.append(number)
        STOP.set()
    return bool(_received)


class SignalPipe:
    """Signals as something to `wait` on.

    A Python handler runs only once the main thread is out of native code, which a rank that waits for a peer is not.
    The wake-up descriptor is written at once. The handler writes too, in case an event loop takes that over.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._seen: Counter[int] = Counter()
        self._before: dict[int, object] = {}
        self._wakes = False

    def fileno(self) -> int:
        return self._reader

    def listen(self, numbers: Sequence[int]) -> None:
        if not numbers or threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            self._before.setdefault(number, signal.signal(number, self._handle))
        if not self._wakes:
            other = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            self._wakes = other == -1
            if not self._wakes:
                signal.set_wakeup_fd(other)

    def read(self) -> list[int]:
        """The signals since the last call."""
        new = []
        with suppress(BlockingIOError):
            for byte in os.read(self._reader, 256):
                self._seen[byte] += 1
                number = byte & ~_LATE
                ours = number in self._before and signal.getsignal(number) == self._handle
                if ours and self._seen[byte] > self._seen[byte ^ _LATE]:
                    new.append(number)
        return new

    def wake(self) -> None:
        self._write(0)

    def restore(self) -> None:
        """Hand the signals back. A forked child must, or its signals would count as its parent's."""
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler or signal.SIG_DFL)  # type: ignore[arg-type]
        if self._wakes:
            signal.set_wakeup_fd(-1)
        self._before, self._wakes = {}, False

    def close(self) -> None:
        self.restore()
        os.close(self._reader)
        os.close(self._writer)

    def _handle(self, number: int, frame: object) -> None:
        self._write(number | _LATE)

    def _write(self, byte: int) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, bytes([byte]))
