"""Supervision under torchrun, where fullpipe's launcher is absent and so the ranks watch each other."""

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
from fullpipe.launch.heartbeats import HeartbeatStore, connect_to_store
from fullpipe.launch.supervisor import SILENCE_SECONDS, HangDetector, Supervisor
from fullpipe.launch.watchdog import ACTIVITY, HEARTBEAT_SECONDS, Heartbeat, HeartbeatSampler, die_with_parent

_PRINT_SECONDS = 0.5
_REPORT_SECONDS = 10
_NO_STORE = Failure("the first node's torchrun has ended or is unreachable; its log may hold the cause")
_supervisors: list["RankSupervisor"] = []


def under_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def start_supervisor() -> "RankSupervisor":
    """Returns this process's supervisor, which the first call starts. All ranks must make that call."""
    if not _supervisors:
        die_with_parent()
        _supervisors.append(RankSupervisor(HeartbeatStore(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))))
    return _supervisors[0]


def report_failure(failure: Failure) -> None:
    """Prints a failure once for all ranks of a node. On a supervised rank it ends the job and does not return."""
    if _supervisors:
        _supervisors[0].fail(failure)
    if under_torchrun():
        # torchrun ends all ranks as soon as one exits, so the others wait until the first has had its say.
        attempt = "/".join(os.environ.get(name, "") for name in ("TORCHELASTIC_RESTART_COUNT", "GROUP_RANK"))
        with suppress(RuntimeError):  # without the store, a repeated message is better than none
            if connect_to_store().add(f"fullpipe/failures/{attempt}", 1) > 1:
                time.sleep(_REPORT_SECONDS)
    failure.show()


class RankSupervisor(Supervisor):
    """A thread in one of torchrun's ranks that posts heartbeats, and ends the process if any rank fails."""

    def __init__(self, heartbeats: HeartbeatStore) -> None:
        super().__init__(signals.SignalPipe())
        self.heartbeats, self._sampler = heartbeats, HeartbeatSampler()
        self._local_failure: Failure | None = None  # set by the main thread
        self._graceful = self._tracebacks = self._has_store = True
        heartbeats.post(self._sampler.sample())
        # torchrun's SIGTERM after a peer's death must leave the time to name that peer.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self.signal_pipe.listen([signal.SIGTERM])
        self._previous_excepthook, sys.excepthook = sys.excepthook, self._excepthook
        self._thread = threading.Thread(target=self._supervise_and_exit, name="fullpipe-watch", daemon=True)
        self._thread.start()
        atexit.register(self._stop_at_exit)
        os.register_at_fork(after_in_child=self._reset_in_forked_child)

    def configure_for_cli(self, graceful: bool) -> None:
        """Hides tracebacks and, if `graceful`, turns the first SIGTERM or Ctrl-C into a request to stop."""
        self._graceful, self._tracebacks = graceful, False
        self.signal_pipe.listen(signals.STOP_SIGNALS if graceful else ())

    def fail(self, failure: Failure) -> NoReturn:
        """Ends the job, reporting this failure unless another came earlier."""
        self._local_failure = failure
        self.signal_pipe.wake()
        self._thread.join()  # it ends the process, unless it is gone already
        self._exit(failure)

    def finished(self) -> bool:
        return ACTIVITY.finished

    def poll_ranks(self) -> Iterator[Failure]:
        heartbeat = self._sampler.sample()
        if self._local_failure:
            yield self._local_failure
        try:
            cause = self._exchange_heartbeats(heartbeat) if self._has_store else None
            if cause:
                yield replace(cause, secondary=False)  # the rank that recorded it has waited for a better one
        except RuntimeError:
            self._has_store = False
        # The loss of the store is no failure for a rank which needs its peers no more.
        if not self._has_store and (self.secondary_failure or heartbeat.timeout_applies):
            yield replace(self.secondary_failure or _NO_STORE, secondary=False)

    def forward_signal(self, number: int) -> Failure | None:
        # A neighbour that left in order is a cause only if this rank is still at work with it.
        at_work = ACTIVITY.open_calls > 0 or signals.may_stop() or self._local_failure is not None
        needed = at_work and signals.stop_signal() is None
        with suppress(RuntimeError):
            if self._has_store and (cause := _dead_local_peer(self.heartbeats.read_all(), finished_too=needed)):
                return cause
        # torchrun passes a second Ctrl-C on as SIGTERM. Two SIGTERMs are a scheduler's and torchrun's copy of it.
        stops = signal.SIGINT not in self.signals and self._graceful and signals.request_stop(number)
        return None if stops else failure_from_signal(number)

    def _exchange_heartbeats(self, heartbeat: Heartbeat) -> Failure | None:
        """Posts this rank's heartbeat, and returns another rank's failure or death, if there is one."""
        self.heartbeats.post(heartbeat)
        if failure := self.heartbeats.failure():
            return failure
        # Only a rank that lost a peer or is close to the timeout reads the heartbeats, so a large job spares the store.
        near_timeout = heartbeat.stalled_seconds >= heartbeat.limit - SILENCE_SECONDS - HEARTBEAT_SECONDS
        if not (self.secondary_failure or (heartbeat.timeout_applies and near_timeout)):
            self.detector = HangDetector()
            return None
        heartbeats = self.heartbeats.read_all()
        self.detector.observe(heartbeats, 0)
        silent = (failure_from_exit(rank, heartbeats[rank]) for rank in self.detector.silent_ranks())
        return (_dead_local_peer(heartbeats) or next(silent, None)) if self.secondary_failure else None

    def _supervise_and_exit(self) -> None:
        if failure := self.supervise():
            self._exit(failure)

    def _exit(self, failure: Failure) -> NoReturn:
        try:
            self._report_once(failure)
        finally:
            os._exit(failure.code)

    def _report_once(self, failure: Failure) -> None:
        """Prints the job's first failure on one rank of each node, and waits for the others to see it."""
        reports = True
        with suppress(RuntimeError):
            failure = self.heartbeats.record_failure(failure)
            reports = self.heartbeats.claim_reporting()
        with suppress(OSError, ValueError):
            if reports:
                # torch's excepthook puts a buffer in the place of stderr, and prints it only if we return.
                sys.stderr = sys.__stderr__
                failure.show(self._tracebacks)
            sys.stdout.flush()
        if failure.frozen_rank is not None:  # torchrun would wait 30 s for it
            with suppress(RuntimeError, OSError):
                heartbeat = self.heartbeats.read_all()[failure.frozen_rank]
                if _is_peer_on_this_node(heartbeat) and reports:
                    os.kill(heartbeat.pid, signal.SIGKILL)
        # The store goes with the first node's ranks, and the other nodes have yet to read it.
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(self.heartbeats.size)
        time.sleep(_PRINT_SECONDS + (0 if one_node else HEARTBEAT_SECONDS))

    def _excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if _supervisors:
            self.fail(failure_from_exception(self.heartbeats.rank, error))
        self._previous_excepthook(kind, error, trace)

    def _stop_at_exit(self) -> None:
        # A thread that is inside torch while the interpreter shuts down aborts the process.
        ACTIVITY.finished = True
        self.signal_pipe.wake()
        self._thread.join(_REPORT_SECONDS)
        self.signal_pipe.restore()
        with suppress(RuntimeError):
            self.heartbeats.post(self._sampler.sample())

    def _reset_in_forked_child(self) -> None:
        _supervisors.clear()
        atexit.unregister(self._stop_at_exit)
        self.signal_pipe.restore()


def _dead_local_peer(heartbeats: dict[int, Heartbeat], finished_too: bool = False) -> Failure | None:
    """Returns a failure for a rank of this node whose process is gone; one that finished counts if `finished_too`."""
    for rank, heartbeat in sorted(heartbeats.items(), key=lambda pair: pair[1].finished):
        if _is_peer_on_this_node(heartbeat) and (finished_too or not heartbeat.finished):
            try:
                os.kill(heartbeat.pid, 0)
            except ProcessLookupError:
                return failure_from_exit(rank, heartbeat)
    return None


def _is_peer_on_this_node(heartbeat: Heartbeat) -> bool:
    return heartbeat.node == os.environ.get("GROUP_RANK") and heartbeat.pid != os.getpid()
