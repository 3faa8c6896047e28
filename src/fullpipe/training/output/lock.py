"""Keep a second run out of a folder. The kernel holds the lock, so it ends with its process, however that ends."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from fullpipe.errors import FullpipeError

# A run that was just killed takes a moment to go.
_PATIENCE_SECONDS = 2.0
_LEASE_SECONDS = 30.0


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and removes it again if nothing was put there."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    file = folder / ".lock"
    lock: BaseFileLock = FileLock(file, _PATIENCE_SECONDS, on_acquired=_sign)
    try:
        with suppress(FileNotFoundError):  # the run that held it took its empty folder with it
            lock.acquire()
        lock.acquire()
    except Timeout:
        raise _in_use(folder, _holder(file)) from None
    except OSError as error:
        if error.filename:  # it is the file that cannot be made
            raise
        lock = _leased(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release(force=True)
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _leased(folder: Path) -> BaseFileLock:
    """On a file system without locks, take a lease that a thread renews. That of a killed run expires."""
    lease = SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
    try:
        lease.acquire(_LEASE_SECONDS + _PATIENCE_SECONDS)
    except Timeout:
        raise _in_use(folder, "another process") from None
    return lease


def _in_use(folder: Path, holder: str) -> FullpipeError:
    return FullpipeError(f"{folder} is in use by a run ({holder}); stop that, or choose another --out.")


def _sign(descriptor: int) -> None:
    with suppress(OSError):  # the name only improves a message
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


def _holder(file: Path) -> str:
    with suppress(OSError):
        if name := file.read_text(errors="replace")[:200]:
            return name
    return "another process"
