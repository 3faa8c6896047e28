"""One request as the scheduler follows it: its tokens, its pages, and how far it has been read."""

from collections.abc import Iterator, Sequence
from typing import Literal

from fullpipe.generation.cache.pages import Pages, digest
from fullpipe.generation.requests import NO_TOKEN, Request, Score, Token
from fullpipe.generation.turn import FREED, PAGE, Drawn, Needs, Row, pages_for


class RequestState:
    def __init__(self, key: int, request: Request, needs: Needs, pools: Sequence[Pages]) -> None:
        self.key, self.request, self._needs, self._pools = key, request, needs, pools
        self.tokens, self.cached, self.slot, self.last_turn = list(request.prompt), 0, 0, 0
        self.salt = hash(request.prompt)  # a tuple of numbers has the same hash in every process
        self._tables: list[list[int]] = [[] for _ in pools]
        self._digests: list[bytes] = []
        self._scores: list[Score] = []
        self.drawing = False
        self.mask = request.mask  # for its next token, once that is known
        self._asked = 0  # how many of the prompt's scores

    @property
    def unread(self) -> int:
        """0 while its next token is being drawn."""
        return len(self.tokens) - self.cached

    @property
    def awaits_mask(self) -> bool:
        return self.request.mask is not None and self.mask is None and not self.drawing

    @property
    def answered(self) -> int:
        """How many new tokens it has."""
        return len(self.tokens) - len(self.request.prompt)

    def lacks(self, tokens: int) -> list[int]:
        """Pages of each kind, to read so many more."""
        return [max(0, pages_for(self.cached + tokens) - len(table)) for table in self._tables]

    def shared_pages(self) -> Iterator[list[int]]:
        """The next pages that it need not read, with one of each kind. Its last token must be read, for its logits."""
        scoring = self.request.scores_prompt and self._asked < len(self.request.prompt) - 1
        if self._needs.recurrent or scoring or self.cached % PAGE:
            return
        for index in range(self.cached // PAGE, (len(self.tokens) - 1) // PAGE):
            found = [pool.find(self._digest(index)) for pool in self._pools]
            if None in found:
                return
            yield [page for page in found if page is not None]

    def skip_shared(self) -> int:
        found = list(self.shared_pages())
        for pages in found:
            for pool, table, page in zip(self._pools, self._tables, pages, strict=True):
                pool.share(page)
                table.append(page)
        self.cached += len(found) * PAGE
        return len(found) * PAGE

    def advance(self, count: int) -> Row:
        """There must be pages for it."""
        request, start, sampling = self.request, self.cached, self.request.sampling
        for pool, table, missing in zip(self._pools, self._tables, self.lacks(count), strict=True):
            table += (pool.take() for _ in range(missing))
            for index in () if self._needs.recurrent else range(start // PAGE, (start + count) // PAGE):
                pool.publish(table[index], self._digest(index))
        self.cached = stop = start + count
        tables = tuple(map(tuple, self._tables))
        row = Row(self.key, start, tuple(self.tokens[start:stop]), None, self.salt, tables, self.slot, top=request.top)
        if request.scores_prompt and self._asked < min(stop, len(request.prompt) - 1):
            row = row._replace(targets=request.prompt[start + 1 : stop + 1])
            self._asked = start + len(row.targets)
        if self.unread:
            return row
        self.drawing = True
        allowed, self.mask = self.mask, None
        return row._replace(
            sampling=sampling,
            prompt=request.prompt if sampling.repetition_penalty != 1 else (),
            answer=tuple(self.tokens[len(request.prompt) :]) if sampling.penalises else (),
            allowed=allowed,
            banned=tuple(request.stop_tokens) if self.answered < request.min_tokens else (),
        )

    def leave_windows(self) -> None:
        for pool, table, window in zip(self._pools, self._tables, self._needs.windows, strict=True):
            index = (self.cached - window + 1) // PAGE - 1 if window else -1
            while index >= 0 and table[index] != FREED:
                pool.release(table[index])
                table[index], index = FREED, index - 1

    def release(self) -> None:
        """The last pages first, so that a prefix is the last to be forgotten."""
        for pool, table in zip(self._pools, self._tables, strict=True):
            while table:
                if (page := table.pop()) != FREED:
                    pool.release(page)
        self.cached = 0

    def accept(self, row: Row, drawn: Drawn) -> Token | None:
        request = self.request
        self._scores[row.cached : row.cached + len(drawn.of_targets)] = drawn.of_targets
        if drawn.token is None:
            return None
        self.drawing = False
        of_prompt = tuple(self._scores) if len(self.tokens) == len(request.prompt) else ()
        if not request.max_new_tokens:
            return Token(request.id, NO_TOKEN, "length", None, of_prompt)
        self.tokens.append(drawn.token)
        finish: Literal["stop", "length"] | None = None
        if drawn.token in request.stop_tokens:
            finish = "stop"
        elif len(self.tokens) == request.longest:
            finish = "length"
        return Token(request.id, drawn.token, finish, drawn.score, of_prompt)

    def _digest(self, index: int) -> bytes:
        while (known := len(self._digests)) <= index:
            before = self._digests[-1] if known else b""
            self._digests.append(digest(before, self.tokens[known * PAGE : (known + 1) * PAGE]))
        return self._digests[index]
