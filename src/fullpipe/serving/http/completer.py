"""Take one HTTP request through the engine."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor

from transformers import PreTrainedTokenizerBase

from fullpipe.generation.requests import Request, Token
from fullpipe.serving.http.engine import Engine, Ticket
from fullpipe.serving.http.errors import ApiError, refusing
from fullpipe.serving.http.link import Verdict
from fullpipe.serving.http.parsing import Json
from fullpipe.serving.http.preparing import Preparer
from fullpipe.serving.http.protocol import Body
from fullpipe.serving.http.replies import Reply
from fullpipe.serving.options import ServeOptions

_LARGE_BYTES = 1 << 15


class Completer:
    def __init__(
        self, engine: Engine, preparer: Preparer, tokenizer: PreTrainedTokenizerBase, options: ServeOptions
    ) -> None:
        self._engine, self._preparer, self._tokenizer, self._options = engine, preparer, tokenizer, options
        # Large bodies wait only for each other. The tokenizer lets go of the interpreter lock while it works.
        self._small, self._large = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def run(self, kind: type[Body], raw: bytes) -> AsyncGenerator[tuple[bool, Json]]:
        """Pairs of whether the reply is a stream, and a chunk or the whole of it. Refusals come before the first."""
        run, lane = asyncio.get_running_loop().run_in_executor, self._lane(raw)
        with self._engine.ticket(1):  # a body that waits to be parsed takes memory too
            body, contents = await run(lane, self._preparer.parse, kind, raw)
        with self._engine.ticket(len(contents) * body.n) as ticket:
            choices, grammar = await run(lane, self._preparer.choices, body, contents, ticket.ids)
            reply, unfinished = Reply(self._options.name, body, self._tokenizer, choices), len(choices)
            await self._submit(ticket, [choice.request for choice in choices], grammar)
            for chunk in reply.opening() if body.stream else ():
                yield True, chunk
            while unfinished:
                token = await ticket.next()
                if isinstance(token, Token) and not (choice := choices[token.request - ticket.ids[0]]).answer.finish:
                    choice.add(token)
                    if choice.answer.finish:
                        unfinished -= 1
                        self._engine.totals["ended"] += 1
                        self._engine.cancel(token.request)
                    if body.stream and choice.has_news:
                        yield True, reply.piece(choice)
        if not body.stream:  # spelling out many log-probabilities takes a while
            yield False, reply.whole() if body.listed() is None else await run(self._large, reply.whole)
        elif body.stream_options.include_usage:
            yield True, reply.closing()

    async def aside(self, route: Callable[[bytes], Json], raw: bytes) -> Json:
        with self._engine.ticket(1), refusing(None):
            return await asyncio.get_running_loop().run_in_executor(self._lane(raw), route, raw)

    def _lane(self, raw: bytes) -> ThreadPoolExecutor:
        return self._large if len(raw) > _LARGE_BYTES else self._small

    async def _submit(self, ticket: Ticket, requests: list[Request], grammar: str | None) -> None:
        """Returns once all are accepted. Tokens that come meanwhile are put back, in order."""
        for request in requests:
            self._engine.submit(request, grammar)
        early, waiting = [], len(requests)
        while waiting:
            if not isinstance(event := await ticket.next(), Verdict):
                early.append(event)
            elif event.refusal:
                raise ApiError(400, event.refusal, code="invalid_value")
            else:
                waiting -= 1
        later = [ticket.events.get_nowait() for _ in range(ticket.events.qsize())]
        for held in (*early, *later):
            ticket.events.put_nowait(held)
