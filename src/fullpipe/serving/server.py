"""The ranks' side of `fullpipe serve`. Rank 0 starts the API server, and gives its requests to the engine."""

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
from fullpipe.serving.messages import EngineInfo, OutputMessage, StopMessage
from fullpipe.serving.options import ModelOptions, ServeOptions

# The API server ends when its connection does. A signal to all of the job's processes must not end it sooner.
_API_SERVER_MAIN = (
    "import signal, sys; sys.path[:] = {path!r}; "
    "[signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)]; "
    "from fullpipe.serving.http.api_server import main; main({connection}, {listener})"
)
_IDLE_SECONDS = 0.5  # that an idle engine waits for a message
_MASK_SECONDS = 0.004  # that it waits for the masks which follow the last tokens
_EXIT_SECONDS = 5


def serve(model: ModelOptions, options: ServeOptions) -> None:
    """Loads the model and serves it until SIGTERM or Ctrl-C. Collective."""
    mesh = init_command_mesh(model.timeout, model.pp, model.tp, model.dp)
    model = pin_model(model, mesh)
    with ExitStack() as stack:
        with mesh.sync_errors():
            found = find_model(model)
            connection = None if mesh.rank else stack.enter_context(_start_api_server(options, found.tokenizer_source))
        engine = load_engine(found, model)
        engine.preallocate_kv_cache()
        if connection:
            reserved = f"{engine.cache_tokens:,} tokens ({format_bytes(engine.cache_bytes)})"
            print(f"reserved a KV cache of {reserved}", file=sys.stderr, flush=True)
        with signals.stoppable():
            engine.run(ApiServerSource(connection, engine) if connection else None)
    if connection and not signals.STOP.is_set():
        raise RuntimeError("the HTTP process was killed or crashed")


@contextmanager
def _start_api_server(options: ServeOptions, tokenizer_source: str) -> Iterator[Connection]:
    connection, far_end = Pipe()
    with bind_socket(options) as listener, far_end:
        code = _API_SERVER_MAIN.format(path=sys.path, connection=far_end.fileno(), listener=listener.fileno())
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            # Each of malloc's arenas takes address space, and the API server has many threads.
            env={"MALLOC_ARENA_MAX": "2", **os.environ, "TOKENIZERS_PARALLELISM": "false"},
            stdin=subprocess.DEVNULL,
            pass_fds=[far_end.fileno(), listener.fileno()],
            start_new_session=True,  # torchrun kills a rank's whole process group
        )
    connection.send((options, tokenizer_source))
    yield connection  # after a failure the API server lives on to tell its clients, once this rank is gone
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    process.kill()


class ApiServerSource:
    """The engine's request source in a server. A thread receives, so the API server never waits for a step."""

    def __init__(self, connection: Connection, engine: EngineCore) -> None:
        self._connection, self._engine = connection, engine
        self._inbox: SimpleQueue[RequestUpdates] = SimpleQueue()
        self._has_grammar: dict[int, bool] = {}  # for each unfinished request
        self._masks_due: set[int] = set()
        self._status = engine.stats, engine.step_seconds  # as the API server knows it
        self._stopping = self._closed = False
        info = EngineInfo(
            max_model_len=min(engine.model.max_positions or engine.cache_tokens, engine.cache_tokens),
            cache_tokens=engine.cache_tokens,
            stop_tokens=engine.stop_tokens,
            vocab_size=engine.model.vocab_size,
            model_type=engine.model.model_type,
            generation_defaults=engine.model.generation_defaults,
        )
        self._send(info)
        threading.Thread(target=self._receive_loop, name="fullpipe-feed", daemon=True).start()

    def poll(self, block: bool) -> RequestUpdates:
        self.emit([])
        if signals.STOP.is_set() and not self._stopping:
            self._stopping = True
            self._send(StopMessage())
        new: dict[int, Request] = {}
        masks: dict[int, bytes] = {}
        aborted: set[int] = set()
        for updates in self._drain_inbox(block and not self._closed):
            new |= {request.id: request for request in updates.requests}
            masks |= updates.masks
            self._masks_due -= dict(updates.masks).keys()
            aborted.update(updates.cancelled)
            if updates.closed:
                self._closed, aborted = True, {*self._has_grammar, *new}
        self._masks_due.clear()
        cancelled = sorted(aborted & self._has_grammar.keys())
        for request in cancelled:
            del self._has_grammar[request]
        requests = [request for request in new.values() if request.id not in aborted]
        self._has_grammar |= {request.id: request.grammar_mask is not None for request in requests}
        return RequestUpdates(requests, cancelled, self._closed, tuple(masks.items()))

    def emit(self, tokens: list[TokenOutput]) -> None:
        for token in tokens:
            if token.finish_reason:
                del self._has_grammar[token.request_id]
            elif self._has_grammar[token.request_id]:
                self._masks_due.add(token.request_id)
        status = self._engine.stats, self._engine.step_seconds
        if tokens or status != self._status:
            self._status = status
            self._send(OutputMessage(tokens, *status))

    def _drain_inbox(self, block: bool) -> Iterator[RequestUpdates]:
        """Yields the messages received. It waits briefly for due masks, since a request without one misses a batch."""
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
            self._inbox.put(RequestUpdates(closed=True))

    def _send(self, message: object) -> None:
        with suppress(OSError):  # the receiving thread reports a lost API server
            self._connection.send(message)
