"""A lock that keeps a second run out of a folder. The kernel releases it however its process ends."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from fullpipe.errors import FullpipeError

_WAIT_SECONDS = 2.0  # a run that was just killed takes a moment to go
_LEASE_SECONDS = 30.0


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks `folder`, creating it if needed. A folder that was created here is removed again if it stays empty."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    file = folder / ".lock"
    lock: BaseFileLock = FileLock(file, _WAIT_SECONDS, on_acquired=_write_holder)
    try:
        with suppress(FileNotFoundError):  # the run that held it took its empty folder with it
            lock.acquire()
        lock.acquire()
    except Timeout:
        raise _in_use_error(folder) from None
    except OSError as error:
        if error.filename:  # it is the file that cannot be made
            raise
        lock = _acquire_lease(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release(force=True)
        with suppress(OSError):
            for path in created:
                path.rmdir()


def _acquire_lease(folder: Path) -> BaseFileLock:
    """Takes a lease that a thread renews, for a file system without locks. A killed run's lease expires."""
    lease = SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
    try:
        lease.acquire(_LEASE_SECONDS + _WAIT_SECONDS)
    except Timeout:
        raise _in_use_error(folder) from None
    return lease


def _in_use_error(folder: Path) -> FullpipeError:
    holder = "another process"
    with suppress(OSError):
        holder = (folder / ".lock").read_text(errors="replace")[:200] or holder
    return FullpipeError(f"{folder} is in use by a run ({holder}); stop that, or choose another --out.")


def _write_holder(descriptor: int) -> None:
    with suppress(OSError):  # the name only improves a message
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
