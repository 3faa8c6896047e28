"""One request as the scheduler follows it: its tokens, its pages, and how far it has been read."""

from collections.abc import Iterator, Sequence
from typing import Literal

from fullpipe.generation.kv_cache.block_pool import BlockPool, hash_block
from fullpipe.generation.requests import NO_TOKEN, Request, TokenLogprobs, TokenOutput
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, FREED, KVCacheSpec, SamplerOutput, ScheduledRow, blocks_for


class RequestState:
    def __init__(self, key: int, request: Request, needs: KVCacheSpec, pools: Sequence[BlockPool]) -> None:
        self.key, self.request, self._spec, self._pools = key, request, needs, pools
        self.tokens, self.num_computed_tokens, self.slot, self.last_batch = list(request.prompt), 0, 0, 0
        self.prompt_hash = hash(request.prompt)  # a tuple of numbers has the same hash in every process
        self._block_tables: list[list[int]] = [[] for _ in pools]
        self._block_hashes: list[bytes] = []
        self._prompt_logprobs: list[TokenLogprobs] = []
        self.awaits_token = False
        self.grammar_mask = request.grammar_mask  # for its next token, once that is known
        self._num_logprobs_scheduled = 0  # how many of the prompt's scores

    @property
    def num_uncomputed_tokens(self) -> int:
        """0 while its next token is being drawn."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def awaits_mask(self) -> bool:
        return self.request.grammar_mask is not None and self.grammar_mask is None and not self.awaits_token

    @property
    def num_output_tokens(self) -> int:
        """How many new tokens it has."""
        return len(self.tokens) - len(self.request.prompt)

    def num_missing_blocks(self, tokens: int) -> list[int]:
        """Pages of each kind, to read so many more."""
        return [max(0, blocks_for(self.num_computed_tokens + tokens) - len(table)) for table in self._block_tables]

    def cached_prefix_blocks(self) -> Iterator[list[int]]:
        """The next pages that it need not read, with one of each kind. Its last token must be read, for its logits."""
        scoring = self.request.prompt_logprobs and self._num_logprobs_scheduled < len(self.request.prompt) - 1
        if self._spec.recurrent or scoring or self.num_computed_tokens % BLOCK_SIZE:
            return
        for index in range(self.num_computed_tokens // BLOCK_SIZE, (len(self.tokens) - 1) // BLOCK_SIZE):
            found = [pool.find_cached(self._block_hash(index)) for pool in self._pools]
            if None in found:
                return
            yield [page for page in found if page is not None]

    def reuse_cached_prefix(self) -> int:
        found = list(self.cached_prefix_blocks())
        for pages in found:
            for pool, table, page in zip(self._pools, self._block_tables, pages, strict=True):
                pool.add_reference(page)
                table.append(page)
        self.num_computed_tokens += len(found) * BLOCK_SIZE
        return len(found) * BLOCK_SIZE

    def schedule_tokens(self, count: int) -> ScheduledRow:
        """There must be pages for it."""
        request, start, sampling = self.request, self.num_computed_tokens, self.request.sampling
        for pool, table, missing in zip(self._pools, self._block_tables, self.num_missing_blocks(count), strict=True):
            table += (pool.allocate() for _ in range(missing))
            for index in () if self._spec.recurrent else range(start // BLOCK_SIZE, (start + count) // BLOCK_SIZE):
                pool.register_hash(table[index], self._block_hash(index))
        self.num_computed_tokens = stop = start + count
        tables = tuple(map(tuple, self._block_tables))
        row = ScheduledRow(
            self.key,
            start,
            tuple(self.tokens[start:stop]),
            None,
            self.prompt_hash,
            tables,
            self.slot,
            num_logprobs=request.num_logprobs,
        )
        if request.prompt_logprobs and self._num_logprobs_scheduled < min(stop, len(request.prompt) - 1):
            row = row._replace(logprob_targets=request.prompt[start + 1 : stop + 1])
            self._num_logprobs_scheduled = start + len(row.logprob_targets)
        if self.num_uncomputed_tokens:
            return row
        self.awaits_token = True
        allowed, self.grammar_mask = self.grammar_mask, None
        return row._replace(
            sampling=sampling,
            prompt=request.prompt if sampling.repetition_penalty != 1 else (),
            output=tuple(self.tokens[len(request.prompt) :]) if sampling.has_penalties else (),
            grammar_mask=allowed,
            banned_tokens=tuple(request.stop_tokens) if self.num_output_tokens < request.min_tokens else (),
        )

    def free_blocks_outside_window(self) -> None:
        for pool, table, window in zip(self._pools, self._block_tables, self._spec.windows, strict=True):
            index = (self.num_computed_tokens - window + 1) // BLOCK_SIZE - 1 if window else -1
            while index >= 0 and table[index] != FREED:
                pool.release(table[index])
                table[index], index = FREED, index - 1

    def free_blocks(self) -> None:
        """The last pages first, so that a prefix is the last to be forgotten."""
        for pool, table in zip(self._pools, self._block_tables, strict=True):
            while table:
                if (page := table.pop()) != FREED:
                    pool.release(page)
        self.num_computed_tokens = 0

    def append_output(self, row: ScheduledRow, drawn: SamplerOutput) -> TokenOutput | None:
        request = self.request
        self._prompt_logprobs[row.num_computed_tokens : row.num_computed_tokens + len(drawn.prompt_logprobs)] = (
            drawn.prompt_logprobs
        )
        if drawn.token is None:
            return None
        self.awaits_token = False
        of_prompt = tuple(self._prompt_logprobs) if len(self.tokens) == len(request.prompt) else ()
        if not request.max_new_tokens:
            return TokenOutput(request.id, NO_TOKEN, "length", None, of_prompt)
        self.tokens.append(drawn.token)
        finish: Literal["stop", "length"] | None = None
        if drawn.token in request.stop_tokens:
            finish = "stop"
        elif len(self.tokens) == request.max_length:
            finish = "length"
        return TokenOutput(request.id, drawn.token, finish, drawn.logprobs, of_prompt)

    def _block_hash(self, index: int) -> bytes:
        while (known := len(self._block_hashes)) <= index:
            before = self._block_hashes[-1] if known else b""
            self._block_hashes.append(hash_block(before, self.tokens[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE]))
        return self._block_hashes[index]
