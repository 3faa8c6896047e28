"""The HTTP routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from transformers import PreTrainedTokenizerBase

from fullpipe.serving.http import metrics
from fullpipe.serving.http.completer import Completer
from fullpipe.serving.http.engine import Engine
from fullpipe.serving.http.errors import ApiError
from fullpipe.serving.http.parsing import Json
from fullpipe.serving.http.preparing import Preparer
from fullpipe.serving.http.protocol import ChatBody, CompletionBody
from fullpipe.serving.options import ServeOptions

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STALL_SECONDS = 15  # for which a reader may leave all buffers full
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def make_app(engine: Engine, tokenizer: PreTrainedTokenizerBase, options: ServeOptions) -> FastAPI:
    preparer = Preparer(engine.ready, tokenizer, options)
    completer = Completer(engine, preparer, tokenizer, options)
    card = {"id": options.name, "object": "model", "created": int(time.time()), "owned_by": "fullpipe"}
    card["max_model_len"] = engine.ready.longest

    async def authorised(request: Request) -> None:
        _check_key(request, options.api_key)

    app, v1 = FastAPI(openapi_url=None), APIRouter(prefix="/v1", dependencies=[Depends(authorised)])

    @app.get("/health")
    async def health() -> Response:
        engine.check_open()
        cache = {"cached_tokens": engine.load.cached_tokens, "cache_tokens": engine.ready.cache_tokens}
        return _json({"status": "ok", "requests": engine.open_requests, **cache})

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(metrics.exposition(engine), media_type=metrics.CONTENT_TYPE)

    @app.post("/tokenize", dependencies=[Depends(authorised)])
    async def tokenize(request: Request) -> Response:
        return _json(await completer.aside(preparer.tokenize, await _read(request, options.max_body_bytes)))

    @app.post("/detokenize", dependencies=[Depends(authorised)])
    async def detokenize(request: Request) -> Response:
        return _json(await completer.aside(preparer.detokenize, await _read(request, options.max_body_bytes)))

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        preparer.check_model(name)
        return _json(card)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return _Answering(completer.run(CompletionBody, await _read(request, options.max_body_bytes)))

    @v1.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return _Answering(completer.run(ChatBody, await _read(request, options.max_body_bytes)))

    app.include_router(v1)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _check_key(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key and not (hmac.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
        raise ApiError(401, "the API key is wrong or missing; send Authorization: Bearer KEY.", code="invalid_api_key")


async def _read(request: Request, limit: int) -> bytes:
    # A browser lets any page post a form to loopback, but not JSON.
    if "origin" in request.headers and not request.headers.get("content-type", "").startswith("application/json"):
        raise ApiError(400, "a request from a web page must have Content-Type: application/json.")
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise ApiError(413, f"the body is over the limit of {limit} bytes; send less.", code="request_too_large")
    return bytes(body)


def _json(content: Json, status: int = 200) -> Response:
    # Escaped to ASCII, since an error may quote half of a character.
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        advice = "use POST /v1/completions, POST /v1/chat/completions, GET /v1/models or GET /health"
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.100} is not served; {advice}.")
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed on this request; its log has the cause.")
    return _json(error.body, error.status)


class _Answering(Response):
    """Watches for the client's leaving all along, also while its request waits and nothing is sent."""

    def __init__(self, parts: AsyncGenerator[tuple[bool, Json]]) -> None:
        super().__init__()
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work, watch = asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(until_gone())
        try:
            done, _ = await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            watch.cancel()
        with suppress(TimeoutError):  # the server closes a connection whose answer is left unfinished
            if work in done:
                work.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def event(data: str, more: bool = True) -> None:
            async with asyncio.timeout(_STALL_SECONDS):
                await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        started = False
        try:
            async with aclosing(self._parts) as parts:
                async for stream, part in parts:
                    if not stream:
                        return await _json(part)(scope, receive, send)
                    if not started:
                        started = True
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await event(json.dumps(part))
        except ApiError as error:
            if not started:
                return await _json(error.body, error.status)(scope, receive, send)
            return await event(json.dumps(error.body), more=False)
        await event("[DONE]", more=False)
