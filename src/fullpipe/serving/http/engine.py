"""The ranks, as the HTTP process sees them. All but `_receive` runs on the event loop."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from fullpipe.generation.requests import NO_TOKEN, Request, Token
from fullpipe.generation.scheduler import Load
from fullpipe.serving.http.errors import ApiError
from fullpipe.serving.http.link import Cancel, Progress, Ready, Stop, Submit, Verdict

_GRACE_SECONDS = 5


class Ticket:
    """One HTTP request's places in the queue, a place for each answer."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self.events: asyncio.Queue[Verdict | Token | ApiError] = asyncio.Queue()

    async def next(self) -> Verdict | Token:
        if isinstance(event := await self.events.get(), ApiError):
            raise event
        return event


class Engine:
    def __init__(self, link: Connection, ready: Ready, max_requests: int) -> None:
        self.ready, self.load, self.ended, self.totals = ready, Load(), asyncio.Event(), Counter[str]()
        self._link, self._most, self._issued = link, max_requests, 0
        self._tickets: dict[int, Ticket] = {}
        self._running: set[int] = set()
        self._places: set[int] = set()  # a place is free once its answer has been made, whoever has yet to read it
        self._closed: tuple[int, str] | None = None

    @property
    def open_requests(self) -> int:
        return len(self._places)

    def listen(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive, args=(loop,), daemon=True).start()

    def check_open(self) -> None:
        if self._closed:
            raise ApiError(503, self._closed[1], code="unavailable")

    @contextmanager
    def ticket(self, prompts: int) -> Iterator[Ticket]:
        """However this is left, what still runs is cancelled."""
        self.check_open()
        if prompts > self._most:
            raise ApiError(400, f"that makes {prompts} answers; ask for at most {self._most} at once.", "prompt")
        if len(self._places) + prompts > self._most:
            raise ApiError(429, f"the queue of {self._most} requests is full; try again soon.", code="queue_full")
        ticket = Ticket(range(self._issued, self._issued + prompts))
        self._issued += prompts
        self._tickets |= dict.fromkeys(ticket.ids, ticket)
        self._places.update(ticket.ids)
        try:
            yield ticket
        finally:
            for request in ticket.ids:
                self.cancel(request)
                del self._tickets[request]
            if self._closed and not self._tickets:
                self.ended.set()

    def submit(self, request: Request, grammar: str | None) -> None:
        self._running.add(request.id)
        self.totals["prompt"] += len(request.prompt)
        self._send(Submit(request, grammar))

    def cancel(self, request: int) -> None:
        self._places.discard(request)
        if request in self._running:
            self._running.remove(request)
            self._send(Cancel(request))

    def _send(self, message: Submit | Cancel) -> None:
        with suppress(OSError):  # the receiver hears of a lost rank
            self._link.send(message)

    def _receive(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(self._hear, self._link.recv())
            loop.call_soon_threadsafe(self._fail, 500, "a rank of the pipeline has failed, and the server is ending.")

    def _hear(self, message: Progress | Verdict | Stop) -> None:
        if isinstance(message, Stop):
            self._closed = (503, "the server is shutting down.")
            asyncio.get_running_loop().call_later(_GRACE_SECONDS if self._tickets else 0, self._fail, *self._closed)
            return
        if isinstance(message, Progress):
            self.load = message.load
            self.totals["answer"] += sum(token.token != NO_TOKEN for token in message.tokens)
        events: list[Token] | list[Verdict] = message.tokens if isinstance(message, Progress) else [message]
        for event in events:
            if event.request in self._running:
                self._tickets[event.request].events.put_nowait(event)
                if isinstance(event, Token) and event.finish:
                    self._running.remove(event.request)
                    self._places.remove(event.request)

    def _fail(self, status: int, message: str) -> None:
        self._closed = (status, message)
        for ticket in set(self._tickets.values()):
            ticket.events.put_nowait(ApiError(status, message, code="unavailable"))
        self.ended.set()
