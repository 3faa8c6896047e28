"""What this rank is doing. The working thread only stores attributes; a watch thread reads them once a beat."""

import ctypes
import gc
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from fullpipe.errors import FullpipeError

DEFAULT_TIMEOUT = 1800.0
HEARTBEAT_SECONDS = 1.0
NOTE_PREFIX = "while running "

_COLLECTIVES = ("distributed_c10d.py", "_functional_collectives.py")
_PR_SET_PDEATHSIG = 1


@dataclass
class Timeout:
    """One pipeline's. Its calls put it in force."""

    seconds: float = DEFAULT_TIMEOUT
    started: bool = False  # every rank has reached the first step

    @property
    def limit(self) -> float:
        return self.seconds if self.started else max(self.seconds, DEFAULT_TIMEOUT)


@dataclass(slots=True)
class Activity:
    op: object = None  # the executor's instruction
    ticks: int = 0
    open_calls: int = 0  # how many calls of the library are under way
    timeout: Timeout = field(default_factory=Timeout)
    longest_timeout: float = DEFAULT_TIMEOUT  # of all the timeouts so far
    finished: bool = False
    thread: int | None = field(default_factory=lambda: threading.main_thread().ident)
    phases: dict[int | None, tuple[str, ...]] = field(default_factory=dict)


ACTIVITY = Activity()


@dataclass(frozen=True)
class Heartbeat:
    """One beat of one rank."""

    count: int = 0
    stalled_seconds: float = 0.0  # seconds since it last made progress
    limit: float = DEFAULT_TIMEOUT
    timeout_applies: bool = False  # it is somewhere that the timeout applies
    waiting: bool = False  # for a peer
    finished: bool = False
    phase: str = ""
    source_line: str = ""
    pid: int = 0
    node: str = ""


@contextmanager
def named_phase(description: str) -> Iterator[None]:
    """Name a long phase, such as "saving a checkpoint", for failure messages.

    It may take any time, as long as no rank waits within it for another for longer than the timeout.
    """
    thread = threading.get_ident()
    outer = ACTIVITY.phases.get(thread, ())
    ACTIVITY.phases[thread] = (*outer, description)
    ACTIVITY.ticks += 1
    try:
        yield
    except FullpipeError:
        raise  # it explains itself
    except Exception as error:
        error.add_note(NOTE_PREFIX + description)
        raise
    finally:
        ACTIVITY.ticks += 1
        ACTIVITY.phases[thread] = outer
        if not outer:
            del ACTIVITY.phases[thread]


@contextmanager
def enforce_timeout(description: str) -> Iterator[None]:
    """A call that all ranks make together, and in which standing still for the timeout is a hang."""
    ACTIVITY.open_calls += 1
    try:
        with named_phase(description):
            yield
    finally:
        ACTIVITY.open_calls -= 1
        ACTIVITY.op = None


def wait(handle: Any) -> None:
    """Wait for a message or a collective, and say so: a rank that waits for a peer is not the cause of a hang."""
    handle.wait()


def describe_op(op: object) -> str:
    message = getattr(op, "message", None)
    return str(op) if message is None else f"{type(op).__name__} of {message}"


def set_timeout(timeout: float | None) -> None:
    """Begin a start-up, in which the default applies if it is longer, until `start_steps`."""
    if timeout is None:
        timeout = DEFAULT_TIMEOUT
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise FullpipeError(f"timeout={timeout!r} must be a number of seconds above 0, such as 600.")
    ACTIVITY.timeout, ACTIVITY.longest_timeout = Timeout(timeout), max(ACTIVITY.longest_timeout, timeout)


def end_startup() -> None:
    ACTIVITY.timeout.started, ACTIVITY.thread = True, threading.get_ident()


def die_with_parent() -> None:
    """Have Linux end this process with its launcher, which works even while it is frozen or holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


class Stopwatch:
    """Leaves out long gaps between laps, so that a job which is suspended as a whole does not wake up as hung."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        last, self._last = self._last, time.monotonic()
        return min(self._last - last, 2 * HEARTBEAT_SECONDS)


class HeartbeatSampler:
    """Takes this rank's status, from another thread."""

    def __init__(self) -> None:
        self._stopwatch, self._beat, self._still = Stopwatch(), 0, 0.0
        self._mark: object = None

    def sample(self) -> Heartbeat:
        op, phases = ACTIVITY.op, ACTIVITY.phases.get(ACTIVITY.thread, ())
        # A first step imports much, which is slow but is progress.
        mark, lap = (id(op), ACTIVITY.ticks, len(sys.modules)), self._stopwatch.lap()
        self._still = self._still + lap if mark == self._mark else 0.0
        self._mark, self._beat = mark, self._beat + 1
        with _gc_paused():
            frame = sys._current_frames().get(ACTIVITY.thread or 0)
            waiting = frame is not None and _is_waiting_for_peer(frame)
        return Heartbeat(
            count=self._beat,
            stalled_seconds=self._still,
            limit=ACTIVITY.timeout.limit,
            timeout_applies=ACTIVITY.open_calls > 0 or (bool(phases) and waiting),
            waiting=waiting,
            finished=ACTIVITY.finished,
            phase=describe_op(op) if op is not None else phases[-1] if phases else "",
            source_line=f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "",
            pid=os.getpid(),
            node=os.environ.get("GROUP_RANK", ""),
        )


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Python 3.11 may collect garbage while it makes a frame's object, and so let that frame's thread run on."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _is_waiting_for_peer(frame: FrameType) -> bool:
    """Within `wait`, or within one of torch's blocking collectives, which an optimizer or a script may call too."""
    stack = (outer.f_code for outer, _ in traceback.walk_stack(frame))
    return any(code is wait.__code__ or code.co_filename.endswith(_COLLECTIVES) for code in stack)
