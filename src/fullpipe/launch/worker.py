"""The main function of a rank that fullpipe's launcher started.

The launcher sends the pickled job over a connection, and later signal numbers. The rank sends back heartbeats and a
`RankResult`.
"""

import gc
import os
import pickle
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from threading import Lock, Thread
from typing import Any

from fullpipe.launch import signals
from fullpipe.launch.failure import Failure, failure_from_exception, failure_from_signal
from fullpipe.launch.watchdog import ACTIVITY, HEARTBEAT_SECONDS, HeartbeatSampler, die_with_parent


@dataclass(frozen=True)
class RankResult:
    result: Any = None
    failure: Failure | None = None


def run_worker(link_fd: int, listener_fd: int, graceful: bool) -> None:
    """Runs the launcher's job, and then stays until the launcher hangs up, so that a failure sets off no others."""
    die_with_parent()
    gc.set_threshold(20_000)  # importing torch makes a million objects, which each full collection would walk
    link, send_lock = Connection(link_fd), Lock()
    signal_pipe = signals.SignalPipe()
    os.set_inheritable(link_fd, False)
    os.set_inheritable(listener_fd, False)
    rank = int(os.environ["RANK"])
    try:
        job = link.recv_bytes()
    except (EOFError, OSError):
        return
    if graceful:
        signal_pipe.listen(signals.STOP_SIGNALS)
        os.register_at_fork(after_in_child=signal_pipe.restore)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    thread = Thread(target=_send_heartbeats, args=(link, send_lock, signal_pipe), name="fullpipe-watch", daemon=True)
    thread.start()
    try:
        _store = _serve_rendezvous_store(rank, listener_fd)
        result = pickle.loads(job)()
        outcome = pickle.dumps(RankResult(result if rank == 0 else None))
    except Exception as error:
        outcome = pickle.dumps(RankResult(failure=failure_from_exception(rank, error)))
    ACTIVITY.finished = True
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError), send_lock:
        link.send_bytes(outcome)
    thread.join()


def _send_heartbeats(link: Connection, send_lock: Lock, signal_pipe: signals.SignalPipe) -> None:
    """Sends heartbeats and handles signals until the launcher's connection closes, and then ends the process."""
    sampler = HeartbeatSampler()
    numbers: list[int] = []
    with suppress(EOFError, OSError):
        while True:
            fatal = [number for number in numbers if not (ACTIVITY.finished or signals.request_stop(number))]
            with send_lock:
                link.send(sampler.sample())
                for number in fatal:
                    link.send(RankResult(failure=failure_from_signal(number)))
            ready = wait([link, signal_pipe.fileno()], HEARTBEAT_SECONDS)
            numbers = [link.recv()] if link in ready else signal_pipe.read() if ready else []
    os._exit(1)


def _serve_rendezvous_store(rank: int, listener_fd: int) -> object:
    """On rank 0, serves the rendezvous store on the launcher's loopback socket while the returned object lives.

    Left to itself, `init_process_group` would listen on every interface. It shares a multi-tenant server that it finds
    on its port instead.
    """
    if rank:
        os.close(listener_fd)
        return None
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener_fd)
