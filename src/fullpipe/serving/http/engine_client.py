"""The API server's client of the engine. Everything but `_receive_loop` and `_send` runs on the event loop."""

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
    """One admitted HTTP request, with the engine's request id for each of its choices."""

    def __init__(self, client: Client, ids: range) -> None:
        self.client, self.ids = client, ids
        self.unfinished = set(ids)  # these count towards the quota, until the engine has finished them
        self.tokens: asyncio.Queue[TokenOutput | ApiError] = asyncio.Queue()
        self.tokens_to_mask: asyncio.Queue[TokenOutput] | None = (
            None  # under a grammar, the tokens that a mask must follow
        )
        self._failure: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    def fail(self, error: ApiError) -> None:
        """Makes whoever waits on this request raise `error`. Only the first failure counts."""
        if not self._failure.done():
            self._failure.set_result(error)
            self.tokens.put_nowait(error)

    async def next_token(self) -> TokenOutput:
        """Waits for the next token of any of the choices. Raises ApiError if the request has failed."""
        if isinstance(token := await self.tokens.get(), ApiError):
            raise token
        return token

    async def run_unless_failed(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits `work`, but cancels it and raises if this request fails first."""
        return await _run_unless_failed(self._failure, work)


async def _run_unless_failed(failure: asyncio.Future[ApiError], work: Coroutine[Any, Any, T]) -> T:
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
        """Starts the thread that receives the engine's messages."""
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive_loop, args=(loop,), daemon=True).start()

    def check_open(self) -> None:
        """Raises ApiError if the server no longer accepts requests."""
        if self._closing.done():
            raise self._closing.result().with_traceback(None)

    async def run_while_open(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits `work`, but cancels it and raises ApiError if the server stops accepting requests first."""
        return await _run_unless_failed(self._closing, work)

    @contextmanager
    def admit(self, client: Client, demand: QuotaDemand) -> Iterator[RequestHandle]:
        """Admits an HTTP request under the quotas, or raises ApiError. On exit, unfinished choices are cancelled."""
        self.check_open()
        claims = list(zip(self._quotas, demand, strict=True))
        evictions = [(quota, victim) for quota, amount in claims for victim in quota.find_victims(client, amount)]
        for quota, victim in evictions:
            self._release(victim)
            victim.fail(quota.full_error())
        handle = RequestHandle(client, range(self._next_id, self._next_id + demand.answers))
        self._next_id += demand.answers
        self._handles |= dict.fromkeys(handle.ids, handle)
        for quota, amount in claims:
            quota.acquire(handle, amount)
        try:
            yield handle
        finally:
            self._release(handle)
            for request in handle.ids:
                del self._handles[request]
            if self._closing.done() and not self._handles:
                self.ended.set()

    async def submit(self, handle: RequestHandle, requests: list[Request]) -> None:
        """Sends requests to the engine and waits until they are sent, so other clients' messages pass in between."""
        if requests := [request for request in requests if request.id in handle.unfinished]:
            self.totals["prompt"] += sum(len(request.prompt) for request in requests)
            await asyncio.wrap_future(self._sender.submit(self._send, SubmitMessage(requests)))

    def send_masks(self, masks: dict[int, bytes]) -> None:
        """Sends the engine the grammar mask for each request's next token, by request id."""
        self._sender.submit(self._send, MasksMessage(masks))

    def cancel(self, handle: RequestHandle, request_ids: set[int]) -> None:
        """Aborts those of the handle's requests that are in `request_ids` and have not finished."""
        if unfinished := request_ids & handle.unfinished:
            self._mark_finished(handle, unfinished)
            self._sender.submit(self._send, CancelMessage(unfinished))

    def _mark_finished(self, handle: RequestHandle, request_ids: set[int]) -> None:
        handle.unfinished -= request_ids
        self._answer_quota.release(handle, len(request_ids))

    def _release(self, handle: RequestHandle) -> None:
        """Cancels the handle's unfinished requests, and returns all that it holds to the quotas."""
        self.cancel(handle, handle.unfinished)
        for quota in self._quotas:
            quota.release(handle)

    def _send(self, message: SubmitMessage | MasksMessage | CancelMessage) -> None:
        with suppress(OSError):  # the receiving thread reports a lost rank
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
        """Routes the engine's new tokens to their handles, or begins the shutdown."""
        if isinstance(message, StopMessage):
            reason = "the server is shutting down."
            self._stop_accepting(reason)
            asyncio.get_running_loop().call_later(_GRACE_SECONDS if self._handles else 0, self._fail_all, 503, reason)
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
        if not self._closing.done():
            self._closing.set_result(ApiError(503, message, code="unavailable"))

    def _fail_all(self, status: int, message: str) -> None:
        """Fails all open requests with this HTTP status, and ends the server."""
        self._stop_accepting(message)
        for handle in set(self._handles.values()):
            handle.fail(ApiError(status, message, code="unavailable"))
        self.ended.set()
