"""The front's side of the grammar workers: it starts one for each HTTP request, and asks it for masks."""

import asyncio
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from fullpipe.generation.fairness import Client
from fullpipe.serving.http.lane import Lane
from fullpipe.serving.masks.matcher import GrammarError
from fullpipe.serving.masks.worker import HEADER_BYTES, framed

SECONDS = 5.0  # of processor time, for compiling a grammar and for each mask
_MAIN = "import sys; sys.path[:] = {path!r}; from fullpipe.serving.masks.worker import main; main({fd})"


class Grammars:
    """A client compiles one grammar at a time, and computes one batch of masks at a time, beside other clients'."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._compiling, self._masking = Lane(), Lane()
        self._server: asyncio.Task[tuple[subprocess.Popen[bytes], socket.socket]] | None = None

    async def compile(
        self, client: Client, grammar: str, stop_tokens: frozenset[int], cleanup: ExitStack
    ) -> tuple[socket.socket, bytes]:
        """The socket of a new worker, which lives until `cleanup` closes it, and the mask for the first token."""
        if not stop_tokens:
            raise GrammarError("this model has no token that ends an answer")
        async with self._compiling.turn(client):
            control = await self._fork_server()
            worker, far_end = socket.socketpair()
            cleanup.enter_context(worker)
            with far_end:
                socket.send_fds(control, [b"\0"], [far_end.fileno()])
            (mask,) = await _ask(worker, (grammar, stop_tokens))
        return worker, mask

    async def masks(self, client: Client, worker: socket.socket, drawn: list[tuple[int, int]]) -> list[bytes]:
        """The next mask for each pair of an answer's id and the token that was drawn for it."""
        async with self._masking.turn(client):
            return await _ask(worker, drawn)

    def close(self) -> None:
        if self._has_started():
            assert self._server
            process, control = self._server.result()
            control.close()
            process.kill()
            process.wait()

    def _has_started(self) -> bool:
        return bool(self._server and self._server.done() and not (self._server.cancelled() or self._server.exception()))

    async def _fork_server(self) -> socket.socket:
        """It is started for the first grammar, and again if it has been killed."""
        if self._server and self._has_started() and self._server.result()[0].poll() is not None:
            self.close()
            self._server = None
        self._server = self._server or asyncio.create_task(self._start())
        return (await asyncio.shield(self._server))[1]

    async def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if not isinstance(self._tokenizer, PreTrainedTokenizerFast):
            raise GrammarError("llguidance cannot read this model's tokenizer")
        control, far_end = socket.socketpair()
        with far_end:
            command = [sys.executable, "-c", _MAIN.format(path=sys.path, fd=far_end.fileno())]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()])
        description = await asyncio.to_thread(self._tokenizer.backend_tokenizer.to_str)
        await _ask(control, ((description, self._vocabulary), SECONDS))
        return process, control


async def _ask(worker: socket.socket, message: object) -> list[bytes]:
    worker.setblocking(False)
    try:
        await asyncio.get_running_loop().sock_sendall(worker, framed(message))
        length = int.from_bytes(await _receive(worker, HEADER_BYTES))
        reply: list[bytes] | str = pickle.loads(await _receive(worker, length))
    except (EOFError, ConnectionError):
        raise GrammarError(f"it takes more than {SECONDS:g} seconds, or too much memory") from None
    if isinstance(reply, str):
        raise GrammarError(reply)
    return reply


async def _receive(worker: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (part := await asyncio.get_running_loop().sock_recv(worker, length - len(data))):
            raise EOFError
        data += part
    return data
