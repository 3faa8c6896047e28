"""The processes that follow grammars. They import neither torch nor transformers, so a fork takes milliseconds.

A fork server reads the vocabulary once, and forks a worker for each socket that it is sent. A worker compiles one
grammar and computes the masks of one HTTP request's answers. llguidance cannot be interrupted, so the time limits are
timers that kill the worker. So does a lack of memory, or the closing of its socket.

    API server -> worker    (grammar, stop tokens), and then lists of (request id, token)
    worker -> API server    a list of masks, or the reason for a failure
"""

import os
import pickle
import resource
import select
import signal
import socket
import threading
from contextlib import suppress
from io import BufferedRWPair
from pathlib import Path
from typing import Any

import psutil

from fullpipe.serving.masks.matcher import GrammarError, GrammarMatcher, GrammarVocabulary

HEADER_BYTES = 8
_MEMORY_BYTES = 1 << 30  # that a worker may take, beyond the vocabulary
_NICENESS = 10  # the ranks and the API server come first


def frame_message(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(HEADER_BYTES) + data


def main(control_fd: int) -> None:
    """Runs the fork server, until the API server closes its socket."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the workers
    control = socket.socket(fileno=control_fd)
    with suppress(EOFError, ConnectionError):
        with control.makefile("rwb") as stream:
            arguments, seconds = _read(stream)
            try:
                vocabulary = GrammarVocabulary(*arguments)
            except ValueError as error:
                return _write(stream, str(error))
            _write(stream, [])
        while fds := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=fds[0]) as connection, suppress(OSError):  # a failed fork closes it
                if os.fork() == 0:
                    try:
                        control.close()
                        _limit_worker(connection)
                        _serve_masks(connection.makefile("rwb"), vocabulary, seconds)
                    finally:
                        os._exit(0)


def _serve_masks(stream: BufferedRWPair, vocabulary: GrammarVocabulary, cpu_seconds: float) -> None:
    """Compiles one grammar and then answers requests for masks. Each may take `cpu_seconds`, or the worker dies."""
    grammar, stop_tokens = _read(stream)
    matchers: dict[int, GrammarMatcher] = {}
    try:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        compiled = GrammarMatcher.compile(vocabulary, grammar, stop_tokens)
        _write(stream, [compiled.mask()])
        while True:
            masks = []
            for request_id, token in _read(stream):
                signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
                if request_id not in matchers:
                    matchers[request_id] = compiled.copy()
                matchers[request_id].accept(token)
                masks.append(matchers[request_id].mask())
            _write(stream, masks)
    except GrammarError as error:
        _write(stream, str(error))


def _limit_worker(connection: socket.socket) -> None:
    """Lowers this worker's priority, caps its memory, and makes it exit when `connection` closes, even mid-compile."""

    def exit_on_hangup() -> None:
        poller = select.poll()
        poller.register(connection, select.POLLHUP)
        poller.poll()
        os._exit(0)

    threading.Thread(target=exit_on_hangup, daemon=True).start()
    os.nice(_NICENESS)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES,) * 2)
    with suppress(OSError):  # only Linux has this
        Path("/proc/self/oom_score_adj").write_text("1000")


def _read(stream: BufferedRWPair) -> Any:
    return pickle.loads(stream.read(int.from_bytes(stream.read(HEADER_BYTES))))


def _write(stream: BufferedRWPair, message: list[bytes] | str) -> None:
    stream.write(frame_message(message))
    stream.flush()
