"""The one thread of a process that writes checkpoints, and the failures of it that nobody has been told of yet."""

import atexit
import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

from fullpipe.errors import FullpipeError

_NAME = "fullpipe-checkpoint"
# The user believes that these saves made checkpoints.
_unseen: list[BaseException] = []


class _Outcome(Future[None]):
    """Asking for its result or its exception counts as having seen a failure."""

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error in _unseen:
            _unseen.remove(error)
        return error


def wait() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()


def has_failed() -> bool:
    """Whether a save has failed unseen. It does not wait for one that is under way."""
    return bool(_unseen)


def raise_failure() -> None:
    """Wait for the save that is under way, and raise the failure that nobody has seen, if there is one."""
    wait()
    if _unseen:
        error = _unseen[0]
        _unseen.clear()
        raise FullpipeError(f"a checkpoint was not saved in the background: {error}") from error


def run(job: Callable[[], None], background: bool) -> Future[None]:
    """In the foreground a failure is raised at once."""
    outcome = _Outcome()
    outcome.set_running_or_notify_cancel()  # one rank alone cannot cancel a save

    def work() -> None:
        try:
            job()
        except BaseException as error:
            _unseen.append(error)
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    if background:
        # Python waits for a thread that is no daemon before it runs the exit handlers that end the process groups.
        threading.Thread(target=work, name=_NAME, daemon=False).start()
    else:
        job()
        outcome.set_result(None)
    return outcome


@atexit.register
def _fail_at_exit() -> None:
    """A program whose last save failed ends with exit code 1."""
    try:
        raise_failure()
    except FullpipeError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        # A Python exit handler cannot set the exit code, and os._exit would lose what open files have buffered.
        # C's exit handlers run once Python has shut down in order.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
