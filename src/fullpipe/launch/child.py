"""The life of a rank that our launcher started.

Down its link come the job, then the numbers of signals. Up go beats and an `Outcome`.
"""

import gc
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from fullpipe.launch import signals
from fullpipe.launch.failure import Failure, failure_from_exception, failure_from_signal
from fullpipe.launch.watchdog import ACTIVITY, HEARTBEAT_SECONDS, HeartbeatSampler, die_with_parent


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    failure: Failure | None = None


def serve(link_fd: int, listener_fd: int, graceful: bool) -> None:
    """The rank stays until the launcher hangs up, so that its failure sets off no others."""
    die_with_parent()
    gc.set_threshold(20_000)  # importing torch makes a million objects, which each full collection would walk
    link, sending, inbox = Connection(link_fd), threading.Lock(), signals.SignalPipe()
    os.set_inheritable(link_fd, False)
    os.set_inheritable(listener_fd, False)
    rank = int(os.environ["RANK"])
    try:
        job = link.recv_bytes()
    except (EOFError, OSError):
        return
    if graceful:
        inbox.listen(signals.STOP_SIGNALS)
        os.register_at_fork(after_in_child=inbox.restore)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    watch = threading.Thread(target=_watch, args=(link, sending, inbox), name="fullpipe-watch", daemon=True)
    watch.start()
    try:
        _store = _host_store(rank, listener_fd)
        result = pickle.loads(job)()
        outcome = pickle.dumps(Outcome(result if rank == 0 else None))
    except Exception as error:
        outcome = pickle.dumps(Outcome(failure=failure_from_exception(rank, error)))
    ACTIVITY.finished = True
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError), sending:
        link.send_bytes(outcome)
    watch.join()


def _watch(link: Connection, sending: threading.Lock, inbox: signals.SignalPipe) -> None:
    pulse = HeartbeatSampler()
    numbers: list[int] = []
    with suppress(EOFError, OSError):
        while True:
            refused = [number for number in numbers if not (ACTIVITY.finished or signals.request_stop(number))]
            with sending:
                for message in (pulse.sample(), *(Outcome(failure=failure_from_signal(number)) for number in refused)):
                    link.send(message)
            ready = wait([link, inbox.fileno()], HEARTBEAT_SECONDS)
            numbers = [link.recv()] if link in ready else inbox.read() if ready else []
    os._exit(1)


def _host_store(rank: int, listener_fd: int) -> object:
    """On rank 0, serve the rendezvous store on the launcher's loopback socket, for as long as the result is kept.

    Left to itself, `init_process_group` would listen on every interface. It shares a multi-tenant server that it finds
    on its port instead.
    """
    if rank:
        os.close(listener_fd)
        return None
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener_fd)
