"""Decide what each turn computes. Holds no tensors and imports no torch.

A turn decodes one token for some of the running requests, and prefills up to `chunk` tokens of others. Any request may
be in any turn. Each stage takes the turns in order, so a page that is freed can be given away at once.

`admission` shares the KV cache and the slots between clients. Three more things are shared here:

- Each turn's rows and prefill tokens, which go first to the client that has lately been served least.
- A turn's time. While a client decodes, those that have been served more get only a small share of each turn.
- The wait for a first token. While that client prefills, heavier ones sit out, so its turns are as short as if it
  were alone. That counts as service, so they lose no more than half of the time.

Within a client, the group with the fewest requests running is served first.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from fullpipe.generation.admission import AdmissionControl
from fullpipe.generation.fairness import Client, Usage
from fullpipe.generation.kv_cache.size import KVCacheSize
from fullpipe.generation.request_state import RequestState
from fullpipe.generation.requests import Request, TokenOutput
from fullpipe.generation.scheduled_batch import (
    BLOCK_SIZE,
    CPU_CHUNK_SIZE,
    GPU_CHUNK_SIZE,
    MAX_DECODE_ROWS,
    MAX_PREFILL_ROWS,
    KVCacheSpec,
    SamplerOutput,
    ScheduledBatch,
    ScheduledRow,
)

_MIN_CHUNK_SIZE = 2 * BLOCK_SIZE
_LONG_CONTEXT_WEIGHT = 2  # attention then takes most of a CPU's turn, so half a chunk is as efficient as a whole one
# Service is counted in prefilled tokens.
_BATCH_COST = 32  # of reading the weights once
_KEYS_PER_TOKEN = 128  # attending to this many cached keys costs about as much as a token
_HALF_LIFE = 2  # after this many chunks of service, earlier service counts half


class SchedulerStats(NamedTuple):
    cached_tokens: int = 0  # in pages that requests use
    num_running: int = 0
    num_preemptions: int = 0  # since the start
    prefix_hit_tokens: int = 0  # that were found in the cache, since the start


class BatchLimits(NamedTuple):
    """What bounds a turn's time, beside its chunk."""

    context_tokens: float = math.inf  # cached tokens that its decoding rows attend to
    client_share: float = (
        math.inf
    )  # a client's cost of decoding, and again of prefilling, while a lighter one is decoding


class Scheduler:
    def __init__(self, in_flight: int, cache: KVCacheSize, needs: KVCacheSpec, limits: BatchLimits) -> None:
        self._in_flight, self._cache_tokens, self._spec = in_flight, cache.tokens, needs
        self._limits, self._chunk_size = limits, cache.chunk_size
        self._admission = AdmissionControl(cache, needs)
        self._keys, self._batch_number = count(), 0
        self._unfinished: dict[int, RequestState] = {}  # by key
        self._served = Usage()

    @property
    def awaits_masks(self) -> bool:
        return any(sequence.awaits_mask for sequence in self._admission.running.values())

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def stats(self) -> SchedulerStats:
        admission = self._admission
        cached_tokens = min(
            self._cache_tokens, BLOCK_SIZE * max((len(pool.ref_counts) for pool in admission.pools), default=0)
        )
        return SchedulerStats(
            cached_tokens, len(admission.running), admission.num_preemptions, admission.prefix_hit_tokens
        )

    def add(self, request: Request) -> None:
        sequence = RequestState(next(self._keys), request, self._spec, self._admission.pools)
        self._unfinished[sequence.key] = sequence
        self._admission.add(sequence)

    def cancel(self, ids: Iterable[int]) -> None:
        if unwanted := set(ids):
            for sequence in [sequence for sequence in self._unfinished.values() if sequence.request.id in unwanted]:
                self._finish(sequence)

    def cancel_all(self) -> None:
        self.cancel([sequence.request.id for sequence in self._unfinished.values()])

    def set_masks(self, masks: Iterable[tuple[int, bytes]]) -> None:
        if by_id := dict(masks):
            for sequence in self._unfinished.values():
                sequence.grammar_mask = by_id.get(sequence.request.id, sequence.grammar_mask)

    def schedule(self) -> ScheduledBatch | None:
        """The next turn. None if all that could run waits for the turns in flight, or for masks."""
        self._admission.admit()
        ready = [sequence for sequence in self._admission.running.values() if not sequence.awaits_mask]
        favoured = self._favour_first_token(ready)
        rows = self._schedule_rows(favoured)
        if not rows and len(favoured) < len(ready) and not any(sequence.awaits_token for sequence in favoured):
            rows = self._schedule_rows(ready)  # the favoured ones found no pages
        for sequence in self._admission.running.values():  # only now, since this turn's rows still read those pages
            sequence.free_blocks_outside_window()
        if not rows:
            return None
        self._record_service(rows)
        return ScheduledBatch(tuple(rows), tuple(pool.num_created for pool in self._admission.pools))

    def update(self, turn: ScheduledBatch, drawn: Sequence[SamplerOutput]) -> list[TokenOutput]:
        """Take in what the oldest turn in flight gave."""
        tokens = []
        for row, result in zip(turn.rows, drawn, strict=True):
            if (sequence := self._unfinished.get(row.key)) and (token := sequence.append_output(row, result)):
                tokens.append(token)
                if token.finish_reason:
                    self._finish(sequence)
        return tokens

    def _favour_first_token(self, ready: list[RequestState]) -> list[RequestState]:
        """Leave out clients that have been served more than one that awaits a first token, and would slow it down."""
        newcomer = min(
            (sequence for sequence in ready if not sequence.num_output_tokens), key=self._service_order, default=None
        )
        if newcomer is None:
            return ready
        client, cost = newcomer.request.client, min(len(newcomer.request.prompt), self._chunk_size)
        demand = Usage(
            (
                sequence.request.client,
                _service_cost(
                    max(1, min(sequence.num_uncomputed_tokens, self._chunk_size)), sequence.num_computed_tokens
                ),
            )
            for sequence in ready
        )

        def sits_out(other: Client) -> bool:
            served, own = self._served.compare(other, client)
            return served > own + cost and demand.compare(other, client)[0] > cost

        return [sequence for sequence in ready if not sits_out(sequence.request.client)]

    def _schedule_rows(self, ready: list[RequestState]) -> list[ScheduledRow]:
        """Each of the turns in flight gets its part of the decoding rows, and of the tokens to prefill."""
        self._batch_number += 1
        prefilling = sorted(
            (sequence for sequence in ready if sequence.num_uncomputed_tokens > 1), key=self._service_order
        )
        most_rows = min(MAX_DECODE_ROWS, math.ceil((len(ready) - len(prefilling)) / self._in_flight))
        unread = sum(sequence.num_uncomputed_tokens for sequence in prefilling)
        budget = min(self._chunk_size, max(_MIN_CHUNK_SIZE, math.ceil(unread / self._in_flight)))
        lightest = min(
            (sequence for sequence in ready if sequence.num_output_tokens), key=self._service_order, default=None
        )
        rows = self._schedule_decodes(
            [sequence for sequence in ready if sequence.num_uncomputed_tokens == 1], most_rows, lightest
        )
        self._schedule_prefills(rows, prefilling, budget, lightest)
        return list(rows.values())

    def _schedule_decodes(
        self, decoding: list[RequestState], most: int, lightest: RequestState | None
    ) -> dict[int, ScheduledRow]:
        rows: dict[int, ScheduledRow] = {}
        keys, spent = 0, Usage()
        decoding.sort(key=lambda sequence: (*self._service_order(sequence)[:2], sequence.last_batch))
        for sequence in decoding:  # one that finds no page must not take another's place
            if len(rows) == most or keys >= self._limits.context_tokens:
                break
            if self._remaining_share(sequence, lightest, spent) > 0 and self._try_add_row(sequence, 1, rows):
                keys += sequence.num_computed_tokens
                spent.add(sequence.request.client, _service_cost(1, sequence.num_computed_tokens))
        return dict(
            sorted(rows.items(), key=lambda item: item[1].num_computed_tokens)
        )  # those of like length attend together

    def _schedule_prefills(
        self,
        rows: dict[int, ScheduledRow],
        prefilling: list[RequestState],
        budget: float,
        lightest: RequestState | None,
    ) -> None:
        spent, most_rows = Usage(), len(rows) + MAX_PREFILL_ROWS
        for sequence in prefilling:
            share = self._remaining_share(sequence, lightest, spent)
            if budget >= 1 and share > 0 and sequence.key in self._admission.running and len(rows) < most_rows:
                self._admission.prefix_hit_tokens += sequence.reuse_cached_prefix()
                weight = self._prefill_weight(sequence)
                tokens = self._next_chunk_size(sequence, math.ceil(min(budget / weight, share)))
                if self._try_add_row(sequence, tokens, rows):
                    budget -= tokens * weight
                    spent.add(sequence.request.client, tokens)

    def _prefill_weight(self, sequence: RequestState) -> float:
        """How much of the chunk each token takes. Scoring it, or a long context, takes more memory and time."""
        large = max(1, self._chunk_size / CPU_CHUNK_SIZE)  # above 1 on a GPU
        for_context = min(max(large, _LONG_CONTEXT_WEIGHT), sequence.num_computed_tokens / GPU_CHUNK_SIZE)
        return max(for_context, large if sequence.request.prompt_logprobs else 1)

    def _remaining_share(self, sequence: RequestState, lightest: RequestState | None, spent: Usage) -> float:
        """What the request's client may still take of this turn, beside the least served one that is decoding."""
        if lightest is None:
            return math.inf
        clients = sequence.request.client, lightest.request.client
        served, least = self._served.compare(*clients)
        return self._limits.client_share - spent.compare(*clients)[0] if served > least else math.inf

    def _record_service(self, rows: list[ScheduledRow]) -> None:
        costs = [
            _service_cost(len(row.tokens), row.num_computed_tokens) + len(row.logprob_targets) + _BATCH_COST / len(rows)
            for row in rows
        ]
        served = [(self._unfinished[row.key], cost) for row, cost in zip(rows, costs, strict=True)]
        self._served.decay(0.5 ** (sum(costs) / (_HALF_LIFE * self._chunk_size)))
        for sequence, cost in served:
            self._served.add(sequence.request.client, cost)
        self._admission.age_waiting_request(served)

    def _next_chunk_size(self, sequence: RequestState, left: int) -> int:
        if self._spec.unchunked_prefill or sequence.num_uncomputed_tokens <= left:
            return sequence.num_uncomputed_tokens
        # A chunk ends with a page, since only there can the request skip pages that are already cached.
        return left - (sequence.num_computed_tokens + left) % BLOCK_SIZE if left >= BLOCK_SIZE else left

    def _try_add_row(self, sequence: RequestState, tokens: int, rows: dict[int, ScheduledRow]) -> bool:
        """Add a row of so many tokens to the turn. False if there is no room for them."""
        if not self._admission.preempt_to_grow(sequence, tokens, rows):
            return False
        rows[sequence.key] = sequence.schedule_tokens(tokens)
        sequence.last_batch = self._batch_number
        return True

    def _service_order(self, sequence: RequestState) -> tuple[tuple[float, ...], int, int]:
        """Lower comes first."""
        return self._served.by_level(sequence.request.client), self._admission.group_size(sequence), sequence.key

    def _finish(self, sequence: RequestState) -> None:
        del self._unfinished[sequence.key]
        self._admission.remove(sequence)


def _service_cost(tokens: int, cached: int) -> float:
    return tokens + cached / _KEYS_PER_TOKEN
