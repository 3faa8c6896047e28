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
from fullpipe.generation.requests import Limits
from fullpipe.serving.chat.calls import Json
from fullpipe.serving.http.bodies import LARGE_BYTES, LARGE_REST
from fullpipe.serving.http.defaults import default_max_tokens
from fullpipe.serving.http.engine import Demand, Engine, Ticket
from fullpipe.serving.http.errors import ApiError, refusing
from fullpipe.serving.http.grammars import Grammars
from fullpipe.serving.http.lane import Lane
from fullpipe.serving.http.preparing import Preparer
from fullpipe.serving.http.protocol import Body, Content
from fullpipe.serving.http.replies import Choice, Reply
from fullpipe.serving.masks.matcher import GrammarError
from fullpipe.serving.options import ServeOptions

_SHORT_REPLY = 256  # tokens and log-probabilities, which are spelled out on the event loop


class ParsedRequest(NamedTuple):
    """An HTTP request whose body is parsed, and whose prompts are not yet tokenised."""

    client: Client
    body: Body
    contents: list[Content]
    body_bytes: int


class Part(NamedTuple):
    """An event of a stream, or a stretch of a whole reply's JSON."""

    text: str
    last: bool = False


class Completer:
    def __init__(
        self, engine: Engine, preparer: Preparer, tokenizer: PreTrainedTokenizerBase, options: ServeOptions
    ) -> None:
        self._engine, self._preparer, self._tokenizer, self._options = engine, preparer, tokenizer, options
        ready = engine.ready
        self._limits = Limits(ready.vocabulary, ready.longest, ready.cache_tokens)
        self.grammars = Grammars(tokenizer, ready.vocabulary)
        # A client's short prompts do not wait for its long ones either.
        self._small, self._large, self._spelling = Lane(), Lane(rest=LARGE_REST), Lane()

    async def run(self, parsed: ParsedRequest) -> AsyncGenerator[Part]:
        """The reply. A refusal is raised before its first part."""
        body = parsed.body
        async with AsyncExitStack() as cleanup:
            ticket = cleanup.enter_context(self._engine.ticket(parsed.client, self._demand(parsed)))
            choices = await ticket.unless_failed(self._start(parsed, ticket, cleanup))
            reply, unfinished = Reply(self._options.name, body, self._tokenizer, choices), len(choices)
            for chunk in reply.opening() if body.stream else ():
                yield Part(json.dumps(chunk))
                await asyncio.sleep(0)
            while unfinished:
                token = await ticket.next()
                if (choice := choices[token.request - ticket.ids[0]]).answer.finish:
                    continue
                choice.add(token)
                if choice.answer.finish:
                    unfinished -= 1
                    self._engine.totals["ended"] += 1
                    self._engine.cancel(ticket, {token.request})
                if body.stream and choice.has_news:
                    if not choice.has_begun and _is_long(body, [choice]):  # it may echo its prompt
                        yield Part(await self._spelling.run(ticket.client, _spell, reply.piece, choice))
                    else:
                        yield Part(_spell(reply.piece, choice))
                await asyncio.sleep(0)  # a step's tokens come all at once, and other clients must not wait for them
            if body.stream:
                if body.stream_options.include_usage:
                    yield Part(json.dumps(reply.closing()))
                yield Part("[DONE]", last=True)
            elif not _is_long(body, choices):
                yield Part(json.dumps(reply.envelope() | {"choices": list(map(reply.whole_choice, choices))}), True)
            else:
                for at, choice in enumerate(choices):
                    text = await self._spelling.run(ticket.client, _spell, reply.whole_choice, choice)
                    yield Part((", " if at else '{"choices": [') + text)
                yield Part("], " + json.dumps(reply.envelope()).removeprefix("{"), last=True)

    def _demand(self, parsed: ParsedRequest) -> Demand:
        body, longest = parsed.body, self._engine.ready.longest
        if (new := body.limit()) is None:
            new = default_max_tokens(self._engine.ready.generation_defaults, self._options.max_new_tokens, body.chat)
        # A token has at least a byte, unless the tokenizer adds it.
        echoed = [len(one.encode() if isinstance(one, str) else one) * body.echoes for one in parsed.contents]
        scored = sum(min(longest, length + new) for length in echoed)
        return Demand(len(parsed.contents) * body.n, parsed.body_bytes, body.n * scored * (body.listed() or 0))

    async def _start(self, parsed: ParsedRequest, ticket: Ticket, cleanup: AsyncExitStack) -> list[Choice]:
        """Tokenise the prompts, compile the grammar if there is one, and submit all answers."""
        body, mask = parsed.body, None
        lane = self._large if parsed.body_bytes > LARGE_BYTES else self._small
        choices, grammar = await lane.run(ticket.client, self._prepare, parsed, ticket.ids)
        if grammar:
            stop_tokens, sockets = choices[0].request.stop_tokens, cleanup.enter_context(ExitStack())
            try:
                worker, mask = await self.grammars.compile(ticket.client, grammar, stop_tokens, sockets)
            except GrammarError as error:
                raise _unfollowable(error, body) from None
            ticket.unmasked = asyncio.Queue()
            masking = asyncio.create_task(self._keep_masking(ticket, worker, body))
            cleanup.push_async_callback(asyncio.wait, [masking])
            cleanup.callback(masking.cancel)
        requests = [replace(choice.request, client=ticket.client, mask=mask) for choice in choices]
        for start in range(0, len(requests), body.n):  # the answers to one prompt share its tokens in the message
            await self._engine.submit(ticket, requests[start : start + body.n])
        return choices

    def _prepare(self, parsed: ParsedRequest, ids: range) -> tuple[list[Choice], str | None]:
        choices, grammar = self._preparer.choices(parsed.body, parsed.contents, ids)
        with refusing(None):
            for choice in choices[:: parsed.body.n]:
                self._limits.check(choice.request)
        return choices, grammar

    async def _keep_masking(self, ticket: Ticket, worker: socket.socket, body: Body) -> None:
        """Give rank 0 the mask that follows each token. An answer whose mask is not ready sits out the steps."""
        queue = ticket.unmasked
        assert queue is not None
        try:
            while True:
                tokens = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
                tokens = [token for token in tokens if token.request in ticket.unfinished]
                masks = await self.grammars.masks(ticket.client, worker, [(one.request, one.token) for one in tokens])
                self._engine.send_masks({token.request: mask for token, mask in zip(tokens, masks, strict=True)})
        except GrammarError as error:
            ticket.fail(_unfollowable(error, body))


def _is_long(body: Body, choices: Sequence[Choice]) -> bool:
    """Whether spelling out these answers, as far as they have come, would hold up the event loop."""
    has_prompt = body.echoes or body.return_token_ids
    tokens = sum(len(choice.answer.tokens) + has_prompt * len(choice.request.prompt) for choice in choices)
    listed = body.listed()
    return tokens * (1 / 16 if listed is None else listed + 1) > _SHORT_REPLY


def _spell(form: Callable[[Choice], Json], choice: Choice) -> str:
    return json.dumps(form(choice))


def _unfollowable(error: GrammarError, body: Body) -> ApiError:
    param = "tools" if getattr(body, "must_call", False) else "response_format"
    return ApiError(400, f"the schema cannot be followed ({error!s:.200}); simplify it.", param, "invalid_value")
