"""Decide which requests hold the KV cache's pages and the slots, and which wait. Imports no torch.

A request that finds no room preempts those of a client that holds clearly more, by the levels of `fairness`. One that
needs more than that waits, until `aging` lets it in. Within a client, the group with the fewest requests running is
admitted first, and that with the most is preempted first.
"""

from collections import Counter, deque
from collections.abc import Container, Sequence

from fullpipe.generation.aging import StarvationGuard
from fullpipe.generation.fairness import Client, Usage, lightest_client
from fullpipe.generation.kv_cache.block_pool import BlockPool
from fullpipe.generation.kv_cache.size import KVCacheSize
from fullpipe.generation.request_state import RequestState
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, KVCacheSpec, blocks_for

_PREEMPTION_MARGIN = 1.25  # without this margin two clients would preempt each other in turn


class AdmissionControl:
    def __init__(self, cache: KVCacheSize, needs: KVCacheSpec) -> None:
        self._spec, self._chunk_size = needs, cache.chunk_size
        sizes = zip(cache.num_blocks(needs), needs.windows, strict=True)
        self.pools = [BlockPool(pages, thrifty=bool(window) and not cache.is_preallocated) for pages, window in sizes]
        self.running: dict[int, RequestState] = {}  # by key
        self.num_preemptions = 0
        self.prefix_hit_tokens = 0  # that were found in the cache, and not prefilled
        self._waiting: dict[int, deque[RequestState]] = {}  # by group
        self._group_sizes: Counter[int] = Counter()  # counting only running requests
        self._free_slots = list(range(cache.slots))[::-1]
        self._starving: StarvationGuard | None = None

    def add(self, sequence: RequestState) -> None:
        self._waiting.setdefault(sequence.request.group, deque()).append(sequence)

    def remove(self, sequence: RequestState) -> None:
        if self._starving and self._starving.state is sequence:
            self._starving = None
        if sequence.key in self.running:
            self._remove_running(sequence)
        else:
            self._remove_waiting(sequence)

    def group_size(self, sequence: RequestState) -> int:
        """How many requests of its group are running."""
        return self._group_sizes[sequence.request.group]

    def admit(self) -> None:
        """Start waiting requests, until the next in line finds no room."""
        aging = self._starving
        if aging and aging.state.key not in self.running and aging.claim_attempt():
            self._try_admit(aging.state)
        unread = Counter[int]()
        for sequence in self.running.values():
            unread[sequence.request.group] += sequence.num_uncomputed_tokens * (sequence.num_uncomputed_tokens > 1)
        while newcomer := self._next_to_admit(unread):
            if not self._try_admit(newcomer):
                return
            unread[newcomer.request.group] += newcomer.num_uncomputed_tokens

    def preempt_to_grow(self, sequence: RequestState, tokens: int, scheduled: Container[int]) -> bool:
        """Preempt requests whose keys are not `scheduled` until it has pages for more tokens. False if it must wait."""
        while sequence.key in self.running and not self._has_free_blocks(sequence.num_missing_blocks(tokens)):
            unscheduled = [other for other in self.running.values() if other.key not in scheduled]
            outranked = [other for other in unscheduled if self._outranks(sequence, other)]
            victims = outranked or [other for other in unscheduled if not self._outranks(other, sequence)]
            victim = self._pick_victim(victims, self._tokens_by_client())
            if victim is sequence:
                return False
            self._preempt(victim)
        return sequence.key in self.running

    def age_waiting_request(self, served: Sequence[tuple[RequestState, float]]) -> None:
        """Count a turn's service, as pairs of a request and its cost, towards the wait of the one that is aging."""
        if self._starving is None or self._starving.is_done:
            self._starving = self._next_starvation_guard()
        if self._starving and self._starving.state.key not in self.running:
            for sequence, cost in served:
                self._starving.record_service(sequence, cost)

    def _next_starvation_guard(self) -> StarvationGuard | None:
        """The oldest waiting request of the clients that have none running."""
        active = {sequence.request.client for sequence in self.running.values()}
        heads = [queue[0] for queue in self._waiting.values() if queue[0].request.client not in active]
        return StarvationGuard(min(heads, key=lambda sequence: sequence.key), self._chunk_size) if heads else None

    def _outranks(self, first: RequestState, second: RequestState) -> bool:
        return self._starving is not None and self._starving.has_priority(first, second)

    def _try_admit(self, newcomer: RequestState) -> bool:
        if not self._preempt_to_admit(newcomer):
            return False
        self._remove_waiting(newcomer)
        self.running[newcomer.key], newcomer.slot = newcomer, self._free_slots.pop()
        self._group_sizes[newcomer.request.group] += 1
        self.prefix_hit_tokens += newcomer.reuse_cached_prefix()
        return True

    def _next_to_admit(self, unread: Counter[int]) -> RequestState | None:
        """The next request of the client that would then hold least of what is scarce: slots, or else the cache."""
        heads = [queue[0] for group, queue in self._waiting.items() if unread[group] < self._chunk_size]
        firsts: dict[Client, RequestState] = {}
        for sequence in sorted(heads, key=lambda sequence: (self.group_size(sequence), sequence.key)):
            firsts.setdefault(sequence.request.client, sequence)
        # A request that was preempted in flight waits for its token, or it would draw that twice.
        clients = [client for client, sequence in firsts.items() if not sequence.awaits_token]
        if len(clients) < 2:
            return firsts[clients[0]] if clients else None
        slots, tokens = Usage() if self._free_slots else self._slots_by_client(), self._tokens_by_client()

        def would_hold(client: Client, level: int) -> tuple[float, float]:
            return slots.by_level(client)[level], tokens.by_level(client)[level] + len(firsts[client].tokens)

        return firsts[lightest_client(clients, would_hold)]

    def _preempt_to_admit(self, newcomer: RequestState) -> bool:
        """Preempt heavier clients' requests until the newcomer has pages and a slot. False if it must wait."""
        while self.running:
            if not self._has_free_blocks(self._blocks_needed_to_admit(newcomer)):
                held, wanted = self._tokens_by_client(), len(newcomer.tokens) + BLOCK_SIZE
            elif not self._free_slots:
                held, wanted = self._slots_by_client(), 1
            else:
                break
            victims = [
                sequence for sequence in self.running.values() if self._may_preempt(sequence, newcomer, held, wanted)
            ]
            if not victims:
                return False
            self._preempt(self._pick_victim(victims, held))
        return True

    def _may_preempt(self, sequence: RequestState, newcomer: RequestState, held: Usage, wanted: int) -> bool:
        if self._outranks(newcomer, sequence):
            return True
        if self._outranks(sequence, newcomer):
            return False
        if sequence.request.client == newcomer.request.client:
            return self.group_size(sequence) >= self.group_size(newcomer) + 2
        theirs, own = held.compare(sequence.request.client, newcomer.request.client)
        return theirs > _PREEMPTION_MARGIN * (own + wanted)

    def _slots_by_client(self) -> Usage:
        return Usage(Counter(sequence.request.client for sequence in self.running.values()).items())

    def _tokens_by_client(self) -> Usage:
        """The cache that each client's running requests have or were promised. A repeated prompt counts once."""
        held, prompts = Counter[Client](), set[tuple[Client, int]]()
        for sequence in self.running.values():
            prompt = (sequence.request.client, sequence.prompt_hash)
            shares_prompt = prompt in prompts and not (self._spec.recurrent or sequence.request.prompt_logprobs)
            held[sequence.request.client] += BLOCK_SIZE + (
                sequence.num_output_tokens if shares_prompt else len(sequence.tokens)
            )
            prompts.add(prompt)
        return Usage(held.items())

    def _pick_victim(self, requests: list[RequestState], held: Usage) -> RequestState:
        """The newest request of the largest group of the client that holds most."""
        return max(
            requests,
            key=lambda sequence: (held.by_level(sequence.request.client), self.group_size(sequence), sequence.key),
        )

    def _blocks_needed_to_admit(self, newcomer: RequestState) -> list[int]:
        """Pages for all that is yet to be read, and for a page's worth of new tokens each."""
        shared, totals = list(newcomer.cached_prefix_blocks()), [0] * len(self.pools)
        for sequence in (*self.running.values(), newcomer):
            lacking = sequence.num_missing_blocks(
                min(
                    sequence.num_uncomputed_tokens + BLOCK_SIZE,
                    sequence.request.max_length - sequence.num_computed_tokens,
                )
            )
            for kind, (pages, window) in enumerate(zip(lacking, self._spec.windows, strict=True)):
                pages -= sum(found[kind] in self.pools[kind].ref_counts for found in shared) * (sequence is newcomer)
                totals[kind] += min(pages, blocks_for(window + self._chunk_size) + 1) if window else pages
        return totals

    def _has_free_blocks(self, pages: Sequence[int]) -> bool:
        return all(wanted <= pool.num_free for wanted, pool in zip(pages, self.pools, strict=True))

    def _preempt(self, sequence: RequestState) -> None:
        """It will prefill its tokens again, as far as their pages have been forgotten by then."""
        self._remove_running(sequence)
        self.num_preemptions += 1
        self._waiting.setdefault(sequence.request.group, deque()).appendleft(sequence)

    def _remove_waiting(self, sequence: RequestState) -> None:
        (queue := self._waiting[sequence.request.group]).remove(sequence)
        if not queue:
            del self._waiting[sequence.request.group]

    def _remove_running(self, sequence: RequestState) -> None:
        sequence.free_blocks()
        self._free_slots.append(self.running.pop(sequence.key).slot)
        self._group_sizes -= Counter([sequence.request.group])
