"""The server's ranks. Rank 0 starts the HTTP process, and feeds the decoder from it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from queue import Empty, SimpleQueue

from fullpipe.distributed.startup import init_command_mesh
from fullpipe.formatting import format_bytes
from fullpipe.generation.engine_core import EngineCore
from fullpipe.generation.requests import Request, RequestUpdates, TokenOutput
from fullpipe.launch import signals
from fullpipe.serving.http.address import bind_socket
from fullpipe.serving.loading import find_model, load_engine, pin_model
from fullpipe.serving.messages import (
    CancelMessage,
    EngineInfo,
    MasksMessage,
    OutputMessage,
    StartMessage,
    StopMessage,
    SubmitMessage,
)
from fullpipe.serving.options import ModelOptions, ServeOptions

# The front ends when its link does. A signal to all of the job's processes must not end it sooner.
_API_SERVER_MAIN = (
    "import signal, sys; sys.path[:] = {path!r}; "
    "[signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)]; "
    "from fullpipe.serving.http.api_server import main; main({link}, {listener})"
)
_IDLE_SECONDS = 0.5
_MASK_SECONDS = 0.004
_EXIT_SECONDS = 5


def serve(model: ModelOptions, options: ServeOptions) -> None:
    """Collective. Returns after SIGTERM or Ctrl-C."""
    mesh = init_command_mesh(model.timeout, model.pp, model.tp, model.dp)
    model = pin_model(model, mesh)
    with ExitStack() as stack:
        with mesh.sync_errors():
            found = find_model(model)
            link = (
                stack.enter_context(_start_api_server(StartMessage(options, found.tokenizer_home)))
                if mesh.rank == 0
                else None
            )
        decoder = load_engine(found, model)
        decoder.preallocate_kv_cache()
        if link:
            reserved = f"{decoder.cache_tokens:,} tokens ({format_bytes(decoder.cache_bytes)})"
            print(f"reserved a KV cache of {reserved}", file=sys.stderr, flush=True)
        with signals.stoppable():
            decoder.run(ApiServerSource(link, decoder) if link else None)
    if link and not signals.STOP.is_set():
        raise RuntimeError("the HTTP process was killed or crashed")


@contextmanager
def _start_api_server(start: StartMessage) -> Iterator[Connection]:
    link, far_end = Pipe()
    with bind_socket(start.options) as listener, far_end:
        process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                _API_SERVER_MAIN.format(path=sys.path, link=far_end.fileno(), listener=listener.fileno()),
            ],
            # Each of malloc's arenas takes address space, and the front has many threads.
            env={"MALLOC_ARENA_MAX": "2", **os.environ, "TOKENIZERS_PARALLELISM": "false"},
            stdin=subprocess.DEVNULL,
            pass_fds=[far_end.fileno(), listener.fileno()],
            start_new_session=True,  # torchrun kills a rank's whole process group
        )
    link.send(start)
    yield link  # after a failure the front is left to tell its clients, which it does when this rank is gone
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    process.kill()


class ApiServerSource:
    """The decoder's source. A thread reads what the front sends, so that the front never waits for a step."""

    def __init__(self, link: Connection, decoder: EngineCore) -> None:
        self._connection, self._engine = link, decoder
        self._inbox: SimpleQueue[SubmitMessage | MasksMessage | CancelMessage | None] = SimpleQueue()
        self._open: dict[int, bool] = {}  # whether each follows a grammar
        self._masks_due: set[int] = set()
        self._status = decoder.stats, decoder.step_seconds  # as the front knows it
        self._stopping = self._closed = False
        budget = decoder.cache_tokens
        self._send(
            EngineInfo(
                min(decoder.max_positions or budget, budget),
                budget,
                frozenset(decoder.stop_tokens),
                decoder.vocab_size,
                decoder.model_type,
                decoder.generation_defaults,
            )
        )
        threading.Thread(target=self._receive_loop, name="fullpipe-feed", daemon=True).start()

    def poll(self, block: bool) -> RequestUpdates:
        self.emit([])
        if signals.STOP.is_set() and not self._stopping:
            self._stopping = True
            self._send(StopMessage())
        new: dict[int, Request] = {}
        masks: dict[int, bytes] = {}
        left: set[int] = set()
        for message in self._drain_inbox(block and not self._closed):
            if isinstance(message, SubmitMessage):
                new |= {request.id: request for request in message.requests}
            elif isinstance(message, MasksMessage):
                masks |= message.masks
                self._masks_due -= message.masks.keys()
            elif isinstance(message, CancelMessage):
                left |= message.request_ids
            else:
                self._closed, left = True, {*self._open, *new}
        self._masks_due.clear()
        cancelled = sorted(left & self._open.keys())
        for request in cancelled:
            del self._open[request]
        requests = [request for request in new.values() if request.id not in left]
        self._open |= {request.id: request.grammar_mask is not None for request in requests}
        return RequestUpdates(requests, cancelled, self._closed, tuple(masks.items()))

    def emit(self, tokens: list[TokenOutput]) -> None:
        for token in tokens:
            if token.finish_reason:
                del self._open[token.request_id]
            elif self._open[token.request_id]:
                self._masks_due.add(token.request_id)
        status = self._engine.stats, self._engine.step_seconds
        if tokens or status != self._status:
            self._status = status
            self._send(OutputMessage(tokens, *status))

    def _drain_inbox(self, block: bool) -> Iterator[SubmitMessage | MasksMessage | CancelMessage | None]:
        """What has come. The last step's masks get a moment, since an answer without its mask misses the next."""
        deadline = time.monotonic() + _MASK_SECONDS
        with suppress(Empty):
            if block:
                yield self._inbox.get(timeout=_IDLE_SECONDS)
            while True:
                yield self._inbox.get(bool(self._masks_due), max(0.0, deadline - time.monotonic()))

    def _receive_loop(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._inbox.put(self._connection.recv())
        finally:
            self._inbox.put(None)

    def _send(self, message: object) -> None:
        with suppress(OSError):  # the listener hears of a lost front
            self._connection.send(message)
