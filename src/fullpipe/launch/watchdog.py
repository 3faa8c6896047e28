"""This rank's side of the hang watchdog. The working thread only sets attributes, which heartbeats sample."""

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
    """One pipeline's watchdog timeout. Each call of that pipeline makes it the active one."""

    seconds: float = DEFAULT_TIMEOUT
    started: bool = False  # every rank has reached the first step
    inference: bool = False  # the pipeline does not train, so other advice applies if it runs out of memory

    @property
    def limit(self) -> float:
        """The seconds that apply now. Start-up gets at least the default, since loading is slow."""
        return self.seconds if self.started else max(self.seconds, DEFAULT_TIMEOUT)


@dataclass(slots=True)
class Activity:
    op: object = None  # the executor's instruction
    ticks: int = 0  # counts up whenever the rank makes progress
    open_calls: int = 0  # how many calls of the library are under way
    timeout: Timeout = field(default_factory=Timeout)
    longest_timeout: float = DEFAULT_TIMEOUT  # of all the timeouts so far
    finished: bool = False
    thread: int | None = field(default_factory=lambda: threading.main_thread().ident)
    phases: dict[int | None, tuple[str, ...]] = field(default_factory=dict)


ACTIVITY = Activity()


@dataclass(frozen=True)
class Heartbeat:
    """A snapshot of one rank's activity, which it sends once a second."""

    count: int = 0
    stalled_seconds: float = 0.0  # since it last made progress
    limit: float = DEFAULT_TIMEOUT
    timeout_applies: bool = False
    waiting: bool = False  # for a peer
    finished: bool = False
    phase: str = ""
    source_line: str = ""
    inference: bool = False
    pid: int = 0
    node: str = ""


@contextmanager
def named_phase(description: str) -> Iterator[None]:
    """Names a long phase, such as "saving a checkpoint", for failure messages.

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
    """Marks a collective call, in which making no progress for the timeout counts as a hang."""
    ACTIVITY.open_calls += 1
    try:
        with named_phase(description):
            yield
    finally:
        ACTIVITY.open_calls -= 1
        ACTIVITY.op = None


def wait(handle: Any) -> None:
    """Waits for a message or a collective, so that the watchdog does not blame a hang on this waiting rank."""
    handle.wait()


def set_timeout(timeout: float | None, inference: bool = False) -> None:
    """Activates a new pipeline's timeout. Until `end_startup`, the default timeout applies if that is longer."""
    if timeout is None:
        timeout = DEFAULT_TIMEOUT
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise FullpipeError(f"timeout={timeout!r} must be a number of seconds above 0, such as 600.")
    ACTIVITY.timeout = Timeout(timeout, inference=inference)
    ACTIVITY.longest_timeout = max(ACTIVITY.longest_timeout, timeout)


def end_startup() -> None:
    """Puts the pipeline's own timeout in force, and makes the calling thread the one that is watched."""
    ACTIVITY.timeout.started, ACTIVITY.thread = True, threading.get_ident()


def die_with_parent() -> None:
    """Has Linux kill this process when its parent ends, which works even while it is frozen or holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


class Stopwatch:
    """A lap timer that caps long gaps, so that a job which was suspended as a whole does not wake up as hung."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        last, self._last = self._last, time.monotonic()
        return min(self._last - last, 2 * HEARTBEAT_SECONDS)


class HeartbeatSampler:
    """Makes heartbeats from `ACTIVITY` and the working thread's stack. It runs in another thread."""

    def __init__(self) -> None:
        self._stopwatch = Stopwatch()
        self._count, self._stalled_seconds = 0, 0.0
        self._progress: object = None

    def sample(self) -> Heartbeat:
        op, phases = ACTIVITY.op, ACTIVITY.phases.get(ACTIVITY.thread, ())
        # A first step imports much, which is slow but is progress.
        progress, lap = (id(op), ACTIVITY.ticks, len(sys.modules)), self._stopwatch.lap()
        self._stalled_seconds = self._stalled_seconds + lap if progress == self._progress else 0.0
        self._progress, self._count = progress, self._count + 1
        with _gc_paused():
            frame = sys._current_frames().get(ACTIVITY.thread or 0)
            waiting = frame is not None and _is_waiting_for_peer(frame)
        return Heartbeat(
            count=self._count,
            stalled_seconds=self._stalled_seconds,
            limit=ACTIVITY.timeout.limit,
            timeout_applies=ACTIVITY.open_calls > 0 or (bool(phases) and waiting),
            waiting=waiting,
            finished=ACTIVITY.finished,
            phase=str(op) if op is not None else phases[-1] if phases else "",
            source_line=f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "",
            inference=ACTIVITY.timeout.inference,
            pid=os.getpid(),
            node=os.environ.get("GROUP_RANK", ""),
        )


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses garbage collection, during which Python 3.11 could let a thread run on while its frame is read."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _is_waiting_for_peer(frame: FrameType) -> bool:
    """Returns whether the stack is in `wait`, or in a blocking collective that an optimizer or script called."""
    stack = (outer.f_code for outer, _ in traceback.walk_stack(frame))
    return any(code is wait.__code__ or code.co_filename.endswith(_COLLECTIVES) for code in stack)
