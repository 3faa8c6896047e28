"""The ranks, as the HTTP process sees them. All but `_receive` and `_send` runs on the event loop."""

import asyncio
import threading
from collections import Counter
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from fullpipe.generation.fairness import Client
from fullpipe.generation.requests import NO_TOKEN, Request, Token
from fullpipe.generation.scheduler import Load
from fullpipe.serving.http.errors import ApiError
from fullpipe.serving.http.link import Cancel, Masks, Progress, Ready, Stop, Submit
from fullpipe.serving.http.quota import Quota
from fullpipe.serving.options import ServeOptions

T = TypeVar("T")

_GRACE_SECONDS = 5
_BODY_BYTES = 64 << 20  # of all open requests, unless a single body may be larger
_TOP_LOGPROBS = 1 << 22  # that all open requests may come to. Each takes about 100 bytes until it is sent.


class Demand(NamedTuple):
    """What an HTTP request takes of each quota."""

    answers: int
    body_bytes: int
    top_logprobs: int


class Ticket:
    """One HTTP request that the server has taken on, with an id for each of its answers."""

    def __init__(self, client: Client, ids: range) -> None:
        self.client, self.ids = client, ids
        self.unfinished = set(ids)  # these have places in the queue, whoever has yet to read the others
        self.tokens: asyncio.Queue[Token | ApiError] = asyncio.Queue()
        self.unmasked: asyncio.Queue[Token] | None = None  # under a grammar, the tokens that a mask must follow
        self._failure: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    def fail(self, error: ApiError) -> None:
        if not self._failure.done():
            self._failure.set_result(error)
            self.tokens.put_nowait(error)

    async def next(self) -> Token:
        if isinstance(token := await self.tokens.get(), ApiError):
            raise token
        return token

    async def unless_failed(self, work: Coroutine[Any, Any, T]) -> T:
        return await _unless(self._failure, work)


async def _unless(failure: asyncio.Future[ApiError], work: Coroutine[Any, Any, T]) -> T:
    """Do the work, but drop it and raise if the failure comes first."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait((task, failure), return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise failure.result().with_traceback(None)
    finally:
        if task.cancel():
            await asyncio.wait([task])  # so that it stops using what the caller is about to close


class Engine:
    def __init__(self, link: Connection, ready: Ready, options: ServeOptions) -> None:
        self.ready, self.load, self.ended, self.totals = ready, Load(), asyncio.Event(), Counter[str]()
        self.step_seconds = 0.0
        self._link, self._sender, self._issued = link, ThreadPoolExecutor(1), 0
        self._tickets: dict[int, Ticket] = {}
        self._places = Quota[Ticket](options.max_requests, "answers")
        self._quotas = (  # in the order of `Demand`
            self._places,
            Quota[Ticket](max(_BODY_BYTES, options.max_body_bytes), "bytes of request bodies"),
            Quota[Ticket](_TOP_LOGPROBS, "top log-probabilities"),
        )
        self._closing: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    @property
    def open_requests(self) -> int:
        return self._places.total

    def listen(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive, args=(loop,), daemon=True).start()

    def check_open(self) -> None:
        if self._closing.done():
            raise self._closing.result().with_traceback(None)

    async def while_open(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work for a request that has no ticket yet, unless the server stops taking requests first."""
        return await _unless(self._closing, work)

    @contextmanager
    def ticket(self, client: Client, demand: Demand) -> Iterator[Ticket]:
        """Take a request on, or refuse it. However this context is left, what still runs is cancelled."""
        self.check_open()
        claims = list(zip(self._quotas, demand, strict=True))
        evictions = [(quota, victim) for quota, amount in claims for victim in quota.victims(client, amount)]
        for quota, victim in evictions:
            self._release(victim)
            victim.fail(quota.full())
        ticket = Ticket(client, range(self._issued, self._issued + demand.answers))
        self._issued += demand.answers
        self._tickets |= dict.fromkeys(ticket.ids, ticket)
        for quota, amount in claims:
            quota.take(ticket, amount)
        try:
            yield ticket
        finally:
            self._release(ticket)
            for request in ticket.ids:
                del self._tickets[request]
            if self._closing.done() and not self._tickets:
                self.ended.set()

    async def submit(self, ticket: Ticket, requests: list[Request]) -> None:
        """Returns once rank 0 has them, so a ticket has one message in the pipe at a time and others pass between."""
        if requests := [request for request in requests if request.id in ticket.unfinished]:
            self.totals["prompt"] += sum(len(request.prompt) for request in requests)
            await asyncio.wrap_future(self._sender.submit(self._send, Submit(requests)))

    def send_masks(self, masks: dict[int, bytes]) -> None:
        self._sender.submit(self._send, Masks(masks))

    def cancel(self, ticket: Ticket, requests: set[int]) -> None:
        if unfinished := requests & ticket.unfinished:
            self._finish(ticket, unfinished)
            self._sender.submit(self._send, Cancel(unfinished))

    def _finish(self, ticket: Ticket, requests: set[int]) -> None:
        ticket.unfinished -= requests
        self._places.release(ticket, len(requests))

    def _release(self, ticket: Ticket) -> None:
        self.cancel(ticket, ticket.unfinished)
        for quota in self._quotas:
            quota.release(ticket)

    def _send(self, message: Submit | Masks | Cancel) -> None:
        with suppress(OSError):  # the receiver hears of a lost rank
            self._link.send(message)

    def _receive(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(self._hear, self._link.recv())
            loop.call_soon_threadsafe(self._fail, 500, "a rank of the pipeline has failed, and the server is ending.")

    def _hear(self, message: Progress | Stop) -> None:
        if isinstance(message, Stop):
            reason = "the server is shutting down."
            self._close(reason)
            asyncio.get_running_loop().call_later(_GRACE_SECONDS if self._tickets else 0, self._fail, 503, reason)
            return
        self.load, self.step_seconds = message.load, message.step_seconds
        self.totals["answer"] += sum(token.token != NO_TOKEN for token in message.tokens)
        for token in message.tokens:
            if (ticket := self._tickets.get(token.request)) and token.request in ticket.unfinished:
                ticket.tokens.put_nowait(token)
                if token.finish:
                    self._finish(ticket, {token.request})
                elif ticket.unmasked:
                    ticket.unmasked.put_nowait(token)

    def _close(self, message: str) -> None:
        if not self._closing.done():
            self._closing.set_result(ApiError(503, message, code="unavailable"))

    def _fail(self, status: int, message: str) -> None:
        self._close(message)
        for ticket in set(self._tickets.values()):
            ticket.fail(ApiError(status, message, code="unavailable"))
        self.ended.set()
