"""Taking one HTTP request through the engine. Whatever may be slow runs in a thread, under a fair semaphore."""

import asyncio
import json
import socket
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fullpipe.generation.fairness import Client
from fullpipe.serving.chat.calls import Json
from fullpipe.serving.fair_semaphore import FairSemaphore
from fullpipe.serving.http.bodies import LARGE_BODY_BYTES, LARGE_BODY_COOLDOWN
from fullpipe.serving.http.engine_client import EngineClient, RequestHandle, run_unless_failed
from fullpipe.serving.masks.client import GrammarClient
from fullpipe.serving.masks.matcher import GrammarError
from fullpipe.serving.protocol.errors import ApiError
from fullpipe.serving.protocol.preprocessor import Preprocessor
from fullpipe.serving.protocol.requests import ChatBody, GenerationBody, PromptContent
from fullpipe.serving.protocol.responses import Choice, ResponseBuilder

_MAX_INLINE_ITEMS = 256  # tokens and log-probabilities, that are serialized on the event loop


class ParsedRequest(NamedTuple):
    """An HTTP request whose body is parsed, and whose prompts are not yet tokenized."""

    client: Client
    body: GenerationBody
    prompts: list[PromptContent]
    body_bytes: int


class ResponsePart(NamedTuple):
    """One server-sent event of a stream, or a piece of the JSON of a response that is not streamed."""

    text: str
    last: bool = False


class CompletionHandler:
    """The handler of completions and chat completions, from a parsed body to the parts of the response."""

    def __init__(self, engine: EngineClient, preprocessor: Preprocessor, model_name: str) -> None:
        self._engine, self._preprocessor = engine, preprocessor
        self._model_name = model_name
        self.grammars = GrammarClient(preprocessor.tokenizer, engine.info.vocab_size)
        # A client's short prompts do not wait for its long ones either.
        self._small_prompts, self._large_prompts = FairSemaphore(), FairSemaphore(cooldown=LARGE_BODY_COOLDOWN)
        self._serializing = FairSemaphore()

    async def run(self, parsed: ParsedRequest) -> AsyncGenerator[ResponsePart]:
        """Submits a request to the engine and yields its response. A refusal is raised before the first part."""
        body = parsed.body
        async with AsyncExitStack() as cleanup:
            handle = cleanup.enter_context(self._engine.admit(parsed.client, *self._quota_demand(parsed)))
            choices = await run_unless_failed(handle.failure, self._submit(parsed, handle, cleanup))
            response = ResponseBuilder(self._model_name, body, choices)
            for chunk in response.opening_chunks() if body.stream else ():
                yield ResponsePart(json.dumps(chunk))
                await asyncio.sleep(0)
            unfinished = len(choices)
            while unfinished:
                token = await handle.next_token()
                choice = choices[token.request_id - handle.ids[0]]
                if choice.output.finish_reason:
                    continue
                choice.add(token)
                if choice.output.finish_reason:
                    unfinished -= 1
                    self._engine.totals["finished"] += 1
                    self._engine.cancel(handle, {token.request_id})
                if body.stream and choice.has_new_output:
                    if not choice.has_reported and _is_slow_to_serialize(body, [choice]):  # it may echo its prompt
                        yield ResponsePart(await self._serialize(handle.client, partial(response.delta_chunk, choice)))
                    else:
                        yield ResponsePart(json.dumps(response.delta_chunk(choice)))
                await asyncio.sleep(0)  # a step's tokens come all at once, and other clients must not wait for them
            if body.stream:
                if body.stream_options.include_usage:
                    yield ResponsePart(json.dumps(response.usage_chunk()))
                yield ResponsePart("[DONE]", last=True)
            elif not _is_slow_to_serialize(body, choices):
                whole = response.envelope() | {"choices": [choice.pop_json() for choice in choices]}
                yield ResponsePart(json.dumps(whole), last=True)
            else:
                for index, choice in enumerate(choices):
                    text = await self._serialize(handle.client, choice.pop_json)
                    yield ResponsePart((", " if index else '{"choices": [') + text)
                yield ResponsePart("], " + json.dumps(response.envelope()).removeprefix("{"), last=True)

    async def _serialize(self, client: Client, build: Callable[[], Json]) -> str:
        return await self._serializing.run_in_thread(client, lambda: json.dumps(build()))

    def _quota_demand(self, parsed: ParsedRequest) -> tuple[int, int, int]:
        """Returns a request's answers, body bytes and most top logprobs, without tokenizing it."""
        body, max_tokens = parsed.body, parsed.body.token_limit()
        if max_tokens is None:
            max_tokens = self._preprocessor.default_max_tokens(body)
        # A token has at least a byte, unless the tokenizer adds it.
        echoed = [len(text.encode() if isinstance(text, str) else text) * body.echoes for text in parsed.prompts]
        tokens = body.n * sum(min(self._engine.info.max_model_len, length + max_tokens) for length in echoed)
        return len(parsed.prompts) * body.n, parsed.body_bytes, tokens * (body.num_logprobs() or 0)

    async def _submit(self, parsed: ParsedRequest, handle: RequestHandle, cleanup: AsyncExitStack) -> list[Choice]:
        """Tokenizes the prompts, compiles the grammar if there is one, and sends all requests to the engine."""
        body, mask = parsed.body, None
        semaphore = self._large_prompts if parsed.body_bytes > LARGE_BODY_BYTES else self._small_prompts
        make_choices = partial(self._preprocessor.make_choices, body, parsed.prompts, handle.ids)
        choices, grammar = await semaphore.run_in_thread(handle.client, make_choices)
        if grammar:
            stop_tokens = choices[0].request.stop_tokens
            try:
                worker, mask = await self.grammars.compile(handle.client, grammar, stop_tokens, cleanup)
            except GrammarError as error:
                raise _grammar_api_error(error, body) from None
            handle.tokens_to_mask = asyncio.Queue()
            masking = asyncio.create_task(self._send_masks_forever(handle, worker, body))
            cleanup.push_async_callback(asyncio.wait, [masking])
            cleanup.callback(masking.cancel)
        requests = [replace(choice.request, client=handle.client, grammar_mask=mask) for choice in choices]
        for start in range(0, len(requests), body.n):  # the requests for one prompt share its tokens in the message
            await self._engine.submit(handle, requests[start : start + body.n])
        return choices

    async def _send_masks_forever(self, handle: RequestHandle, worker: socket.socket, body: GenerationBody) -> None:
        """Sends the engine the grammar mask that follows each new token. A request is not scheduled without it."""
        queue = handle.tokens_to_mask
        assert queue is not None
        try:
            while True:
                outputs = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
                sampled = [(new.request_id, new.token) for new in outputs if new.request_id in handle.unfinished]
                masks = await self.grammars.next_masks(handle.client, worker, sampled)
                self._engine.send_masks([(request, mask) for (request, _), mask in zip(sampled, masks, strict=True)])
        except GrammarError as error:
            handle.fail(_grammar_api_error(error, body))


def _is_slow_to_serialize(body: GenerationBody, choices: Sequence[Choice]) -> bool:
    """Returns whether making JSON of these choices, as far as they have come, would stall the event loop."""
    has_prompt = body.echoes or body.return_token_ids
    tokens = sum(len(choice.output.tokens) + has_prompt * len(choice.request.prompt) for choice in choices)
    num_logprobs = body.num_logprobs()
    return tokens * (1 / 16 if num_logprobs is None else num_logprobs + 1) > _MAX_INLINE_ITEMS


def _grammar_api_error(error: GrammarError, body: GenerationBody) -> ApiError:
    param = "tools" if isinstance(body, ChatBody) and body.forces_tool_call else "response_format"
    return ApiError(400, f"the schema cannot be followed ({error!s:.200}); simplify it.", param, "invalid_value")
