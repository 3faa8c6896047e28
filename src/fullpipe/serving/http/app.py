"""The HTTP routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from transformers import PreTrainedTokenizerBase

from fullpipe.serving.chat.calls import Json
from fullpipe.serving.http.bodies import BodyReader, client_id, remote_host
from fullpipe.serving.http.completions import CompletionHandler, ParsedRequest, ResponsePart
from fullpipe.serving.http.engine_client import EngineClient, run_unless_failed
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.protocol.errors import ApiError, as_bad_request
from fullpipe.serving.protocol.preprocessor import Preprocessor
from fullpipe.serving.protocol.requests import ChatBody, CompletionBody, GenerationBody

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STALL_SECONDS = 15  # for which a reader may leave all buffers full
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def make_app(engine: EngineClient, tokenizer: PreTrainedTokenizerBase, options: ServeOptions) -> FastAPI:
    preprocessor = Preprocessor(engine.info, tokenizer, options)
    handler = CompletionHandler(engine, preprocessor, options.name)
    bodies = BodyReader(options)
    card = {"id": options.name, "object": "model", "created": int(time.time()), "owned_by": "fullpipe"}
    card["max_model_len"] = engine.info.max_model_len

    async def check_api_key(request: Request) -> None:
        key = options.api_key
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (hmac.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
            message = "the API key is wrong or missing; send Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")

    async def run_in_thread(request: Request, route: Callable[[bytes], Json]) -> Response:
        with as_bad_request(None):
            reading = bodies.read(request, lambda raw: _json_response(route(raw)), is_quick=False)
            return (await run_unless_failed(engine.closing, reading))[0]

    async def complete(request: Request, kind: type[GenerationBody]) -> Response:
        reading = bodies.read(request, partial(preprocessor.parse, kind), is_quick=True)
        (body, prompts), length = await run_unless_failed(engine.closing, reading)
        client = client_id(remote_host(request), body.user or "")
        return _CompletionResponse(handler.run(ParsedRequest(client, body, prompts, length)), body.stream)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        handler.grammars.close()

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    guarded = APIRouter(dependencies=[Depends(check_api_key)])

    @app.get("/health")
    async def health() -> Response:
        engine.check_open()
        cache = {"cached_tokens": engine.stats.cached_tokens, "cache_tokens": engine.info.cache_tokens}
        return _json_response({"status": "ok", "requests": engine.num_open_requests, **cache})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(_prometheus_metrics(engine), media_type=_METRICS_TYPE)

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await run_in_thread(request, preprocessor.tokenize)

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await run_in_thread(request, preprocessor.detokenize)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json_response({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        preprocessor.check_model(name)
        return _json_response(card)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, ChatBody)

    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def _prometheus_metrics(engine: EngineClient) -> str:
    stats, totals = engine.stats, engine.totals
    figures = {
        "num_requests_running": (stats.num_running, "Requests that hold KV cache blocks."),
        "num_requests_waiting": (max(0, engine.num_open_requests - stats.num_running), "Requests that wait."),
        "kv_cache_usage_perc": (stats.cached_tokens / engine.info.cache_tokens, "The share of the KV cache in use."),
        "last_step_seconds": (engine.step_seconds, "The last step's time through all stages."),
        "num_preemptions_total": (stats.num_preemptions, "Times that a request was preempted."),
        "prefix_cache_hits_total": (stats.prefix_hit_tokens, "Tokens that were found in the prefix cache."),
        "prompt_tokens_total": (totals["prompt"], "Tokens in prompts."),
        "generation_tokens_total": (totals["output"], "Tokens in answers."),
        "request_success_total": (totals["finished"], "Answers that were finished."),
    }
    return "".join(
        f"# HELP fullpipe:{name} {text}\n"
        f"# TYPE fullpipe:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f"fullpipe:{name} {value}\n"
        for name, (value, text) in figures.items()
    )


def _json_response(content: Json, status: int = 200) -> Response:
    # Escaped to ASCII, since an error may quote half of a character.
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        advice = "use POST /v1/completions, POST /v1/chat/completions, GET /v1/models or GET /health"
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.100} is not served; {advice}.")
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed on this request; its log has the cause.")
    return _json_response(error.body, error.status)


class _CompletionResponse(Response):
    """A streamed or whole response that aborts its request as soon as the client disconnects, even in the queue."""

    def __init__(self, parts: AsyncGenerator[ResponsePart], stream: bool) -> None:
        super().__init__()
        self._parts, self._stream = parts, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work, watch = asyncio.create_task(self._send_parts(scope, receive, send)), asyncio.create_task(until_gone())
        try:
            done, _ = await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            watch.cancel()
        with suppress(TimeoutError):  # the server closes a connection whose answer is left unfinished
            if work in done:
                work.result()

    async def _send_parts(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the response as it is generated. An ApiError becomes an error response, or a stream's last event."""

        async def write(part: ResponsePart) -> None:
            text = f"data: {part.text}\n\n" if self._stream else part.text
            async with asyncio.timeout(_STALL_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": not part.last})

        started = False
        try:
            async with aclosing(self._parts) as parts:
                async for part in parts:
                    if part.last and not (started or self._stream):
                        return await Response(part.text, media_type="application/json")(scope, receive, send)
                    if not started:
                        started = True
                        headers = _STREAM_HEADERS if self._stream else _JSON_HEADERS
                        await send({"type": "http.response.start", "status": 200, "headers": headers})
                    await write(part)
        except ApiError as error:
            if not started:
                await _json_response(error.body, error.status)(scope, receive, send)
            elif self._stream:
                await write(ResponsePart(json.dumps(error.body), last=True))
            else:
                raise
