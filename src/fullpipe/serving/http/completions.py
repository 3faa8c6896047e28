"""Take one HTTP request through the engine. Whatever may take long is done in a lane, where clients take turns."""

import asyncio
import json
import socket
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.generation.fairness import Client
from fullpipe.generation.requests import RequestLimits
from fullpipe.serving.chat.calls import Json
from fullpipe.serving.fair_semaphore import FairSemaphore
from fullpipe.serving.http.bodies import LARGE_BODY_BYTES, LARGE_BODY_COOLDOWN
from fullpipe.serving.http.defaults import default_max_tokens
from fullpipe.serving.http.engine_client import EngineClient, QuotaDemand, RequestHandle
from fullpipe.serving.masks.client import GrammarClient
from fullpipe.serving.masks.matcher import GrammarError
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.protocol.errors import ApiError, as_bad_request
from fullpipe.serving.protocol.preprocessor import Preprocessor
from fullpipe.serving.protocol.requests import GenerationBody, PromptContent
from fullpipe.serving.protocol.responses import Choice, ResponseBuilder

_MAX_INLINE_ITEMS = 256  # tokens and log-probabilities, which are spelled out on the event loop


class ParsedRequest(NamedTuple):
    """An HTTP request whose body is parsed, and whose prompts are not yet tokenised."""

    client: Client
    body: GenerationBody
    contents: list[PromptContent]
    body_bytes: int


class ResponsePart(NamedTuple):
    """An event of a stream, or a stretch of a whole reply's JSON."""

    text: str
    last: bool = False


class CompletionHandler:
    def __init__(
        self, engine: EngineClient, preparer: Preprocessor, tokenizer: PreTrainedTokenizerBase, options: ServeOptions
    ) -> None:
        self._engine, self._preprocessor, self._tokenizer, self._options = engine, preparer, tokenizer, options
        ready = engine.info
        self._limits = RequestLimits(ready.vocab_size, ready.max_model_len, ready.cache_tokens)
        self.grammars = GrammarClient(tokenizer, ready.vocab_size)
        # A client's short prompts do not wait for its long ones either.
        self._small, self._large, self._serializing = (
            FairSemaphore(),
            FairSemaphore(rest=LARGE_BODY_COOLDOWN),
            FairSemaphore(),
        )

    async def run(self, parsed: ParsedRequest) -> AsyncGenerator[ResponsePart]:
        """The reply. A refusal is raised before its first part."""
        body = parsed.body
        async with AsyncExitStack() as cleanup:
            ticket = cleanup.enter_context(self._engine.admit(parsed.client, self._quota_demand(parsed)))
            choices = await ticket.run_unless_failed(self._submit(parsed, ticket, cleanup))
            reply, unfinished = ResponseBuilder(self._options.name, body, self._tokenizer, choices), len(choices)
            for chunk in reply.opening_chunks() if body.stream else ():
                yield ResponsePart(json.dumps(chunk))
                await asyncio.sleep(0)
            while unfinished:
                token = await ticket.next_token()
                if (choice := choices[token.request_id - ticket.ids[0]]).output.finish_reason:
                    continue
                choice.add(token)
                if choice.output.finish_reason:
                    unfinished -= 1
                    self._engine.totals["ended"] += 1
                    self._engine.cancel(ticket, {token.request})
                if body.stream and choice.has_new_output:
                    if not choice.has_reported and _is_slow_to_serialize(body, [choice]):  # it may echo its prompt
                        yield ResponsePart(
                            await self._serializing.run_in_thread(ticket.client, _to_json, reply.delta_chunk, choice)
                        )
                    else:
                        yield ResponsePart(_to_json(reply.delta_chunk, choice))
                await asyncio.sleep(0)  # a step's tokens come all at once, and other clients must not wait for them
            if body.stream:
                if body.stream_options.include_usage:
                    yield ResponsePart(json.dumps(reply.usage_chunk()))
                yield ResponsePart("[DONE]", last=True)
            elif not _is_slow_to_serialize(body, choices):
                yield ResponsePart(
                    json.dumps(reply.envelope() | {"choices": list(map(reply.whole_choice, choices))}), True
                )
            else:
                for at, choice in enumerate(choices):
                    text = await self._serializing.run_in_thread(ticket.client, _to_json, reply.whole_choice, choice)
                    yield ResponsePart((", " if at else '{"choices": [') + text)
                yield ResponsePart("], " + json.dumps(reply.envelope()).removeprefix("{"), last=True)

    def _quota_demand(self, parsed: ParsedRequest) -> QuotaDemand:
        body, longest = parsed.body, self._engine.info.max_model_len
        if (new := body.token_limit()) is None:
            new = default_max_tokens(self._engine.info.generation_defaults, self._options.max_new_tokens, body.is_chat)
        # A token has at least a byte, unless the tokenizer adds it.
        echoed = [len(one.encode() if isinstance(one, str) else one) * body.echoes for one in parsed.contents]
        scored = sum(min(longest, length + new) for length in echoed)
        return QuotaDemand(
            len(parsed.contents) * body.n, parsed.body_bytes, body.n * scored * (body.num_logprobs() or 0)
        )

    async def _submit(self, parsed: ParsedRequest, ticket: RequestHandle, cleanup: AsyncExitStack) -> list[Choice]:
        """Tokenise the prompts, compile the grammar if there is one, and submit all answers."""
        body, mask = parsed.body, None
        lane = self._large if parsed.body_bytes > LARGE_BODY_BYTES else self._small
        choices, grammar = await lane.run_in_thread(ticket.client, self._preprocess, parsed, ticket.ids)
        if grammar:
            stop_tokens, sockets = choices[0].request.stop_tokens, cleanup.enter_context(ExitStack())
            try:
                worker, mask = await self.grammars.compile(ticket.client, grammar, stop_tokens, sockets)
            except GrammarError as error:
                raise _grammar_api_error(error, body) from None
            ticket.tokens_to_mask = asyncio.Queue()
            masking = asyncio.create_task(self._send_masks_forever(ticket, worker, body))
            cleanup.push_async_callback(asyncio.wait, [masking])
            cleanup.callback(masking.cancel)
        requests = [replace(choice.request, client=ticket.client, grammar_mask=mask) for choice in choices]
        for start in range(0, len(requests), body.n):  # the answers to one prompt share its tokens in the message
            await self._engine.submit(ticket, requests[start : start + body.n])
        return choices

    def _preprocess(self, parsed: ParsedRequest, ids: range) -> tuple[list[Choice], str | None]:
        choices, grammar = self._preprocessor.make_choices(parsed.body, parsed.contents, ids)
        with as_bad_request(None):
            for choice in choices[:: parsed.body.n]:
                self._limits.check(choice.request)
        return choices, grammar

    async def _send_masks_forever(self, ticket: RequestHandle, worker: socket.socket, body: GenerationBody) -> None:
        """Give rank 0 the mask that follows each token. An answer whose mask is not ready sits out the steps."""
        queue = ticket.tokens_to_mask
        assert queue is not None
        try:
            while True:
                tokens = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
                tokens = [token for token in tokens if token.request_id in ticket.unfinished]
                masks = await self.grammars.next_masks(
                    ticket.client, worker, [(one.request_id, one.token) for one in tokens]
                )
                self._engine.send_masks({token.request_id: mask for token, mask in zip(tokens, masks, strict=True)})
        except GrammarError as error:
            ticket.fail(_grammar_api_error(error, body))


def _is_slow_to_serialize(body: GenerationBody, choices: Sequence[Choice]) -> bool:
    """Whether spelling out these answers, as far as they have come, would hold up the event loop."""
    has_prompt = body.echoes or body.return_token_ids
    tokens = sum(len(choice.output.tokens) + has_prompt * len(choice.request.prompt) for choice in choices)
    listed = body.num_logprobs()
    return tokens * (1 / 16 if listed is None else listed + 1) > _MAX_INLINE_ITEMS


def _to_json(form: Callable[[Choice], Json], choice: Choice) -> str:
    return json.dumps(form(choice))


def _grammar_api_error(error: GrammarError, body: GenerationBody) -> ApiError:
    param = "tools" if getattr(body, "must_call", False) else "response_format"
    return ApiError(400, f"the schema cannot be followed ({error!s:.200}); simplify it.", param, "invalid_value")
