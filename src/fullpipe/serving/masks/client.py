"""The API server's side of the grammar workers: it starts one for each HTTP request, and asks it for masks."""

import asyncio
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple, Self

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from fullpipe.generation.fairness import Client
from fullpipe.serving.fair_semaphore import FairSemaphore
from fullpipe.serving.masks.matcher import GrammarError
from fullpipe.serving.masks.worker import HEADER_BYTES, frame_message

CPU_SECONDS_LIMIT = 5.0  # of processor time, for compiling a grammar and for each mask
_MAIN = "import sys; sys.path[:] = {path!r}; from fullpipe.serving.masks.worker import main; main({fd})"


class ForkServer(NamedTuple):
    """The process that has read the vocabulary once, and forks a grammar worker for each request."""

    process: subprocess.Popen[bytes]
    control: socket.socket  # on which it is sent each worker's socket

    @classmethod
    async def start(cls, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> Self:
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            raise GrammarError("llguidance cannot read this model's tokenizer")
        control, far_end = socket.socketpair()
        with far_end:
            command = [sys.executable, "-c", _MAIN.format(path=sys.path, fd=far_end.fileno())]
            server = cls(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()]), control)
        with ExitStack() as on_failure:
            on_failure.callback(server.close)
            description = await asyncio.to_thread(tokenizer.backend_tokenizer.to_str)
            await _call_worker(control, ((description, vocab_size), CPU_SECONDS_LIMIT))
            on_failure.pop_all()
        return server

    def close(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()


class GrammarClient:
    """The client of the grammar workers. Each HTTP client gets one compilation and one mask batch at a time."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compiling, self._masking = FairSemaphore(), FairSemaphore()
        self._starting = asyncio.Lock()
        self._server: ForkServer | None = None

    async def compile(
        self, client: Client, grammar: str, stop_tokens: frozenset[int], cleanup: ExitStack
    ) -> tuple[socket.socket, bytes]:
        """Compiles a grammar in a new worker. Returns its socket, which `cleanup` closes, and the first mask."""
        if not stop_tokens:
            raise GrammarError("this model has no token that ends an answer")
        async with self._compiling.acquire(client):
            # A client that leaves must not cancel a start that others wait for.
            control = await asyncio.shield(self._ensure_fork_server())
            worker, far_end = socket.socketpair()
            cleanup.enter_context(worker)
            with far_end:
                socket.send_fds(control, [b"\0"], [far_end.fileno()])
            (mask,) = await _call_worker(worker, (grammar, stop_tokens))
        return worker, mask

    async def next_masks(self, client: Client, worker: socket.socket, sampled: list[tuple[int, int]]) -> list[bytes]:
        """Returns the next grammar mask for each (request id, sampled token) pair."""
        async with self._masking.acquire(client):
            return await _call_worker(worker, sampled)

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _ensure_fork_server(self) -> socket.socket:
        """Returns the fork server's socket, after starting that server if it is not running."""
        async with self._starting:
            if self._server is None or self._server.process.poll() is not None:
                self.close()
                self._server = await ForkServer.start(self._tokenizer, self._vocab_size)
            return self._server.control


async def _call_worker(worker: socket.socket, message: object) -> list[bytes]:
    """Sends a message to a worker and returns the masks that it replies with. Raises GrammarError if it fails."""
    worker.setblocking(False)
    try:
        await asyncio.get_running_loop().sock_sendall(worker, frame_message(message))
        length = int.from_bytes(await _receive_exactly(worker, HEADER_BYTES))
        reply: list[bytes] | str = pickle.loads(await _receive_exactly(worker, length))
    except (EOFError, ConnectionError):
        raise GrammarError(f"it takes more than {CPU_SECONDS_LIMIT:g} seconds, or too much memory") from None
    if isinstance(reply, str):
        raise GrammarError(reply)
    return reply


async def _receive_exactly(worker: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (part := await asyncio.get_running_loop().sock_recv(worker, length - len(data))):
            raise EOFError
        data += part
    return data
