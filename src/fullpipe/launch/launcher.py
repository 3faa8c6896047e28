"""Runs a function on local ranks, or as one of torchrun's.

The launcher imports no torch. It holds one connection to each rank: the job goes down it, and heartbeats and the
result come back. A rank exits when its connection closes, so none outlives the launcher, however the launcher ends.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from fullpipe.errors import FullpipeError
from fullpipe.launch import signals, slurm, torchrun
from fullpipe.launch.failure import (
    EXIT_BAD_INPUT,
    Failure,
    RankError,
    failure_from_exception,
    failure_from_exit,
    failure_from_signal,
)
from fullpipe.launch.supervisor import SETTLE_SECONDS, Supervisor
from fullpipe.launch.watchdog import Heartbeat
from fullpipe.launch.worker import RankResult

T = TypeVar("T")
_Rank = tuple[Connection, subprocess.Popen[bytes]]

_HOST = "127.0.0.1"
_MAX_RANKS = 64  # unless there are more cores. Each holds a copy of torch.
# Ranks take the launcher's import path, so they can unpickle whatever it can pickle.
_RANK_MAIN = (
    "import sys; sys.path[:] = {path!r}; from fullpipe.launch.worker import run_worker; "
    "run_worker({link}, {listener}, {graceful})"
)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def joined_world_size(wanted: int | None = None) -> int | None:
    """Returns the world size if torchrun, srun or a similar launcher started this process as a rank, else None.

    If the job `wanted` just one rank, each task of srun is a job of its own.
    """
    if wanted != 1:
        slurm.export_rank_variables()
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def check_local_ranks(ranks: int) -> None:
    """Raises FullpipeError if `launch` would have to start this many ranks, and they are too many."""
    if joined_world_size(ranks) is None and ranks > max(_MAX_RANKS, available_cores()):
        raise FullpipeError(
            f"{ranks:,} ranks are too many to start on one machine; lower --pp, --tp or --dp, or start the job on "
            "several with torchrun."
        )


def launch(function: Callable[[], T], ranks: int, threads: int | None = None, *, graceful: bool = False) -> T:
    """Runs a picklable `function` on `ranks` new local processes, and returns rank 0's result.

    Each gets torchrun's environment variables and `threads` threads, by default its share of the cores. The function
    starts the process group, as building a `Pipeline` does, and closes its own files: exit handlers do not run. On the
    first failure all ranks are ended, and it is raised here, a `FullpipeError` as it is and any other as a `RankError`.

    If `graceful`, a first SIGTERM or Ctrl-C only sets `signals.STOP`, provided the ranks are in `signals.stoppable()`.

    A process that is a rank already just calls the function, and returns its own result.
    """
    if joined_world_size(ranks) is not None:
        return _run_as_rank(function, graceful)
    check_local_ranks(ranks)
    job = pickle.dumps(function)
    with ExitStack() as stack:
        signal_pipe = stack.enter_context(closing(signals.SignalPipe()))
        signal_pipe.listen(signals.STOP_SIGNALS if graceful else ())
        with socket.create_server((_HOST, 0)) as listener:
            environment = _rank_environment(ranks, threads, port=listener.getsockname()[1])
            started = [stack.enter_context(_start_rank(rank, environment, listener, graceful)) for rank in range(ranks)]
        # Ending every rank before waiting for any leaves none the time to complain of a lost peer.
        for _, process in started:
            stack.callback(process.kill)
        for link, _ in started:
            with suppress(ConnectionError):  # a rank that is dead already is reported below
                link.send_bytes(job)
        supervisor = _LocalSupervisor(started, signal_pipe)
        failure = supervisor.supervise()
    if failure == failure_from_signal(signal.SIGINT):
        raise KeyboardInterrupt
    if failure:
        raise FullpipeError(failure.message) if failure.code == EXIT_BAD_INPUT else RankError(failure)
    result: T = supervisor.outcomes[0].result
    return result


def _run_as_rank(function: Callable[[], T], graceful: bool) -> T:
    """Calls `function` in this process, which another launcher started as a rank."""
    try:
        if torchrun.under_torchrun():
            torchrun.start_supervisor().configure_for_cli(graceful)
        return function()
    except FullpipeError:
        raise
    except Exception as error:
        raise RankError(failure_from_exception(int(os.environ["RANK"]), error)) from error


def _rank_environment(ranks: int, threads: int | None, port: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **os.environ,
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(threads or os.environ.get("OMP_NUM_THREADS") or max(1, available_cores() // ranks)),
    }


@contextmanager
def _start_rank(rank: int, environment: dict[str, str], listener: socket.socket, graceful: bool) -> Iterator[_Rank]:
    """Starts a rank's process, yields the connection to it and the process, and kills it when the context ends."""
    link, far_end = Pipe()
    code = _RANK_MAIN.format(path=sys.path, link=far_end.fileno(), listener=listener.fileno(), graceful=graceful)
    # Ranks inherit the blocked signal, so Ctrl-C interrupts the launcher alone, even while they start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.DEVNULL,
            pass_fds=[far_end.fileno(), listener.fileno()],
        )
    finally:
        far_end.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield link, process
    finally:
        process.kill()
        link.close()
        process.wait()


class _LocalSupervisor(Supervisor):
    """The launcher's supervisor, which reads each rank's heartbeats and result from its connection."""

    def __init__(self, ranks: list[_Rank], signal_pipe: signals.SignalPipe) -> None:
        super().__init__(signal_pipe, [link for link, _ in ranks])
        self._ranks = ranks
        self.outcomes: dict[int, RankResult] = {}

    def finished(self) -> bool:
        return len(self.outcomes) == len(self._ranks)

    def poll_ranks(self) -> Iterator[Failure]:
        for rank, (link, process) in enumerate(self._ranks):
            # A child of the rank, such as a data loader's worker, may keep a dead rank's link open.
            failure = self._receive(rank) if link.poll() or process.poll() is not None else None
            if failure:
                yield failure

    def forward_signal(self, number: int) -> None:
        for link in self.links:
            with suppress(ConnectionError):
                link.send(number)

    def _receive(self, rank: int) -> Failure | None:
        """Reads one message from a rank. Returns a failure if it reports one, or if the rank has died."""
        link, process = self._ranks[rank]
        try:
            message = link.recv() if link.poll() else None
        except (EOFError, OSError):
            message = None
        if isinstance(message, Heartbeat):
            self.detector.observe({rank: message}, 0)
            return None
        if isinstance(message, RankResult):
            self.outcomes[rank] = message
            return message.failure
        with suppress(subprocess.TimeoutExpired):
            process.wait(SETTLE_SECONDS)
        return failure_from_exit(rank, self.detector.heartbeats.get(rank, Heartbeat()), process.returncode)
