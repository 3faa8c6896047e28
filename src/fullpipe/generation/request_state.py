"""The scheduler's record of one request. Imports no torch."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Literal

from fullpipe.generation.kv_cache.block_pool import BlockPool
from fullpipe.generation.requests import NO_TOKEN, Request, TokenLogprobs, TokenOutput
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, FREED, KVCacheSpec, SamplerOutput, ScheduledRow, blocks_for


class RequestState:
    """A request's tokens so far, its block tables, and how many of its tokens are in the KV cache."""

    def __init__(self, key: int, request: Request, spec: KVCacheSpec, pools: Sequence[BlockPool]) -> None:
        self.key = key  # counts the requests in order of arrival
        self.request = request
        self.client, self.group = request.client, request.group
        self.tokens = list(request.prompt)
        self.prompt_hash = hash(request.prompt)  # a tuple of numbers has the same hash in every process
        self.num_computed_tokens = 0  # including those of the batches in flight
        self.slot = 0
        self.last_batch = 0  # the number of the last batch that it was in
        self.awaits_token = False  # whether a batch in flight samples its next token
        self.grammar_mask = request.grammar_mask  # for its next token, or None until that mask arrives
        self._spec, self._pools = spec, pools
        self._block_tables: list[list[int]] = [[] for _ in pools]
        self._block_hashes: list[bytes] = []
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._num_logprobs_scheduled = 0

    @property
    def num_uncomputed_tokens(self) -> int:
        """The number of tokens left to schedule: 1 while decoding, and 0 while the next token is being sampled."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def awaits_mask(self) -> bool:
        """Whether the request cannot be scheduled until the grammar mask for its next token arrives."""
        return self.request.grammar_mask is not None and self.grammar_mask is None and not self.awaits_token

    def needs_blocks(self, num_tokens: int) -> bool:
        """Returns whether the next tokens reach past the request's last block. Most decoded tokens do not."""
        tables = self._block_tables
        return bool(tables) and self.num_computed_tokens + num_tokens > len(tables[0]) * BLOCK_SIZE

    def num_missing_blocks(self, num_tokens: int) -> list[int]:
        """Returns how many more blocks each cache group needs to compute `num_tokens` more tokens."""
        needed = blocks_for(self.num_computed_tokens + num_tokens)
        return [max(0, needed - len(table)) for table in self._block_tables]

    def cached_prefix_blocks(self) -> Iterator[list[int]]:
        """Yields the request's next blocks for as long as the prefix cache has them, one for each cache group."""
        needs_logits = self.request.prompt_logprobs and self._num_logprobs_scheduled < len(self.request.prompt) - 1
        if self._spec.recurrent or needs_logits or self.num_computed_tokens % BLOCK_SIZE:
            return
        # The last token must be computed in any case, for its logits.
        for index in range(self.num_computed_tokens // BLOCK_SIZE, (len(self.tokens) - 1) // BLOCK_SIZE):
            found = [pool.block_by_hash.get(self._block_hash(index)) for pool in self._pools]
            if None in found:
                return
            yield [block for block in found if block is not None]

    def reuse_cached_prefix(self) -> int:
        """Adds the prefix cache's hits to the block tables, and returns the number of tokens that need no prefill."""
        hits = list(self.cached_prefix_blocks())
        for blocks in hits:
            for pool, table, block in zip(self._pools, self._block_tables, blocks, strict=True):
                pool.add_reference(block)
                table.append(block)
        self.num_computed_tokens += len(hits) * BLOCK_SIZE
        return len(hits) * BLOCK_SIZE

    def schedule_tokens(self, num_tokens: int) -> ScheduledRow:
        """Allocates blocks for the next `num_tokens` tokens, and returns their row. Enough blocks must be free."""
        request, sampling = self.request, self.request.sampling
        start, stop = self.num_computed_tokens, self.num_computed_tokens + num_tokens
        if self.needs_blocks(num_tokens) or start // BLOCK_SIZE < stop // BLOCK_SIZE:
            self._extend_block_tables(num_tokens)
        self.num_computed_tokens = stop
        targets: tuple[int, ...] = ()
        if request.prompt_logprobs and self._num_logprobs_scheduled < min(stop, len(request.prompt) - 1):
            targets = request.prompt[start + 1 : stop + 1]
            self._num_logprobs_scheduled = start + len(targets)
        samples, mask = stop == len(self.tokens), None
        if samples:
            self.awaits_token = True
            mask, self.grammar_mask = self.grammar_mask, None
        bans_stops = samples and request.min_tokens and self.num_output_tokens < request.min_tokens
        return ScheduledRow(
            key=self.key,
            num_computed_tokens=start,
            tokens=tuple(self.tokens[start:stop]),
            sampling=sampling if samples else None,
            prompt_hash=self.prompt_hash,
            block_tables=tuple(map(tuple, self._block_tables)),
            slot=self.slot,
            prompt=request.prompt if samples and sampling.repetition_penalty != 1 else (),
            output=tuple(self.tokens[len(request.prompt) :]) if samples and sampling.has_penalties else (),
            grammar_mask=mask,
            num_logprobs=request.num_logprobs,
            logprob_targets=targets,
            banned_tokens=tuple(request.stop_tokens) if bans_stops else (),
        )

    def _extend_block_tables(self, num_tokens: int) -> None:
        """Allocates the blocks that the next tokens need, and enters those that they fill in the prefix cache."""
        start, stop = self.num_computed_tokens, self.num_computed_tokens + num_tokens
        filled = () if self._spec.recurrent else range(start // BLOCK_SIZE, stop // BLOCK_SIZE)
        missing = self.num_missing_blocks(num_tokens)
        for pool, table, count in zip(self._pools, self._block_tables, missing, strict=True):
            table += (pool.allocate() for _ in range(count))
            for index in filled:
                pool.register_hash(table[index], self._block_hash(index))

    def free_blocks_outside_window(self) -> None:
        for pool, table, window in zip(self._pools, self._block_tables, self._spec.windows, strict=True):
            index = (self.num_computed_tokens - window + 1) // BLOCK_SIZE - 1 if window else -1
            while index >= 0 and table[index] != FREED:
                pool.release(table[index])
                table[index] = FREED
                index -= 1

    def free_blocks(self) -> None:
        """Frees all of the request's blocks, the last ones first, so that a prefix is the last to be evicted."""
        for pool, table in zip(self._pools, self._block_tables, strict=True):
            while table:
                if (block := table.pop()) != FREED:
                    pool.release(block)
        self.num_computed_tokens = 0

    def append_output(self, row: ScheduledRow, sampled: SamplerOutput) -> TokenOutput | None:
        """Records a row's result. Returns the new token, or None if the row did not end the prompt."""
        request, start = self.request, row.num_computed_tokens
        self._prompt_logprobs[start : start + len(sampled.prompt_logprobs)] = sampled.prompt_logprobs
        if sampled.token is None:
            return None
        self.awaits_token = False
        prompt_logprobs = () if self.num_output_tokens else tuple(self._prompt_logprobs)
        if not request.max_new_tokens:
            return TokenOutput(request.id, NO_TOKEN, "length", None, prompt_logprobs)
        self.tokens.append(sampled.token)
        finish_reason: Literal["stop", "length"] | None = None
        if sampled.token in request.stop_tokens:
            finish_reason = "stop"
        elif len(self.tokens) == request.max_length:
            finish_reason = "length"
        return TokenOutput(request.id, sampled.token, finish_reason, sampled.logprobs, prompt_logprobs)

    def _block_hash(self, index: int) -> bytes:
        """Returns the prefix cache's key for the block at `index`: a hash of its tokens and of the previous key."""
        while (known := len(self._block_hashes)) <= index:
            parent = self._block_hashes[-1] if known else b""
            tokens = array("q", self.tokens[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE])
            self._block_hashes.append(hashlib.blake2b(parent + tokens.tobytes(), digest_size=16).digest())
        return self._block_hashes[index]
