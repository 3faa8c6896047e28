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
from fullpipe.generation.requests import NO_TOKEN, Request, TokenOutput
from fullpipe.generation.scheduler import SchedulerStats
from fullpipe.serving.http.quota import Quota
from fullpipe.serving.messages import CancelMessage, EngineInfo, MasksMessage, OutputMessage, StopMessage, SubmitMessage
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.protocol.errors import ApiError

T = TypeVar("T")

_GRACE_SECONDS = 5
_BODY_BYTES = 64 << 20  # of all open requests, unless a single body may be larger
_TOP_LOGPROBS = 1 << 22  # that all open requests may come to. Each takes about 100 bytes until it is sent.


class QuotaDemand(NamedTuple):
    """What an HTTP request takes of each quota."""

    answers: int
    body_bytes: int
    top_logprobs: int


class RequestHandle:
    """One HTTP request that the server has taken on, with an id for each of its answers."""

    def __init__(self, client: Client, ids: range) -> None:
        self.client, self.ids = client, ids
        self.unfinished = set(ids)  # these have places in the queue, whoever has yet to read the others
        self.tokens: asyncio.Queue[TokenOutput | ApiError] = asyncio.Queue()
        self.tokens_to_mask: asyncio.Queue[TokenOutput] | None = (
            None  # under a grammar, the tokens that a mask must follow
        )
        self._failure: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    def fail(self, error: ApiError) -> None:
        if not self._failure.done():
            self._failure.set_result(error)
            self.tokens.put_nowait(error)

    async def next_token(self) -> TokenOutput:
        if isinstance(token := await self.tokens.get(), ApiError):
            raise token
        return token

    async def run_unless_failed(self, work: Coroutine[Any, Any, T]) -> T:
        return await _run_unless_failed(self._failure, work)


async def _run_unless_failed(failure: asyncio.Future[ApiError], work: Coroutine[Any, Any, T]) -> T:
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


class EngineClient:
    def __init__(self, link: Connection, ready: EngineInfo, options: ServeOptions) -> None:
        self.info, self.stats, self.ended, self.totals = ready, SchedulerStats(), asyncio.Event(), Counter[str]()
        self.step_seconds = 0.0
        self._connection, self._sender, self._next_id = link, ThreadPoolExecutor(1), 0
        self._handles: dict[int, RequestHandle] = {}
        self._answer_quota = Quota[RequestHandle](options.max_requests, "answers")
        self._quotas = (  # in the order of `QuotaDemand`
            self._answer_quota,
            Quota[RequestHandle](max(_BODY_BYTES, options.max_body_bytes), "bytes of request bodies"),
            Quota[RequestHandle](_TOP_LOGPROBS, "top log-probabilities"),
        )
        self._closing: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    @property
    def num_open_requests(self) -> int:
        return self._answer_quota.total

    def start_receiving(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive_loop, args=(loop,), daemon=True).start()

    def check_open(self) -> None:
        if self._closing.done():
            raise self._closing.result().with_traceback(None)

    async def run_while_open(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work for a request that has no ticket yet, unless the server stops taking requests first."""
        return await _run_unless_failed(self._closing, work)

    @contextmanager
    def admit(self, client: Client, demand: QuotaDemand) -> Iterator[RequestHandle]:
        """Take a request on, or refuse it. However this context is left, what still runs is cancelled."""
        self.check_open()
        claims = list(zip(self._quotas, demand, strict=True))
        evictions = [(quota, victim) for quota, amount in claims for victim in quota.find_victims(client, amount)]
        for quota, victim in evictions:
            self._release(victim)
            victim.fail(quota.full_error())
        ticket = RequestHandle(client, range(self._next_id, self._next_id + demand.answers))
        self._next_id += demand.answers
        self._handles |= dict.fromkeys(ticket.ids, ticket)
        for quota, amount in claims:
            quota.acquire(ticket, amount)
        try:
            yield ticket
        finally:
            self._release(ticket)
            for request in ticket.ids:
                del self._handles[request]
            if self._closing.done() and not self._handles:
                self.ended.set()

    async def submit(self, ticket: RequestHandle, requests: list[Request]) -> None:
        """Returns once rank 0 has them, so a ticket has one message in the pipe at a time and others pass between."""
        if requests := [request for request in requests if request.id in ticket.unfinished]:
            self.totals["prompt"] += sum(len(request.prompt) for request in requests)
            await asyncio.wrap_future(self._sender.submit(self._send, SubmitMessage(requests)))

    def send_masks(self, masks: dict[int, bytes]) -> None:
        self._sender.submit(self._send, MasksMessage(masks))

    def cancel(self, ticket: RequestHandle, requests: set[int]) -> None:
        if unfinished := requests & ticket.unfinished:
            self._mark_finished(ticket, unfinished)
            self._sender.submit(self._send, CancelMessage(unfinished))

    def _mark_finished(self, ticket: RequestHandle, requests: set[int]) -> None:
        ticket.unfinished -= requests
        self._answer_quota.release(ticket, len(requests))

    def _release(self, ticket: RequestHandle) -> None:
        self.cancel(ticket, ticket.unfinished)
        for quota in self._quotas:
            quota.release(ticket)

    def _send(self, message: SubmitMessage | MasksMessage | CancelMessage) -> None:
        with suppress(OSError):  # the receiver hears of a lost rank
            self._connection.send(message)

    def _receive_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(self._on_message, self._connection.recv())
            loop.call_soon_threadsafe(
                self._fail_all, 500, "a rank of the pipeline has failed, and the server is ending."
            )

    def _on_message(self, message: OutputMessage | StopMessage) -> None:
        if isinstance(message, StopMessage):
            reason = "the server is shutting down."
            self._stop_accepting(reason)
            asyncio.get_running_loop().call_later(_GRACE_SECONDS if self._handles else 0, self._fail_all, 503, reason)
            return
        self.stats, self.step_seconds = message.stats, message.step_seconds
        self.totals["answer"] += sum(token.token != NO_TOKEN for token in message.tokens)
        for token in message.tokens:
            if (ticket := self._handles.get(token.request_id)) and token.request_id in ticket.unfinished:
                ticket.tokens.put_nowait(token)
                if token.finish_reason:
                    self._mark_finished(ticket, {token.request_id})
                elif ticket.tokens_to_mask:
                    ticket.tokens_to_mask.put_nowait(token)

    def _stop_accepting(self, message: str) -> None:
        if not self._closing.done():
            self._closing.set_result(ApiError(503, message, code="unavailable"))

    def _fail_all(self, status: int, message: str) -> None:
        self._stop_accepting(message)
        for ticket in set(self._handles.values()):
            ticket.fail(ApiError(status, message, code="unavailable"))
        self.ended.set()
