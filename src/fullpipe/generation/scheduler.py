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

from fullpipe.generation.admission import Admission
from fullpipe.generation.cache.size import CacheSize
from fullpipe.generation.fairness import Client, Usage
from fullpipe.generation.requests import Request, Token
from fullpipe.generation.sequence import RequestState
from fullpipe.generation.turn import CHUNK, GPU_CHUNK, MOST_PREFILLS, MOST_ROWS, PAGE, Drawn, Needs, Row, Turn

_LEAST_CHUNK = 2 * PAGE
_LONG_CONTEXT_WEIGHT = 2  # attention then takes most of a CPU's turn, so half a chunk is as efficient as a whole one
# Service is counted in prefilled tokens.
_TURN_COST = 32  # of reading the weights once
_KEYS_PER_TOKEN = 128  # attending to this many cached keys costs about as much as a token
_HALF_LIFE = 2  # after this many chunks of service, earlier service counts half


class Load(NamedTuple):
    cached_tokens: int = 0  # in pages that requests use
    running: int = 0
    preemptions: int = 0  # since the start
    shared_tokens: int = 0  # that were found in the cache, since the start


class TurnLimits(NamedTuple):
    """What bounds a turn's time, beside its chunk."""

    keys: float = math.inf  # cached tokens that its decoding rows attend to
    share: float = math.inf  # a client's cost of decoding, and again of prefilling, while a lighter one is decoding


class Scheduler:
    def __init__(self, in_flight: int, cache: CacheSize, needs: Needs, limits: TurnLimits) -> None:
        self._in_flight, self._budget, self._needs = in_flight, cache.tokens, needs
        self._limits, self._chunk = limits, cache.chunk
        self._admission = Admission(cache, needs)
        self._keys, self._turn_number = count(), 0
        self._open: dict[int, RequestState] = {}  # by key
        self._served = Usage()

    @property
    def awaits_masks(self) -> bool:
        return any(sequence.awaits_mask for sequence in self._admission.running.values())

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def load(self) -> Load:
        admission = self._admission
        cached_tokens = min(self._budget, PAGE * max((len(pool.users) for pool in admission.pools), default=0))
        return Load(cached_tokens, len(admission.running), admission.preemptions, admission.shared_tokens)

    def add(self, request: Request) -> None:
        sequence = RequestState(next(self._keys), request, self._needs, self._admission.pools)
        self._open[sequence.key] = sequence
        self._admission.add(sequence)

    def cancel(self, ids: Iterable[int]) -> None:
        if unwanted := set(ids):
            for sequence in [sequence for sequence in self._open.values() if sequence.request.id in unwanted]:
                self._end(sequence)

    def cancel_all(self) -> None:
        self.cancel([sequence.request.id for sequence in self._open.values()])

    def set_masks(self, masks: Iterable[tuple[int, bytes]]) -> None:
        if by_id := dict(masks):
            for sequence in self._open.values():
                sequence.mask = by_id.get(sequence.request.id, sequence.mask)

    def plan(self) -> Turn | None:
        """The next turn. None if all that could run waits for the turns in flight, or for masks."""
        self._admission.admit()
        ready = [sequence for sequence in self._admission.running.values() if not sequence.awaits_mask]
        favoured = self._without_heavier_clients(ready)
        rows = self._fill(favoured)
        if not rows and len(favoured) < len(ready) and not any(sequence.drawing for sequence in favoured):
            rows = self._fill(ready)  # the favoured ones found no pages
        for sequence in self._admission.running.values():  # only now, since this turn's rows still read those pages
            sequence.leave_windows()
        if not rows:
            return None
        self._charge(rows)
        return Turn(tuple(rows), tuple(pool.made for pool in self._admission.pools))

    def update(self, turn: Turn, drawn: Sequence[Drawn]) -> list[Token]:
        """Take in what the oldest turn in flight gave."""
        tokens = []
        for row, result in zip(turn.rows, drawn, strict=True):
            if (sequence := self._open.get(row.key)) and (token := sequence.accept(row, result)):
                tokens.append(token)
                if token.finish:
                    self._end(sequence)
        return tokens

    def _without_heavier_clients(self, ready: list[RequestState]) -> list[RequestState]:
        """Leave out clients that have been served more than one that awaits a first token, and would slow it down."""
        newcomer = min((sequence for sequence in ready if not sequence.answered), key=self._service_order, default=None)
        if newcomer is None:
            return ready
        client, cost = newcomer.request.client, min(len(newcomer.request.prompt), self._chunk)
        demand = Usage(
            (sequence.request.client, _cost(max(1, min(sequence.unread, self._chunk)), sequence.cached))
            for sequence in ready
        )

        def sits_out(other: Client) -> bool:
            served, own = self._served.compare(other, client)
            return served > own + cost and demand.compare(other, client)[0] > cost

        return [sequence for sequence in ready if not sits_out(sequence.request.client)]

    def _fill(self, ready: list[RequestState]) -> list[Row]:
        """Each of the turns in flight gets its part of the decoding rows, and of the tokens to prefill."""
        self._turn_number += 1
        prefilling = sorted((sequence for sequence in ready if sequence.unread > 1), key=self._service_order)
        most_rows = min(MOST_ROWS, math.ceil((len(ready) - len(prefilling)) / self._in_flight))
        unread = sum(sequence.unread for sequence in prefilling)
        budget = min(self._chunk, max(_LEAST_CHUNK, math.ceil(unread / self._in_flight)))
        lightest = min((sequence for sequence in ready if sequence.answered), key=self._service_order, default=None)
        rows = self._decode_rows([sequence for sequence in ready if sequence.unread == 1], most_rows, lightest)
        self._add_prefill_rows(rows, prefilling, budget, lightest)
        return list(rows.values())

    def _decode_rows(self, decoding: list[RequestState], most: int, lightest: RequestState | None) -> dict[int, Row]:
        rows: dict[int, Row] = {}
        keys, spent = 0, Usage()
        decoding.sort(key=lambda sequence: (*self._service_order(sequence)[:2], sequence.last_turn))
        for sequence in decoding:  # one that finds no page must not take another's place
            if len(rows) == most or keys >= self._limits.keys:
                break
            if self._share_left(sequence, lightest, spent) > 0 and self._schedule(sequence, 1, rows):
                keys += sequence.cached
                spent.add(sequence.request.client, _cost(1, sequence.cached))
        return dict(sorted(rows.items(), key=lambda item: item[1].cached))  # those of like length attend together

    def _add_prefill_rows(
        self, rows: dict[int, Row], prefilling: list[RequestState], budget: float, lightest: RequestState | None
    ) -> None:
        spent, most_rows = Usage(), len(rows) + MOST_PREFILLS
        for sequence in prefilling:
            share = self._share_left(sequence, lightest, spent)
            if budget >= 1 and share > 0 and sequence.key in self._admission.running and len(rows) < most_rows:
                self._admission.shared_tokens += sequence.skip_shared()
                weight = self._prefill_weight(sequence)
                tokens = self._next_chunk(sequence, math.ceil(min(budget / weight, share)))
                if self._schedule(sequence, tokens, rows):
                    budget -= tokens * weight
                    spent.add(sequence.request.client, tokens)

    def _prefill_weight(self, sequence: RequestState) -> float:
        """How much of the chunk each token takes. Scoring it, or a long context, takes more memory and time."""
        large = max(1, self._chunk / CHUNK)  # above 1 on a GPU
        for_context = min(max(large, _LONG_CONTEXT_WEIGHT), sequence.cached / GPU_CHUNK)
        return max(for_context, large if sequence.request.scores_prompt else 1)

    def _share_left(self, sequence: RequestState, lightest: RequestState | None, spent: Usage) -> float:
        """What the request's client may still take of this turn, beside the least served one that is decoding."""
        if lightest is None:
            return math.inf
        clients = sequence.request.client, lightest.request.client
        served, least = self._served.compare(*clients)
        return self._limits.share - spent.compare(*clients)[0] if served > least else math.inf

    def _charge(self, rows: list[Row]) -> None:
        costs = [_cost(len(row.tokens), row.cached) + len(row.targets) + _TURN_COST / len(rows) for row in rows]
        served = [(self._open[row.key], cost) for row, cost in zip(rows, costs, strict=True)]
        self._served.decay(0.5 ** (sum(costs) / (_HALF_LIFE * self._chunk)))
        for sequence, cost in served:
            self._served.add(sequence.request.client, cost)
        self._admission.age(served)

    def _next_chunk(self, sequence: RequestState, left: int) -> int:
        if self._needs.whole_prompts or sequence.unread <= left:
            return sequence.unread
        # A chunk ends with a page, since only there can the request skip pages that are already cached.
        return left - (sequence.cached + left) % PAGE if left >= PAGE else left

    def _schedule(self, sequence: RequestState, tokens: int, rows: dict[int, Row]) -> bool:
        """Add a row of so many tokens to the turn. False if there is no room for them."""
        if not self._admission.make_room_to_grow(sequence, tokens, rows):
            return False
        rows[sequence.key] = sequence.advance(tokens)
        sequence.last_turn = self._turn_number
        return True

    def _service_order(self, sequence: RequestState) -> tuple[tuple[float, ...], int, int]:
        """Lower comes first."""
        return self._served.of(sequence.request.client), self._admission.group_size(sequence), sequence.key

    def _end(self, sequence: RequestState) -> None:
        del self._open[sequence.key]
        self._admission.remove(sequence)


def _cost(tokens: int, cached: int) -> float:
    return tokens + cached / _KEYS_PER_TOKEN
