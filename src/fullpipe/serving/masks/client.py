"""The API server's side of the grammar workers: it starts one for each HTTP request, and asks it for masks."""

import asyncio
import pickle
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from fullpipe.generation.fairness import Client
from fullpipe.serving.fair_semaphore import FairSemaphore
from fullpipe.serving.masks.matcher import GrammarError
from fullpipe.serving.masks.worker import HEADER_BYTES, frame_message

CPU_SECONDS_LIMIT = 5.0  # of processor time, for compiling a grammar and for each mask
_MAIN = "import sys; sys.path[:] = {path!r}; from fullpipe.serving.masks.worker import main; main({fd})"


class GrammarClient:
    """The client of the grammar workers. Each HTTP client gets one compilation and one mask batch at a time."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compiling, self._masking = FairSemaphore(), FairSemaphore()
        self._starting = asyncio.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket  # on which the fork server is sent each worker's socket

    async def compile(
        self, client: Client, grammar: str, stop_tokens: frozenset[int], cleanup: ExitStack | AsyncExitStack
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
        async with self._masking.acquire(client):
            return await _call_worker(worker, sampled)

    def close(self) -> None:
        if self._server:
            self._control.close()
            self._server.kill()
            self._server.wait()

    async def _ensure_fork_server(self) -> socket.socket:
        """Returns the socket of the process that has read the vocabulary and forks the workers. Starts it if needed."""
        if not isinstance(self._tokenizer, PreTrainedTokenizerFast):
            raise GrammarError("llguidance cannot read this model's tokenizer")
        async with self._starting:
            if self._server is None or self._server.poll() is not None:
                self.close()
                self._control, far_end = socket.socketpair()
                with far_end:
                    command = [sys.executable, "-c", _MAIN.format(path=sys.path, fd=far_end.fileno())]
                    self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()])
                try:
                    description = await asyncio.to_thread(self._tokenizer.backend_tokenizer.to_str)
                    await _call_worker(self._control, ((description, self._vocab_size), CPU_SECONDS_LIMIT))
                except BaseException:
                    self.close()
                    raise
            return self._control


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
