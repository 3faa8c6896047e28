"""Decide which requests run when, within the cache's pages. Holds no tensors and imports no torch.

A turn makes one token for some of the requests that have read their prompts, and reads up to `chunk` tokens of prompts.
Any request may be in any turn. Each stage takes the turns in order, so a page that is freed can be given away at once.

Clients share four things, each by the levels of `fairness`:

- The KV cache and the slots. A request that finds no room preempts those of a client that holds clearly more.
  One that needs more than that waits, until `aging` lets it in.
- Each turn's rows and prefill tokens, which go first to the client that has lately been served least.
- A turn's time. While a client decodes, those that have been served more get only a small share of each turn.
- The wait for a first token. While that client prefills, heavier ones sit out, so its turns are as short as if it
  were alone. That counts as service, so they lose no more than half of the time.

Within a client, the group with the fewest requests running is served first, and that with the most is preempted first.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from fullpipe.generation.aging import Aging
from fullpipe.generation.cache.pages import Pages
from fullpipe.generation.cache.size import CacheSize
from fullpipe.generation.fairness import Client, Usage, lightest
from fullpipe.generation.requests import Request, Token
from fullpipe.generation.sequence import Progress
from fullpipe.generation.turn import (
    CHUNK,
    GPU_CHUNK,
    MOST_PREFILLS,
    MOST_ROWS,
    PAGE,
    Drawn,
    Needs,
    Row,
    Turn,
    pages_for,
)

_LEAST_CHUNK = 2 * PAGE
_CLEARLY_MORE = 1.25  # without this margin two clients would preempt each other in turn
# Service is counted in prefilled tokens.
_TURN_COST = 32  # of reading the weights once
_KEYS_PER_TOKEN = 128  # attending to this many cached keys costs about as much as a token
_HALF_LIFE = 2  # after this many chunks of service, earlier service counts half


class Load(NamedTuple):
    cached_tokens: int = 0  # in pages that requests use
    running: int = 0
    put_back: int = 0  # so far, as is the next
    shared_tokens: int = 0


class TurnLimits(NamedTuple):
    """What bounds a turn's time, beside its chunk."""

    keys: float = math.inf  # cached tokens that its decoding rows attend to
    share: float = math.inf  # a client's cost of decoding, and again of prefilling, while a lighter one is decoding


class Scheduler:
    def __init__(self, in_flight: int, cache: CacheSize, needs: Needs, limits: TurnLimits) -> None:
        self._in_flight, self._budget, self._needs = in_flight, cache.tokens, needs
        self._limits, self._chunk = limits, cache.chunk
        sizes = zip(cache.pages(needs), needs.windows, strict=True)
        self._pools = [Pages(pages, thrifty=bool(window) and not cache.is_reserved) for pages, window in sizes]
        self._slots = list(range(cache.slots))[::-1]
        self._keys, self._turns = count(), count(1)
        self._open: dict[int, Progress] = {}  # by key
        self._waiting: dict[int, deque[Progress]] = {}  # by group
        self._running: dict[int, Progress] = {}
        self._sizes: Counter[int] = Counter()  # the running ones of each group
        self._served = Usage()
        self._aging: Aging | None = None
        self._put_back = self._shared = 0

    @property
    def awaits_masks(self) -> bool:
        return any(one.awaits_mask for one in self._running.values())

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def load(self) -> Load:
        pages = max((len(pool.users) for pool in self._pools), default=0)
        return Load(min(self._budget, pages * PAGE), len(self._running), self._put_back, self._shared)

    def add(self, request: Request) -> None:
        one = Progress(next(self._keys), request, self._needs, self._pools)
        self._open[one.key] = one
        self._waiting.setdefault(request.group, deque()).append(one)

    def cancel(self, ids: Iterable[int]) -> None:
        if unwanted := set(ids):
            for one in [one for one in self._open.values() if one.request.id in unwanted]:
                self._end(one)

    def cancel_all(self) -> None:
        self.cancel([one.request.id for one in self._open.values()])

    def set_masks(self, masks: Iterable[tuple[int, bytes]]) -> None:
        if by_id := dict(masks):
            for one in self._open.values():
                one.mask = by_id.get(one.request.id, one.mask)

    def plan(self) -> Turn | None:
        """The next turn. None if all that could run waits for the turns in flight, or for masks."""
        self._admit()
        ready = [one for one in self._running.values() if not one.awaits_mask]
        favoured = self._without_heavier_clients(ready)
        rows = self._fill(favoured)
        if not rows and len(favoured) < len(ready) and not any(one.drawing for one in favoured):
            rows = self._fill(ready)  # the favoured ones found no pages
        for one in self._running.values():  # only now, since this turn's rows still read those pages
            one.leave_windows()
        if not rows:
            return None
        self._charge(rows)
        return Turn(tuple(rows), tuple(pool.made for pool in self._pools))

    def update(self, turn: Turn, drawn: Sequence[Drawn]) -> list[Token]:
        """Take in what the oldest turn in flight gave."""
        tokens = []
        for row, result in zip(turn.rows, drawn, strict=True):
            if (one := self._open.get(row.key)) and (token := one.accept(row, result)):
                tokens.append(token)
                if token.finish:
                    self._end(one)
        return tokens

    def _without_heavier_clients(self, ready: list[Progress]) -> list[Progress]:
        """Leave out clients that have been served more than one that awaits a first token, and would slow it down."""
        newcomer = min((one for one in ready if not one.answered), key=self._service_order, default=None)
        if newcomer is None:
            return ready
        client, cost = newcomer.request.client, min(len(newcomer.request.prompt), self._chunk)
        demand = Usage((one.request.client, _cost(max(1, min(one.unread, self._chunk)), one.cached)) for one in ready)

        def sits_out(other: Client) -> bool:
            served, own = self._served.compare(other, client)
            return served > own + cost and demand.compare(other, client)[0] > cost

        return [one for one in ready if not sits_out(one.request.client)]

    def _fill(self, ready: list[Progress]) -> list[Row]:
        number = next(self._turns)
        decoding = [one for one in ready if one.unread == 1]
        decoding.sort(key=lambda one: (self._served.of(one.request.client), self._size(one), one.last_turn))
        prefilling = sorted((one for one in ready if one.unread > 1), key=self._service_order)
        # Each of the turns in flight gets its part of the rows, and of the prompts' tokens.
        rows_each = min(MOST_ROWS, -(-(len(ready) - len(prefilling)) // self._in_flight))
        budget = min(self._chunk, max(_LEAST_CHUNK, -(-sum(one.unread for one in prefilling) // self._in_flight)))
        lightest = min((one for one in ready if one.answered), key=self._service_order, default=None)
        rows: dict[int, Row] = {}
        keys, spent = 0, Usage()
        for one in decoding:  # one that finds no page must not take another's place
            if len(rows) == rows_each or keys >= self._limits.keys:
                break
            if self._share_left(one, lightest, spent) > 0 and self._read(one, 1, rows, number):
                keys += one.cached
                spent.add(one.request.client, _cost(1, one.cached))
        rows = dict(sorted(rows.items(), key=lambda item: item[1].cached))  # those of like length attend together
        left, spent, most_rows = float(budget), Usage(), len(rows) + MOST_PREFILLS
        for one in prefilling:
            share = self._share_left(one, lightest, spent)
            if left >= 1 and share > 0 and one.key in self._running and len(rows) < most_rows:
                self._shared += one.skip_shared()
                weight = self._prefill_weight(one)
                tokens = self._read(one, self._next_chunk(one, math.ceil(min(left / weight, share))), rows, number)
                left -= tokens * weight
                spent.add(one.request.client, tokens)
        return list(rows.values())

    def _prefill_weight(self, one: Progress) -> float:
        """How much of a GPU's large chunk each token takes. Scoring it or a long context takes more memory."""
        most = max(1, self._chunk / CHUNK)
        return most if one.request.scores_prompt else min(most, max(1, one.cached / GPU_CHUNK))

    def _share_left(self, one: Progress, lightest: Progress | None, spent: Usage) -> float:
        """What the request's client may still take of this turn, beside the least served one that is decoding."""
        if lightest is None:
            return math.inf
        clients = one.request.client, lightest.request.client
        served, least = self._served.compare(*clients)
        return self._limits.share - spent.compare(*clients)[0] if served > least else math.inf

    def _charge(self, rows: list[Row]) -> None:
        costs = [_cost(len(row.tokens), row.cached) + len(row.targets) + _TURN_COST / len(rows) for row in rows]
        self._served.decay(0.5 ** (sum(costs) / (_HALF_LIFE * self._chunk)))
        if self._aging is None or self._aging.is_over:
            self._aging = self._next_to_age()
        for row, cost in zip(rows, costs, strict=True):
            self._served.add(self._open[row.key].request.client, cost)
            if self._aging and self._aging.sequence.key not in self._running:
                self._aging.pass_over(self._open[row.key], cost)

    def _next_to_age(self) -> Aging | None:
        """The oldest waiting request of the clients that have none running."""
        served = {one.request.client for one in self._running.values()}
        heads = [queue[0] for queue in self._waiting.values() if queue[0].request.client not in served]
        return Aging(min(heads, key=lambda one: one.key), self._chunk) if heads else None

    def _outranks(self, first: Progress, second: Progress) -> bool:
        return self._aging is not None and self._aging.outranks(first, second)

    def _next_chunk(self, one: Progress, left: int) -> int:
        if self._needs.whole_prompts or one.unread <= left:
            return one.unread
        return left - (one.cached + left) % PAGE if left >= PAGE else left  # at a page's end it can skip shared ones

    def _read(self, one: Progress, tokens: int, rows: dict[int, Row], number: int) -> int:
        """How many tokens it gets to read, after preempting others if need be."""
        while one.key in self._running and not self._has_room(one.lacks(tokens)):
            unscheduled = [other for other in self._running.values() if other.key not in rows]
            outranked = [other for other in unscheduled if self._outranks(one, other)]
            victims = outranked or [other for other in unscheduled if not self._outranks(other, one)]
            victim = self._heaviest(victims, self._held_tokens())
            if victim is one:
                return 0
            self._preempt(victim)
        if one.key not in self._running:
            return 0
        rows[one.key], one.last_turn = one.advance(tokens), number
        return tokens

    def _admit(self) -> None:
        aging = self._aging
        if aging and aging.sequence.key not in self._running and aging.take_try():
            self._try_to_start(aging.sequence)
        unread = Counter[int]()
        for one in self._running.values():
            unread[one.request.group] += one.unread * (one.unread > 1)
        while newcomer := self._next_to_admit(unread):
            if not self._try_to_start(newcomer):
                return
            unread[newcomer.request.group] += newcomer.unread

    def _try_to_start(self, newcomer: Progress) -> bool:
        if not self._make_room(newcomer):
            return False
        self._leave_queue(newcomer)
        self._running[newcomer.key], newcomer.slot = newcomer, self._slots.pop()
        self._sizes[newcomer.request.group] += 1
        self._shared += newcomer.skip_shared()
        return True

    def _next_to_admit(self, unread: Counter[int]) -> Progress | None:
        """The next request of the client that would then hold least of what is scarce: slots, or else the cache."""
        heads = [queue[0] for group, queue in self._waiting.items() if unread[group] < self._chunk]
        firsts: dict[Client, Progress] = {}
        for one in sorted(heads, key=lambda one: (self._size(one), one.key)):
            firsts.setdefault(one.request.client, one)
        # A request that was preempted in flight waits for its token, or it would draw that twice.
        clients = [client for client, one in firsts.items() if not one.drawing]
        if len(clients) < 2:
            return firsts[clients[0]] if clients else None
        slots, tokens = Usage() if self._slots else self._held_slots(), self._held_tokens()

        def would_hold(client: Client, level: int) -> tuple[float, float]:
            return slots.of(client)[level], tokens.of(client)[level] + len(firsts[client].tokens)

        return firsts[lightest(clients, would_hold)]

    def _make_room(self, newcomer: Progress) -> bool:
        """Preempt heavier clients' requests until the newcomer has pages and a slot. False if it must wait."""
        while self._running:
            if not self._has_room(self._wanted(newcomer)):
                held, wanted = self._held_tokens(), len(newcomer.tokens) + PAGE
            elif not self._slots:
                held, wanted = self._held_slots(), 1
            else:
                break
            victims = [one for one in self._running.values() if self._yields(one, newcomer, held, wanted)]
            if not victims:
                return False
            self._preempt(self._heaviest(victims, held))
        return True

    def _yields(self, one: Progress, newcomer: Progress, held: Usage, wanted: int) -> bool:
        if self._outranks(newcomer, one):
            return True
        if self._outranks(one, newcomer):
            return False
        if one.request.client == newcomer.request.client:
            return self._size(one) >= self._size(newcomer) + 2
        theirs, own = held.compare(one.request.client, newcomer.request.client)
        return theirs > _CLEARLY_MORE * (own + wanted)

    def _held_slots(self) -> Usage:
        return Usage(Counter(one.request.client for one in self._running.values()).items())

    def _held_tokens(self) -> Usage:
        """The cache that each client's running requests have or were promised. A repeated prompt counts once."""
        held, prompts = Counter[Client](), set[tuple[Client, int]]()
        for one in self._running.values():
            prompt = (one.request.client, one.salt)
            shares_prompt = prompt in prompts and not (self._needs.recurrent or one.request.scores_prompt)
            held[one.request.client] += PAGE + (one.answered if shares_prompt else len(one.tokens))
            prompts.add(prompt)
        return Usage(held.items())

    def _heaviest(self, requests: list[Progress], held: Usage) -> Progress:
        """The newest request of the largest group of the client that holds most."""
        return max(requests, key=lambda one: (held.of(one.request.client), self._size(one), one.key))

    def _wanted(self, newcomer: Progress) -> list[int]:
        """Pages for all that is yet to be read, and for a page's worth of new tokens each."""
        shared, totals = list(newcomer.shared_pages()), [0] * len(self._pools)
        for one in (*self._running.values(), newcomer):
            lacking = one.lacks(min(one.unread + PAGE, one.request.longest - one.cached))
            for kind, (pages, window) in enumerate(zip(lacking, self._needs.windows, strict=True)):
                pages -= sum(found[kind] in self._pools[kind].users for found in shared) * (one is newcomer)
                totals[kind] += min(pages, pages_for(window + self._chunk) + 1) if window else pages
        return totals

    def _has_room(self, pages: Sequence[int]) -> bool:
        return all(wanted <= pool.free for wanted, pool in zip(pages, self._pools, strict=True))

    def _size(self, one: Progress) -> int:
        return self._sizes[one.request.group]

    def _service_order(self, one: Progress) -> tuple[tuple[float, ...], int, int]:
        """Lower comes first."""
        return self._served.of(one.request.client), self._size(one), one.key

    def _preempt(self, one: Progress) -> None:
        """It will read its tokens again, as far as their pages have been forgotten by then."""
        self._stop(one)
        self._put_back += 1
        self._waiting.setdefault(one.request.group, deque()).appendleft(one)

    def _leave_queue(self, one: Progress) -> None:
        (queue := self._waiting[one.request.group]).remove(one)
        if not queue:
            del self._waiting[one.request.group]

    def _stop(self, one: Progress) -> None:
        one.release()
        self._slots.append(self._running.pop(one.key).slot)
        self._sizes -= Counter([one.request.group])

    def _end(self, one: Progress) -> None:
        del self._open[one.key]
        if self._aging and self._aging.sequence is one:
            self._aging = None
        if one.key in self._running:
            self._stop(one)
        else:
            self._leave_queue(one)


def _cost(tokens: int, cached: int) -> float:
    return tokens + cached / _KEYS_PER_TOKEN
