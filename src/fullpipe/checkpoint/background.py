"""The process's one thread for asynchronous checkpoint saves, and the failures that it has not yet reported."""

import atexit
import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

from fullpipe.errors import FullpipeError

_THREAD_NAME = "fullpipe-checkpoint"
# Failures of saves that the user still believes to have made checkpoints.
_unreported: list[BaseException] = []


class _SaveFuture(Future[None]):
    """The future of a save. Asking for its result or exception marks a failure as reported."""

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error in _unreported:
            _unreported.remove(error)
        return error


def wait() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()


def has_failed() -> bool:
    """Returns whether a background save has failed without being reported. It does not wait for a running save."""
    return bool(_unreported)


def raise_failure() -> None:
    """Waits for the running background save, and raises FullpipeError if any failure is still unreported."""
    wait()
    if _unreported:
        error = _unreported[0]
        _unreported.clear()
        raise FullpipeError(f"a checkpoint was not saved in the background: {error}") from error


def run(save: Callable[[], None], background: bool) -> Future[None]:
    """Runs `save` in the background thread or at once, and returns its future. At once, a failure is raised."""
    future = _SaveFuture()
    future.set_running_or_notify_cancel()  # one rank alone cannot cancel a save

    def work() -> None:
        try:
            save()
        except BaseException as error:
            _unreported.append(error)
            future.set_exception(error)
        else:
            future.set_result(None)

    if background:
        # Python waits for a thread that is no daemon before it runs the exit handlers that end the process groups.
        threading.Thread(target=work, name=_THREAD_NAME, daemon=False).start()
    else:
        save()
        future.set_result(None)
    return future


@atexit.register
def _fail_at_exit() -> None:
    """Makes a program whose last background save failed end with exit code 1."""
    try:
        raise_failure()
    except FullpipeError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        # A Python exit handler cannot set the exit code, and os._exit would lose what open files have buffered.
        # C's exit handlers run once Python has shut down in order.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
