"""Admission and preemption: which requests are running and hold KV blocks, and which are waiting. Imports no torch.

A request that finds no room preempts those of a client that holds clearly more (see `fairness`). Within a client, the
group with the fewest running requests is admitted first, and that with the most is preempted first.
"""

from collections import Counter, deque
from collections.abc import Container, Sequence

from fullpipe.generation.fairness import Client, Usage, lightest_client
from fullpipe.generation.kv_cache.block_pool import BlockPool
from fullpipe.generation.kv_cache.size import KVCacheSize
from fullpipe.generation.request_state import RequestState
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, KVCacheSpec, blocks_for

_PREEMPTION_MARGIN = 1.25  # without this margin two clients would preempt each other in turn
_PATIENCE = 4  # a request is overdue once others have been served this many times the cost of its prefill
_QUANTUM = 64  # tokens that an overdue request gets to generate


class StarvationGuard:
    """The aging of one waiting request, which a stream of smaller ones would otherwise overtake for ever.

    The request ages by the service that later requests of other clients get. Once it is overdue it preempts them, and
    they cannot preempt it for `_QUANTUM` tokens. Service within its own address gives it no claim on other addresses.
    """

    def __init__(self, state: RequestState, chunk_size: int) -> None:
        self.state = state
        self._patience = _PATIENCE * (len(state.tokens) + chunk_size)
        self._next_attempt: float = self._patience
        self._output_goal = state.num_output_tokens + _QUANTUM
        self._service_missed = Usage()

    @property
    def is_done(self) -> bool:
        """Whether the request has generated the tokens that this guard guarantees it."""
        return self.state.num_output_tokens >= self._output_goal

    def record_service(self, other: RequestState, cost: float) -> None:
        """Ages the waiting request by the service that `other` just got."""
        if other.key > self.state.key and other.client != self.state.client:
            self._service_missed.add(other.client, cost)

    def claim_attempt(self) -> bool:
        """Returns whether the request may try to preempt others now. Attempts are spaced out, since one can fail."""
        if self._service_missed.total < self._next_attempt or self.state.awaits_token or self.state.awaits_mask:
            return False
        self._next_attempt = self._service_missed.total + self._patience
        return True

    def has_priority(self, first: RequestState, second: RequestState) -> bool:
        """Returns whether `first` is the guarded request, and is overdue with respect to the client of `second`."""
        if first is not self.state or second is first or first.awaits_mask:
            return False
        within_own_side, _ = self._service_missed.compare(first.client, second.client)
        return self._service_missed.total - within_own_side >= self._patience


class AdmissionControl:
    """The waiting and the running requests, with the KV blocks and slots that the running ones hold."""

    def __init__(self, cache: KVCacheSize, spec: KVCacheSpec) -> None:
        self._spec, self._chunk_size = spec, cache.chunk_size
        self.pools = [
            BlockPool(num_blocks, evicts_before_growing=bool(window) and not cache.is_preallocated)
            for num_blocks, window in zip(cache.num_blocks(spec), spec.windows, strict=True)
        ]
        self.running: dict[int, RequestState] = {}  # by key
        self.num_preemptions = 0
        self.prefix_hit_tokens = 0
        self._waiting: dict[int, deque[RequestState]] = {}  # by group
        self._group_sizes: Counter[int] = Counter()  # counting only running requests
        self._free_slots = list(range(cache.slots))[::-1]
        self._starving: StarvationGuard | None = None

    def add(self, state: RequestState) -> None:
        self._waiting.setdefault(state.group, deque()).append(state)

    def remove(self, state: RequestState) -> None:
        if self._starving and self._starving.state is state:
            self._starving = None
        if state.key in self.running:
            self._remove_running(state)
        else:
            self._remove_waiting(state)

    def group_size(self, state: RequestState) -> int:
        """Returns the number of running requests in this request's group."""
        return self._group_sizes[state.group]

    def admit(self) -> None:
        starving = self._starving
        if starving and starving.state.key not in self.running and starving.claim_attempt():
            self._try_admit(starving.state)
        prefill_backlog = Counter[int]()
        for state in self.running.values():
            if state.num_uncomputed_tokens > 1:
                prefill_backlog[state.group] += state.num_uncomputed_tokens
        while (candidate := self._next_to_admit(prefill_backlog)) and self._try_admit(candidate):
            prefill_backlog[candidate.group] += candidate.num_uncomputed_tokens

    def preempt_to_grow(self, state: RequestState, num_tokens: int, scheduled: Container[int]) -> bool:
        """Preempts requests not in `scheduled` until `state` has blocks for more tokens. False means it must wait."""
        if not state.needs_blocks(num_tokens):
            return state.key in self.running
        while state.key in self.running and not self._has_free_blocks(state.num_missing_blocks(num_tokens)):
            unscheduled = [other for other in self.running.values() if other.key not in scheduled]
            outranked = [other for other in unscheduled if self._has_priority(state, other)]
            victims = outranked or [other for other in unscheduled if not self._has_priority(other, state)]
            victim = self._pick_victim(victims, self._tokens_by_client())
            if victim is state:
                return False
            self._preempt(victim)
        return state.key in self.running

    def age_waiting_request(self, served: Sequence[tuple[RequestState, float]]) -> None:
        """Ages the request that is guarded from starvation by a batch's service, given as (request, cost) pairs."""
        if self._starving is None or self._starving.is_done:
            # The next to be guarded is the oldest waiting request of the clients that have none running.
            active = {state.client for state in self.running.values()}
            heads = [queue[0] for queue in self._waiting.values() if queue[0].client not in active]
            oldest = min(heads, key=lambda state: state.key, default=None)
            self._starving = StarvationGuard(oldest, self._chunk_size) if oldest else None
        if self._starving and self._starving.state.key not in self.running:
            for state, cost in served:
                self._starving.record_service(state, cost)

    def _has_priority(self, first: RequestState, second: RequestState) -> bool:
        """Returns whether `first` has starved for so long that it may preempt `second`."""
        return self._starving is not None and self._starving.has_priority(first, second)

    def _try_admit(self, candidate: RequestState) -> bool:
        """Moves a waiting request to `running`, preempting others if that is fair. Returns False if it must wait."""
        if not self._preempt_to_admit(candidate):
            return False
        self._remove_waiting(candidate)
        self.running[candidate.key] = candidate
        candidate.slot = self._free_slots.pop()
        self._group_sizes[candidate.group] += 1
        self.prefix_hit_tokens += candidate.reuse_cached_prefix()
        return True

    def _next_to_admit(self, prefill_backlog: Counter[int]) -> RequestState | None:
        """Returns the next request of the client that would then hold the fewest slots, if scarce, or else tokens."""
        heads = [queue[0] for group, queue in self._waiting.items() if prefill_backlog[group] < self._chunk_size]
        next_of: dict[Client, RequestState] = {}
        for state in sorted(heads, key=lambda state: (self.group_size(state), state.key)):
            next_of.setdefault(state.client, state)
        # A request that was preempted in flight waits for its token, or that would be sampled twice.
        clients = [client for client, state in next_of.items() if not state.awaits_token]
        if len(clients) < 2:
            return next_of[clients[0]] if clients else None
        slots = Usage() if self._free_slots else self._slots_by_client()
        tokens = self._tokens_by_client()

        def would_hold(client: Client, level: int) -> tuple[float, float]:
            return slots.by_level(client)[level], tokens.by_level(client)[level] + len(next_of[client].tokens)

        return next_of[lightest_client(clients, would_hold)]

    def _preempt_to_admit(self, candidate: RequestState) -> bool:
        """Preempts heavier clients' requests until `candidate` has blocks and a slot. False means it must wait."""
        while self.running:
            if not self._has_free_blocks(self._blocks_needed_to_admit(candidate)):
                held, wanted = self._tokens_by_client(), len(candidate.tokens) + BLOCK_SIZE
            elif not self._free_slots:
                held, wanted = self._slots_by_client(), 1
            else:
                break
            victims = [state for state in self.running.values() if self._may_preempt(candidate, state, held, wanted)]
            if not victims:
                return False
            self._preempt(self._pick_victim(victims, held))
        return True

    def _may_preempt(self, candidate: RequestState, victim: RequestState, held: Usage, wanted: int) -> bool:
        """Returns whether it is fair to preempt `victim`, so that `candidate` gets `wanted` of what clients hold."""
        if self._has_priority(candidate, victim):
            return True
        if self._has_priority(victim, candidate):
            return False
        if victim.client == candidate.client:
            return self.group_size(victim) >= self.group_size(candidate) + 2
        victim_holds, candidate_holds = held.compare(victim.client, candidate.client)
        return victim_holds > _PREEMPTION_MARGIN * (candidate_holds + wanted)

    def _slots_by_client(self) -> Usage:
        return Usage(Counter(state.client for state in self.running.values()).items())

    def _tokens_by_client(self) -> Usage:
        """Returns the KV cache that each client's running requests hold or will need. A shared prompt counts once."""
        held, seen = Counter[Client](), set[tuple[Client, int]]()
        for state in self.running.values():
            prompt = (state.client, state.prompt_hash)
            is_shared = prompt in seen and not (self._spec.recurrent or state.request.prompt_logprobs)
            held[state.client] += BLOCK_SIZE + (state.num_output_tokens if is_shared else len(state.tokens))
            seen.add(prompt)
        return Usage(held.items())

    def _pick_victim(self, states: list[RequestState], held: Usage) -> RequestState:
        """Returns the request to preempt: the newest of the largest group of the client that holds most."""
        return max(states, key=lambda state: (held.by_level(state.client), self.group_size(state), state.key))

    def _blocks_needed_to_admit(self, candidate: RequestState) -> list[int]:
        """Returns, by cache group, the blocks for all pending prefills and for a block of new tokens per request."""
        hits, totals = list(candidate.cached_prefix_blocks()), [0] * len(self.pools)
        for state in (*self.running.values(), candidate):
            ahead = min(state.num_uncomputed_tokens + BLOCK_SIZE, state.request.max_length - state.num_computed_tokens)
            for group, count in enumerate(state.num_missing_blocks(ahead)):
                if state is candidate:
                    count -= sum(blocks[group] in self.pools[group].ref_counts for blocks in hits)
                window = self._spec.windows[group]
                totals[group] += min(count, blocks_for(window + self._chunk_size) + 1) if window else count
        return totals

    def _has_free_blocks(self, num_blocks: Sequence[int]) -> bool:
        return all(wanted <= pool.num_free for wanted, pool in zip(num_blocks, self.pools, strict=True))

    def _preempt(self, state: RequestState) -> None:
        """Moves a running request to the front of its waiting queue. It later recomputes what has been evicted."""
        self._remove_running(state)
        self.num_preemptions += 1
        self._waiting.setdefault(state.group, deque()).appendleft(state)

    def _remove_waiting(self, state: RequestState) -> None:
        self._waiting[state.group].remove(state)
        if not self._waiting[state.group]:
            del self._waiting[state.group]

    def _remove_running(self, state: RequestState) -> None:
        state.free_blocks()
        self._free_slots.append(self.running.pop(state.key).slot)
        self._group_sizes -= Counter([state.group])
