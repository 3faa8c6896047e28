"""Decide which requests hold the KV cache's pages and the slots, and which wait. Imports no torch.

A request that finds no room preempts those of a client that holds clearly more, by the levels of `fairness`. One that
needs more than that waits, until `aging` lets it in. Within a client, the group with the fewest requests running is
admitted first, and that with the most is preempted first.
"""

from collections import Counter, deque
from collections.abc import Container, Sequence

from fullpipe.generation.aging import Aging
from fullpipe.generation.cache.pages import Pages
from fullpipe.generation.cache.size import CacheSize
from fullpipe.generation.fairness import Client, Usage, lightest
from fullpipe.generation.sequence import RequestState
from fullpipe.generation.turn import PAGE, Needs, pages_for

_CLEARLY_MORE = 1.25  # without this margin two clients would preempt each other in turn


class Admission:
    def __init__(self, cache: CacheSize, needs: Needs) -> None:
        self._needs, self._chunk = needs, cache.chunk
        sizes = zip(cache.pages(needs), needs.windows, strict=True)
        self.pools = [Pages(pages, thrifty=bool(window) and not cache.is_reserved) for pages, window in sizes]
        self.running: dict[int, RequestState] = {}  # by key
        self.preemptions = 0
        self.shared_tokens = 0  # that were found in the cache, and not prefilled
        self._waiting: dict[int, deque[RequestState]] = {}  # by group
        self._group_sizes: Counter[int] = Counter()  # counting only running requests
        self._slots = list(range(cache.slots))[::-1]
        self._aging: Aging | None = None

    def add(self, sequence: RequestState) -> None:
        self._waiting.setdefault(sequence.request.group, deque()).append(sequence)

    def remove(self, sequence: RequestState) -> None:
        if self._aging and self._aging.sequence is sequence:
            self._aging = None
        if sequence.key in self.running:
            self._stop(sequence)
        else:
            self._leave_queue(sequence)

    def group_size(self, sequence: RequestState) -> int:
        """How many requests of its group are running."""
        return self._group_sizes[sequence.request.group]

    def admit(self) -> None:
        """Start waiting requests, until the next in line finds no room."""
        aging = self._aging
        if aging and aging.sequence.key not in self.running and aging.take_try():
            self._try_to_start(aging.sequence)
        unread = Counter[int]()
        for sequence in self.running.values():
            unread[sequence.request.group] += sequence.unread * (sequence.unread > 1)
        while newcomer := self._next_to_admit(unread):
            if not self._try_to_start(newcomer):
                return
            unread[newcomer.request.group] += newcomer.unread

    def make_room_to_grow(self, sequence: RequestState, tokens: int, scheduled: Container[int]) -> bool:
        """Preempt requests whose keys are not `scheduled` until it has pages for more tokens. False if it must wait."""
        while sequence.key in self.running and not self._has_room(sequence.lacks(tokens)):
            unscheduled = [other for other in self.running.values() if other.key not in scheduled]
            outranked = [other for other in unscheduled if self._outranks(sequence, other)]
            victims = outranked or [other for other in unscheduled if not self._outranks(other, sequence)]
            victim = self._heaviest(victims, self._held_tokens())
            if victim is sequence:
                return False
            self._preempt(victim)
        return sequence.key in self.running

    def age(self, served: Sequence[tuple[RequestState, float]]) -> None:
        """Count a turn's service, as pairs of a request and its cost, towards the wait of the one that is aging."""
        if self._aging is None or self._aging.is_over:
            self._aging = self._next_to_age()
        if self._aging and self._aging.sequence.key not in self.running:
            for sequence, cost in served:
                self._aging.pass_over(sequence, cost)

    def _next_to_age(self) -> Aging | None:
        """The oldest waiting request of the clients that have none running."""
        active = {sequence.request.client for sequence in self.running.values()}
        heads = [queue[0] for queue in self._waiting.values() if queue[0].request.client not in active]
        return Aging(min(heads, key=lambda sequence: sequence.key), self._chunk) if heads else None

    def _outranks(self, first: RequestState, second: RequestState) -> bool:
        return self._aging is not None and self._aging.outranks(first, second)

    def _try_to_start(self, newcomer: RequestState) -> bool:
        if not self._make_room_to_start(newcomer):
            return False
        self._leave_queue(newcomer)
        self.running[newcomer.key], newcomer.slot = newcomer, self._slots.pop()
        self._group_sizes[newcomer.request.group] += 1
        self.shared_tokens += newcomer.skip_shared()
        return True

    def _next_to_admit(self, unread: Counter[int]) -> RequestState | None:
        """The next request of the client that would then hold least of what is scarce: slots, or else the cache."""
        heads = [queue[0] for group, queue in self._waiting.items() if unread[group] < self._chunk]
        firsts: dict[Client, RequestState] = {}
        for sequence in sorted(heads, key=lambda sequence: (self.group_size(sequence), sequence.key)):
            firsts.setdefault(sequence.request.client, sequence)
        # A request that was preempted in flight waits for its token, or it would draw that twice.
        clients = [client for client, sequence in firsts.items() if not sequence.drawing]
        if len(clients) < 2:
            return firsts[clients[0]] if clients else None
        slots, tokens = Usage() if self._slots else self._held_slots(), self._held_tokens()

        def would_hold(client: Client, level: int) -> tuple[float, float]:
            return slots.of(client)[level], tokens.of(client)[level] + len(firsts[client].tokens)

        return firsts[lightest(clients, would_hold)]

    def _make_room_to_start(self, newcomer: RequestState) -> bool:
        """Preempt heavier clients' requests until the newcomer has pages and a slot. False if it must wait."""
        while self.running:
            if not self._has_room(self._pages_wanted(newcomer)):
                held, wanted = self._held_tokens(), len(newcomer.tokens) + PAGE
            elif not self._slots:
                held, wanted = self._held_slots(), 1
            else:
                break
            victims = [sequence for sequence in self.running.values() if self._yields(sequence, newcomer, held, wanted)]
            if not victims:
                return False
            self._preempt(self._heaviest(victims, held))
        return True

    def _yields(self, sequence: RequestState, newcomer: RequestState, held: Usage, wanted: int) -> bool:
        if self._outranks(newcomer, sequence):
            return True
        if self._outranks(sequence, newcomer):
            return False
        if sequence.request.client == newcomer.request.client:
            return self.group_size(sequence) >= self.group_size(newcomer) + 2
        theirs, own = held.compare(sequence.request.client, newcomer.request.client)
        return theirs > _CLEARLY_MORE * (own + wanted)

    def _held_slots(self) -> Usage:
        return Usage(Counter(sequence.request.client for sequence in self.running.values()).items())

    def _held_tokens(self) -> Usage:
        """The cache that each client's running requests have or were promised. A repeated prompt counts once."""
        held, prompts = Counter[Client](), set[tuple[Client, int]]()
        for sequence in self.running.values():
            prompt = (sequence.request.client, sequence.salt)
            shares_prompt = prompt in prompts and not (self._needs.recurrent or sequence.request.scores_prompt)
            held[sequence.request.client] += PAGE + (sequence.answered if shares_prompt else len(sequence.tokens))
            prompts.add(prompt)
        return Usage(held.items())

    def _heaviest(self, requests: list[RequestState], held: Usage) -> RequestState:
        """The newest request of the largest group of the client that holds most."""
        return max(
            requests, key=lambda sequence: (held.of(sequence.request.client), self.group_size(sequence), sequence.key)
        )

    def _pages_wanted(self, newcomer: RequestState) -> list[int]:
        """Pages for all that is yet to be read, and for a page's worth of new tokens each."""
        shared, totals = list(newcomer.shared_pages()), [0] * len(self.pools)
        for sequence in (*self.running.values(), newcomer):
            lacking = sequence.lacks(min(sequence.unread + PAGE, sequence.request.longest - sequence.cached))
            for kind, (pages, window) in enumerate(zip(lacking, self._needs.windows, strict=True)):
                pages -= sum(found[kind] in self.pools[kind].users for found in shared) * (sequence is newcomer)
                totals[kind] += min(pages, pages_for(window + self._chunk) + 1) if window else pages
        return totals

    def _has_room(self, pages: Sequence[int]) -> bool:
        return all(wanted <= pool.free for wanted, pool in zip(pages, self.pools, strict=True))

    def _preempt(self, sequence: RequestState) -> None:
        """It will prefill its tokens again, as far as their pages have been forgotten by then."""
        self._stop(sequence)
        self.preemptions += 1
        self._waiting.setdefault(sequence.request.group, deque()).appendleft(sequence)

    def _leave_queue(self, sequence: RequestState) -> None:
        (queue := self._waiting[sequence.request.group]).remove(sequence)
        if not queue:
            del self._waiting[sequence.request.group]

    def _stop(self, sequence: RequestState) -> None:
        sequence.release()
        self._slots.append(self.running.pop(sequence.key).slot)
        self._group_sizes -= Counter([sequence.request.group])
