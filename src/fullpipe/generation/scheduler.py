"""The request scheduler: continuous batching with chunked prefill. Imports no torch.

A batch decodes one token for some of the running requests, and prefills up to a chunk of others' tokens. Any request
may be in any batch. Each stage runs the batches in order, so a block that is freed can be reallocated at once.

`admission` shares the KV cache and the slots between clients. Three more things are shared here:

- A batch's rows and prefill tokens, which go first to the client that has lately been served least.
- A batch's time. While a client decodes, those that have been served more get only a small share of each batch.
- The time to first token. While that client prefills, heavier ones are left out, so its batches are as short as if it
  were alone. That counts as service, so they lose no more than half of the time.

Within a client, the group with the fewest running requests is served first.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from fullpipe.costs.decoding import CPU_CHUNK_SIZE, GATHERED_CHUNK_SIZE, MAX_PREFILL_ROWS, max_decode_rows
from fullpipe.generation.admission import AdmissionControl
from fullpipe.generation.fairness import Client, Usage
from fullpipe.generation.kv_cache.size import KVCacheSize
from fullpipe.generation.request_state import RequestState
from fullpipe.generation.requests import Request, TokenOutput
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, KVCacheSpec, SamplerOutput, ScheduledBatch, ScheduledRow

_MIN_CHUNK_SIZE = 2 * BLOCK_SIZE
_LONG_CONTEXT_WEIGHT = 2  # attention then takes most of a CPU's time, so half a chunk is as efficient as a whole one
# Service is counted in prefilled tokens.
_BATCH_COST = 32  # of reading the weights once
_KEYS_PER_TOKEN = 128  # attending to this many cached keys costs about as much as a token
_HALF_LIFE = 2  # after this many chunks of service, earlier service counts half

_Rows = dict[int, ScheduledRow]  # the batch that is being built, by request key


class SchedulerStats(NamedTuple):
    cached_tokens: int = 0  # in the blocks that requests hold
    num_running: int = 0
    num_preemptions: int = 0  # since the start
    prefix_hit_tokens: int = 0  # since the start


class BatchLimits(NamedTuple):
    """The bounds on a batch's latency, beside the chunk size."""

    context_tokens: float = math.inf  # cached tokens that all its decode rows attend to
    client_share: float = math.inf  # a client's cost of decoding, and again of prefill, while a lighter one decodes


class Scheduler:
    """The request scheduler, which decides what each batch prefills and decodes. It holds no tensors."""

    def __init__(self, in_flight: int, cache: KVCacheSize, spec: KVCacheSpec, limits: BatchLimits) -> None:
        self._in_flight = in_flight
        self._cache_tokens, self._chunk_size = cache.tokens, cache.chunk_size
        self._is_preallocated = cache.is_preallocated
        self._spec, self._limits = spec, limits
        self._admission = AdmissionControl(cache, spec)
        self._keys = count()
        self._batch_number = 0
        self._unfinished: dict[int, RequestState] = {}  # by key
        self._served = Usage()

    @property
    def awaits_masks(self) -> bool:
        return any(state.awaits_mask for state in self._admission.running.values())

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def stats(self) -> SchedulerStats:
        admission = self._admission
        used = BLOCK_SIZE * max((len(pool.ref_counts) for pool in admission.pools), default=0)
        cached = min(self._cache_tokens, used)
        return SchedulerStats(cached, len(admission.running), admission.num_preemptions, admission.prefix_hit_tokens)

    def add(self, request: Request) -> None:
        state = RequestState(next(self._keys), request, self._spec, self._admission.pools)
        self._unfinished[state.key] = state
        self._admission.add(state)

    def cancel(self, request_ids: Iterable[int]) -> None:
        if cancelled := set(request_ids):
            for state in [state for state in self._unfinished.values() if state.request.id in cancelled]:
                self._finish(state)

    def cancel_all(self) -> None:
        self.cancel([state.request.id for state in self._unfinished.values()])

    def set_masks(self, masks: Iterable[tuple[int, bytes]]) -> None:
        if by_id := dict(masks):
            for state in self._unfinished.values():
                state.grammar_mask = by_id.get(state.request.id, state.grammar_mask)

    def schedule(self) -> ScheduledBatch | None:
        """Returns the next batch, or None if every request waits for a batch in flight or for a grammar mask."""
        self._admission.admit()
        ready = [state for state in self._admission.running.values() if not state.awaits_mask]
        favoured = self._favour_first_token(ready)
        rows = self._schedule_rows(favoured)
        if not rows and len(favoured) < len(ready) and not any(state.awaits_token for state in favoured):
            rows = self._schedule_rows(ready)  # the favoured requests found no free blocks
        # Blocks leave a window only now, since this batch's rows still read them.
        for state in self._admission.running.values() if any(self._spec.windows) else ():
            state.free_blocks_outside_window()
        if not rows:
            return None
        self._record_service(rows)
        sizes = (pool.num_blocks if self._is_preallocated else pool.num_created for pool in self._admission.pools)
        return ScheduledBatch(tuple(rows), tuple(sizes))

    def update(self, batch: ScheduledBatch, sampled: Sequence[SamplerOutput]) -> list[TokenOutput]:
        """Records the results of the oldest batch in flight, ends finished requests, and returns the new tokens."""
        outputs = []
        for row, result in zip(batch.rows, sampled, strict=True):
            state = self._unfinished.get(row.key)
            if state and (output := state.append_output(row, result)):
                outputs.append(output)
                if output.finish_reason:
                    self._finish(state)
        return outputs

    def _favour_first_token(self, ready: list[RequestState]) -> list[RequestState]:
        """Returns `ready` without the heavier clients that would delay a lighter client's first token."""
        first = min((state for state in ready if not state.num_output_tokens), key=self._service_order, default=None)
        if first is None:
            return ready
        cost = min(len(first.request.prompt), self._chunk_size)
        demand = Usage()
        for state in ready:
            num_tokens = max(1, min(state.num_uncomputed_tokens, self._chunk_size))
            demand.add(state.client, _service_cost(num_tokens, state.num_computed_tokens))

        def is_left_out(client: Client) -> bool:
            served, served_to_first = self._served.compare(client, first.client)
            return served > served_to_first + cost and demand.compare(client, first.client)[0] > cost

        return [state for state in ready if not is_left_out(state.client)]

    def _schedule_rows(self, ready: list[RequestState]) -> list[ScheduledRow]:
        """Returns one batch's rows. Decode rows and prefill tokens are spread evenly over the batches in flight."""
        self._batch_number += 1
        prefilling = sorted((state for state in ready if state.num_uncomputed_tokens > 1), key=self._service_order)
        decoding = [state for state in ready if state.num_uncomputed_tokens == 1]
        max_rows = min(max_decode_rows(self._chunk_size), math.ceil((len(ready) - len(prefilling)) / self._in_flight))
        backlog = sum(state.num_uncomputed_tokens for state in prefilling)
        token_budget = min(self._chunk_size, max(_MIN_CHUNK_SIZE, math.ceil(backlog / self._in_flight)))
        lightest = min((state for state in ready if state.num_output_tokens), key=self._service_order, default=None)
        rows = self._schedule_decodes(decoding, max_rows, lightest)
        self._schedule_prefills(rows, prefilling, token_budget, lightest)
        return list(rows.values())

    def _schedule_decodes(self, decoding: list[RequestState], max_rows: int, lightest: RequestState | None) -> _Rows:
        """Returns up to `max_rows` decode rows, sorted by length so that similar rows share an attention call."""
        rows: _Rows = {}
        context_tokens, spent = 0, Usage()
        decoding.sort(key=lambda state: (*self._service_order(state)[:2], state.last_batch))
        for state in decoding:  # a request that finds no block must not use up a row
            if len(rows) == max_rows or context_tokens >= self._limits.context_tokens:
                break
            if self._remaining_share(state, lightest, spent) > 0 and self._try_add_row(state, 1, rows):
                context_tokens += state.num_computed_tokens
                if self._limits.client_share < math.inf:
                    spent.add(state.client, _service_cost(1, state.num_computed_tokens))
        return dict(sorted(rows.items(), key=lambda item: item[1].num_computed_tokens))

    def _schedule_prefills(
        self, rows: _Rows, prefilling: list[RequestState], token_budget: float, lightest: RequestState | None
    ) -> None:
        """Adds prefill chunks to `rows` until the token budget is spent."""
        spent, max_rows = Usage(), len(rows) + MAX_PREFILL_ROWS
        for state in prefilling:
            share = self._remaining_share(state, lightest, spent)
            if token_budget >= 1 and share > 0 and state.key in self._admission.running and len(rows) < max_rows:
                self._admission.prefix_hit_tokens += state.reuse_cached_prefix()
                weight = self._prefill_weight(state)
                num_tokens, limit = state.num_uncomputed_tokens, math.ceil(min(token_budget / weight, share))
                if num_tokens > limit and not self._spec.unchunked_prefill:
                    # A chunk ends with a block, since only there can the request reuse blocks from the prefix cache.
                    overhang = (state.num_computed_tokens + limit) % BLOCK_SIZE
                    num_tokens = limit - overhang if limit >= BLOCK_SIZE else limit
                if self._try_add_row(state, num_tokens, rows):
                    token_budget -= num_tokens * weight
                    spent.add(state.client, num_tokens)

    def _prefill_weight(self, state: RequestState) -> float:
        """Returns the token budget that one prompt token takes: more with prompt logprobs or a long context."""
        chunk_ratio = max(1, self._chunk_size / CPU_CHUNK_SIZE)  # above 1 on a GPU
        # Gathered keys and their mask grow with the context, so the chunk shrinks to bound their memory.
        gathered = 0 if self._spec.paged else state.num_computed_tokens
        for_context = min(max(chunk_ratio, _LONG_CONTEXT_WEIGHT), gathered / GATHERED_CHUNK_SIZE)
        return max(for_context, chunk_ratio if state.request.prompt_logprobs else 1)

    def _remaining_share(self, state: RequestState, lightest: RequestState | None, spent: Usage) -> float:
        """Returns what a request's client may still spend in this batch, beside the least served decoding request."""
        if lightest is None or state.client == lightest.client:
            return math.inf
        clients = state.client, lightest.client
        served, least = self._served.compare(*clients)
        return self._limits.client_share - spent.compare(*clients)[0] if served > least else math.inf

    def _record_service(self, rows: list[ScheduledRow]) -> None:
        served = []
        for row in rows:
            cost = _service_cost(len(row.tokens), row.num_computed_tokens) + len(row.logprob_targets)
            served.append((self._unfinished[row.key], cost + _BATCH_COST / len(rows)))
        self._served.decay(0.5 ** (sum(cost for _, cost in served) / (_HALF_LIFE * self._chunk_size)))
        by_client: dict[Client, float] = defaultdict(float)
        for state, cost in served:
            by_client[state.client] += cost
        for client, cost in by_client.items():
            self._served.add(client, cost)
        self._admission.age_waiting_request(served)

    def _try_add_row(self, state: RequestState, num_tokens: int, rows: _Rows) -> bool:
        """Adds the request's next tokens to `rows`, preempting others if needed. Returns False if there is no room."""
        if not self._admission.preempt_to_grow(state, num_tokens, rows):
            return False
        rows[state.key] = state.schedule_tokens(num_tokens)
        state.last_batch = self._batch_number
        return True

    def _service_order(self, state: RequestState) -> tuple[tuple[float, ...], int, int]:
        """Returns a sort key that puts first the least served client, then its smallest group, then the oldest."""
        return self._served.by_level(state.client), self._admission.group_size(state), state.key

    def _finish(self, state: RequestState) -> None:
        del self._unfinished[state.key]
        self._admission.remove(state)


def _service_cost(num_tokens: int, context: int) -> float:
    """Returns the cost of computing `num_tokens` after `context` cached ones, in prefilled tokens."""
    return num_tokens + context / _KEYS_PER_TOKEN
