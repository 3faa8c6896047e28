"""The watch of a rank that torchrun started. With no launcher of ours, the ranks watch each other."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import NoReturn

from fullpipe.launch import signals
from fullpipe.launch.failure import Failure, failure_from_exception, failure_from_exit, failure_from_signal
from fullpipe.launch.hangs import SILENCE_SECONDS, HangDetector
from fullpipe.launch.heartbeats import HeartbeatStore, connect
from fullpipe.launch.supervisor import Supervisor
from fullpipe.launch.watchdog import ACTIVITY, HEARTBEAT_SECONDS, Heartbeat, HeartbeatSampler, die_with_parent

_SPEAK_SECONDS = 0.5
_REPORT_SECONDS = 10
_NO_STORE = Failure("the first node's torchrun has ended or is unreachable; its log may hold the cause")
_supervisors: list["RankSupervisor"] = []


def under_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def start_supervisor() -> "RankSupervisor":
    """This process's watch, which the first call starts. All ranks must make that call."""
    if not _supervisors:
        die_with_parent()
        _supervisors.append(RankSupervisor(HeartbeatStore(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))))
    return _supervisors[0]


def report_failure(failure: Failure) -> None:
    """Print a failure, once for all ranks of a machine. On a watched rank this ends the job and does not return."""
    if _supervisors:
        _supervisors[0].fail(failure)
    if under_torchrun():
        # torchrun ends all ranks as soon as one exits, so the others wait until the first has had its say.
        attempt = "/".join(os.environ.get(name, "") for name in ("TORCHELASTIC_RESTART_COUNT", "GROUP_RANK"))
        with suppress(RuntimeError):  # without the store, a repeated message is better than none
            if connect().add(f"fullpipe/failures/{attempt}", 1) > 1:
                time.sleep(_REPORT_SECONDS)
    failure.show()


class RankSupervisor(Supervisor):
    def __init__(self, heartbeats: HeartbeatStore) -> None:
        super().__init__(signals.SignalPipe())
        self.heartbeats, self._sampler = heartbeats, HeartbeatSampler()
        self._local_failure: Failure | None = None  # from the working thread
        self._graceful, self._tracebacks, self._has_store = True, True, True
        heartbeats.post(self._sampler.sample())
        # torchrun's SIGTERM after a peer's death must leave the time to name that peer.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self.signal_pipe.listen([signal.SIGTERM])
        self._hook, sys.excepthook = sys.excepthook, self._on_uncaught_exception
        self._thread = threading.Thread(target=self._run, name="fullpipe-watch", daemon=True)
        self._thread.start()
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._reset_in_forked_child)

    def configure_for_cli(self, graceful: bool) -> None:
        self._graceful, self._tracebacks = graceful, False
        self.signal_pipe.listen(signals.STOP_SIGNALS if graceful else ())

    def fail(self, failure: Failure) -> NoReturn:
        """End the job, for this failure or for an earlier one."""
        self._local_failure = failure
        self.signal_pipe.wake()
        self._thread.join()  # it ends the process, unless it is gone already
        self._end(failure)

    def finished(self) -> bool:
        return ACTIVITY.finished

    def poll_ranks(self) -> Iterator[Failure]:
        status = self._sampler.sample()
        if self._local_failure:
            yield self._local_failure
        try:
            if self._has_store and (cause := self._exchange(status)):
                yield replace(cause, secondary=False)  # the rank that recorded it has waited for a better one
        except RuntimeError:
            self._has_store = False
        # The loss of the store is no failure for a rank which needs its peers no more.
        if not self._has_store and (self.secondary_failure or status.timeout_applies):
            yield replace(self.secondary_failure or _NO_STORE, secondary=False)

    def forward_signal(self, number: int) -> Failure | None:
        # A neighbour that left in order is a cause only if this rank is still at work with it.
        needed = signals.stop_signal() is None and (
            ACTIVITY.open_calls > 0 or signals.may_stop() or self._local_failure is not None
        )
        with suppress(RuntimeError):
            if self._has_store and (cause := _dead_local_peer(self.heartbeats.read_all(), finished_too=needed)):
                return cause
        # torchrun passes a second Ctrl-C on as SIGTERM. Two SIGTERMs are a scheduler's and torchrun's copy of it.
        stops = signal.SIGINT not in self.signals and self._graceful and signals.request_stop(number)
        return None if stops else failure_from_signal(number)

    def _exchange(self, status: Heartbeat) -> Failure | None:
        """Post this rank's beat, and read what has become of the others."""
        self.heartbeats.post(status)
        if failure := self.heartbeats.failure():
            return failure
        # Only a rank that lost a peer or is close to the timeout reads the beats, so a large job spares the store.
        if not (
            self.secondary_failure
            or (status.timeout_applies and status.stalled_seconds >= status.limit - SILENCE_SECONDS - HEARTBEAT_SECONDS)
        ):
            self.detector = HangDetector()
            return None
        self.detector.observe(statuses := self.heartbeats.read_all(), 0)
        silent = (failure_from_exit(rank, statuses[rank]) for rank in self.detector.silent_ranks())
        return (_dead_local_peer(statuses) or next(silent, None)) if self.secondary_failure else None

    def _run(self) -> None:
        if failure := self.supervise():
            self._end(failure)

    def _end(self, failure: Failure) -> NoReturn:
        try:
            self._announce(failure)
        finally:
            os._exit(failure.code)

    def _announce(self, failure: Failure) -> None:
        speaks = True
        with suppress(RuntimeError):
            failure = self.heartbeats.record_failure(failure)
            speaks = self.heartbeats.claim_reporting()
        with suppress(OSError, ValueError):
            if speaks:
                # torch's excepthook puts a buffer in the place of stderr, and prints it only if we return.
                sys.stderr = sys.__stderr__
                failure.show(self._tracebacks)
            sys.stdout.flush()
        if failure.frozen_rank is not None:  # torchrun would wait 30 s for it
            with suppress(RuntimeError, OSError):
                if _is_local(status := self.heartbeats.read_all()[failure.frozen_rank]) and speaks:
                    os.kill(status.pid, signal.SIGKILL)
        # The store goes with the first node's ranks, and the other nodes have yet to read it.
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(self.heartbeats.size)
        time.sleep(_SPEAK_SECONDS + (0 if one_node else HEARTBEAT_SECONDS))
        os._exit(failure.code)

    def _on_uncaught_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if _supervisors:
            self.fail(failure_from_exception(self.heartbeats.rank, error))
        self._hook(kind, error, trace)

    def _finish(self) -> None:
        # A thread that is inside torch while the interpreter shuts down aborts the process.
        ACTIVITY.finished = True
        self.signal_pipe.wake()
        self._thread.join(_REPORT_SECONDS)
        self.signal_pipe.restore()
        with suppress(RuntimeError):
            self.heartbeats.post(self._sampler.sample())

    def _reset_in_forked_child(self) -> None:
        _supervisors.clear()
        atexit.unregister(self._finish)
        self.signal_pipe.restore()


def _dead_local_peer(statuses: dict[int, Heartbeat], finished_too: bool = False) -> Failure | None:
    for rank, status in sorted(statuses.items(), key=lambda pair: pair[1].finished):
        if _is_local(status) and (finished_too or not status.finished) and not _exists(status.pid):
            return failure_from_exit(rank, status)
    return None


def _is_local(status: Heartbeat) -> bool:
    return status.node == os.environ.get("GROUP_RANK") and status.pid != os.getpid()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
