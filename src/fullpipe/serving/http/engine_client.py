"""The API server's client of the engine. Everything but `_receive_loop` and `_send` runs on the event loop."""

import asyncio
import threading
from collections import Counter
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from fullpipe.generation.fairness import Client
from fullpipe.generation.requests import NO_TOKEN, Request, RequestUpdates, TokenOutput
from fullpipe.generation.scheduler import SchedulerStats
from fullpipe.serving.http.quota import Quota
from fullpipe.serving.messages import EngineInfo, OutputMessage, StopMessage
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.protocol.errors import ApiError

T = TypeVar("T")

_GRACE_SECONDS = 5
_BODY_BYTES = 64 << 20  # of all open requests, unless a single body may be larger
_TOP_LOGPROBS = 1 << 22  # that all open requests may come to. Each takes about 100 bytes until it is sent.


class RequestHandle:
    """One admitted HTTP request, with the engine's request id for each of its choices."""

    def __init__(self, client: Client, ids: range) -> None:
        self.client, self.ids = client, ids
        self.unfinished = set(ids)  # these count towards the quota, until the engine has finished them
        self.tokens: asyncio.Queue[TokenOutput | ApiError] = asyncio.Queue()
        self.tokens_to_mask: asyncio.Queue[TokenOutput] | None = None  # under a grammar, those that need a next mask
        self.failure: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    def fail(self, error: ApiError) -> None:
        """Makes whoever waits on this request raise `error`. Only the first failure counts."""
        if not self.failure.done():
            self.failure.set_result(error)
            self.tokens.put_nowait(error)

    async def next_token(self) -> TokenOutput:
        """Waits for the next token of any of the choices. Raises ApiError if the request has failed."""
        if isinstance(token := await self.tokens.get(), ApiError):
            raise token
        return token


async def run_unless_failed(failure: asyncio.Future[ApiError], work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work`, but cancels it and raises the error in `failure` if that comes first."""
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
    """The API server's end of the connection to rank 0. It admits requests and routes their tokens back."""

    def __init__(self, connection: Connection, info: EngineInfo, options: ServeOptions) -> None:
        self.info = info
        self.stats, self.step_seconds = SchedulerStats(), 0.0
        self.totals = Counter[str]()  # for the metrics
        self.ended = asyncio.Event()
        self._connection, self._sender = connection, ThreadPoolExecutor(1)
        self._next_id = 0
        self._handles: dict[int, RequestHandle] = {}
        self._answer_quota = Quota[RequestHandle](options.max_requests, "answers")
        self._quotas = (
            self._answer_quota,
            Quota[RequestHandle](max(_BODY_BYTES, options.max_body_bytes), "bytes of request bodies"),
            Quota[RequestHandle](_TOP_LOGPROBS, "top log-probabilities"),
        )
        self._loop = asyncio.get_running_loop()
        self.closing: asyncio.Future[ApiError] = self._loop.create_future()  # set once it accepts no more requests
        threading.Thread(target=self._receive_loop, daemon=True).start()

    @property
    def num_open_requests(self) -> int:
        return self._answer_quota.total

    def check_open(self) -> None:
        if self.closing.done():
            raise self.closing.result().with_traceback(None)

    @contextmanager
    def admit(self, client: Client, answers: int, body_bytes: int, top_logprobs: int) -> Iterator[RequestHandle]:
        """Admits an HTTP request under the quotas, or raises ApiError. On exit, unfinished choices are cancelled."""
        self.check_open()
        claims = list(zip(self._quotas, (answers, body_bytes, top_logprobs), strict=True))
        evictions = [(quota, victim) for quota, amount in claims for victim in quota.find_victims(client, amount)]
        for quota, victim in evictions:
            self._release(victim)
            victim.fail(quota.full_error())
        handle = RequestHandle(client, range(self._next_id, self._next_id + answers))
        self._next_id += answers
        self._handles |= dict.fromkeys(handle.ids, handle)
        for quota, amount in claims:
            quota.acquire(handle, amount)
        try:
            yield handle
        finally:
            self._release(handle)
            for request in handle.ids:
                del self._handles[request]
            if self.closing.done() and not self._handles:
                self.ended.set()

    async def submit(self, handle: RequestHandle, requests: list[Request]) -> None:
        """Sends requests to the engine and waits until they are sent, so other clients' messages pass in between."""
        if requests := [request for request in requests if request.id in handle.unfinished]:
            self.totals["prompt"] += sum(len(request.prompt) for request in requests)
            await asyncio.wrap_future(self._sender.submit(self._send, RequestUpdates(requests)))

    def send_masks(self, masks: list[tuple[int, bytes]]) -> None:
        """Sends the engine the grammar mask for each request's next token, as (request id, mask) pairs."""
        self._sender.submit(self._send, RequestUpdates(masks=masks))

    def cancel(self, handle: RequestHandle, request_ids: set[int]) -> None:
        if unfinished := request_ids & handle.unfinished:
            self._mark_finished(handle, unfinished)
            self._sender.submit(self._send, RequestUpdates(cancelled=list(unfinished)))

    def _mark_finished(self, handle: RequestHandle, request_ids: set[int]) -> None:
        handle.unfinished -= request_ids
        self._answer_quota.release(handle, len(request_ids))

    def _release(self, handle: RequestHandle) -> None:
        """Cancels the handle's unfinished requests, and returns all that it holds to the quotas."""
        self.cancel(handle, handle.unfinished)
        for quota in self._quotas:
            quota.release(handle)

    def _send(self, updates: RequestUpdates) -> None:
        with suppress(OSError):  # the receiving thread reports a lost rank
            self._connection.send(updates)

    def _receive_loop(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    self._loop.call_soon_threadsafe(self._on_message, self._connection.recv())
            reason = "a rank of the pipeline has failed, and the server is ending."
            self._loop.call_soon_threadsafe(self._fail_all, 500, reason)

    def _on_message(self, message: OutputMessage | StopMessage) -> None:
        if isinstance(message, StopMessage):
            reason = "the server is shutting down."
            self._stop_accepting(reason)
            self._loop.call_later(_GRACE_SECONDS if self._handles else 0, self._fail_all, 503, reason)
            return
        self.stats, self.step_seconds = message.stats, message.step_seconds
        self.totals["output"] += sum(token.token != NO_TOKEN for token in message.tokens)
        for token in message.tokens:
            if (handle := self._handles.get(token.request_id)) and token.request_id in handle.unfinished:
                handle.tokens.put_nowait(token)
                if token.finish_reason:
                    self._mark_finished(handle, {token.request_id})
                elif handle.tokens_to_mask:
                    handle.tokens_to_mask.put_nowait(token)

    def _stop_accepting(self, message: str) -> None:
        if not self.closing.done():
            self.closing.set_result(ApiError(503, message, code="unavailable"))

    def _fail_all(self, status: int, message: str) -> None:
        self._stop_accepting(message)
        for handle in set(self._handles.values()):
            handle.fail(ApiError(status, message, code="unavailable"))
        self.ended.set()
