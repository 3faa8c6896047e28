"""Keep several turns going round the stages.

    leader      plan A [ A ] plan B [ B ] tokens of A, plan A [ A ] tokens of B, plan B [ B ]
    last stage               [ A ] draw          [ B ] draw                [ A ] draw

The replica's first rank leads: it runs the scheduler and sends each turn to the others, without waiting for them. It
needs a turn's tokens only when as many others have started as are to be in flight, so nothing stops all ranks.
"""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any

from fullpipe.errors import FullpipeError, check_count
from fullpipe.generation.cache.profile import measure_budget, reserved_store
from fullpipe.generation.cache.size import CACHE_TOKENS, CacheSize, default_chunk, most_slots, pages_needed
from fullpipe.generation.cache.store import Store
from fullpipe.generation.channel import Channel, Sending, finish
from fullpipe.generation.host import Host
from fullpipe.generation.program import Route, verified_route
from fullpipe.generation.requests import Limits, Request, Source, Token
from fullpipe.generation.scheduler import Load, Scheduler, TurnLimits
from fullpipe.generation.turn import Drawn, Turn, pages_for
from fullpipe.generation.worker import Worker
from fullpipe.launch import watchdog
from fullpipe.limits import MAX_IN_FLIGHT

_NAP = 0.02  # the least time between two idle polls
_CPU_SHARE, _GPU_SHARE = 32, 512  # about as many tokens as take the same time as reading the weights
_IDLE, _CLOSED = "idle", "closed"


class Decoder:
    """All ranks build it and call `run` together. `chunk` is how many tokens of prompts a turn reads."""

    def __init__(
        self, host: Host, microbatches: int | None = None, cache_tokens: int | None = None, chunk: int | None = None
    ) -> None:
        mesh, model, on_gpu = host.mesh, host.model, host.mesh.device.type == "cuda"
        tokens = CACHE_TOKENS if cache_tokens is None else cache_tokens
        with mesh.together():
            check_count("microbatches", 1 if microbatches is None else microbatches)
            check_count("cache_tokens", tokens)
            if (microbatches or 1) > MAX_IN_FLIGHT:
                raise FullpipeError(f"microbatches={microbatches} is too large; {mesh.pp} keep every rank busy.")
        self.stop_tokens, self.positions = model.stop_tokens, model.positions
        self.vocabulary, self.model_type = model.vocabulary, model.name
        self.replica = mesh.dp_rank
        self.load = Load()  # known only to the leader
        self.step_seconds = 0.0  # the last turn's, from its plan to its tokens
        self._host = host
        self._route = verified_route(host.placement, mesh.pp, microbatches)
        self.microbatches = self._route.in_flight
        self.cache = CacheSize(tokens, most_slots(model.needs, self.microbatches), chunk or default_chunk(on_gpu))
        self.cache_bytes = 0  # on all ranks together, once `fit_cache` has measured it
        self._reserved: Store | None = None

    @property
    def cache_tokens(self) -> int:
        return self.cache.tokens

    @property
    def generation_defaults(self) -> Mapping[str, float]:
        return self._host.model.generation_defaults

    def check(self, request: Request) -> None:
        """Refuse a request that could never run."""
        Limits(self.vocabulary, self.positions, self.cache_tokens).check(request)

    @watchdog.doing("sizing the KV cache")
    def fit_cache(self, tokens: int | None) -> None:
        """Collective. Size the cache from the free memory, or refuse a size of `tokens` that does not fit in it."""
        slots = most_slots(self._host.model.needs, self.microbatches)
        budget = measure_budget(self._host, slots)
        self.cache = budget.choose(tokens, slots)
        self.cache_bytes = budget.bytes_of(self.cache)

    @watchdog.doing("reserving the KV cache")
    def reserve_cache(self) -> None:
        """Collective. Allocate the whole cache now and keep it. Otherwise it grows within a run, and ends with it."""
        self.cache = self.cache._replace(is_reserved=True)
        self._reserved = reserved_store(self._host, self.cache)
        self._host.mesh.gather(None)

    def run(self, source: Source | None, expected: Sequence[Request] | None = None) -> None:
        """Serve the source, which only a replica's first rank has, until it is closed and all requests have ended.

        The source gives only requests that `check` accepts. If it raises, all ranks wind down and the first raises.
        If all its requests are known, `expected` keeps the cache from growing beyond what they need.
        """
        most_pages = pages_for(self.cache_tokens)
        if expected is not None:
            most_pages = min(most_pages, pages_needed(expected, self._host.model.needs))
        store = self._reserved or Store(most_pages)
        rank = _Rank(self._host, self._route, store)
        if (source is not None) != rank.leads:
            raise FullpipeError("give a source on each replica's first rank, and None on all other ranks.")
        watchdog.start_steps()
        with self._host.inferring():
            if source is None:
                self._follow(rank)
            else:
                scheduler = Scheduler(self.microbatches, self.cache, self._host.model.needs, self._turn_limits())
                self._lead(rank, _Desk(source, scheduler))

    def _turn_limits(self) -> TurnLimits:
        if self._reserved is None:  # only a server has clients that wait for each turn
            return TurnLimits()
        share = _GPU_SHARE if self._host.mesh.device.type == "cuda" else _CPU_SHARE
        # Rows that share a prefix could make a turn read the cache many times over.
        return TurnLimits(keys=self.cache_tokens, share=share)

    def _lead(self, rank: "_Rank", desk: "_Desk") -> None:
        scheduler, route = desk.scheduler, self._route
        flying: deque[tuple[int, Turn, float]] = deque()
        for beat in count():
            if flying and flying[0][0] + route.wait <= beat:
                _, oldest, planned = flying.popleft()
                tokens = scheduler.update(oldest, rank.collect())
                self.load, self.step_seconds = scheduler.load, time.monotonic() - planned
                desk.emit(tokens)
            desk.poll(block=False)
            while scheduler.idle and not flying and not desk.closed:
                self.load = scheduler.load
                rank.announce(_IDLE)  # again and again, so that no receive lasts until Gloo's timeout
                desk.poll(block=True)
            turn = scheduler.plan() if len(flying) < self.microbatches else None
            self.load = scheduler.load
            if scheduler.idle and not flying:
                break
            if not turn and not flying and scheduler.awaits_masks:
                rank.announce(_IDLE)
                desk.poll(block=True)
            flying += [(beat, turn, time.monotonic())] if turn else []
            if turn or (flying and beat - flying[-1][0] <= route.depth):  # an empty beat moves older turns on
                rank.run(beat, turn)
        rank.announce(_CLOSED)
        if desk.failure:
            raise desk.failure

    def _follow(self, rank: "_Rank") -> None:
        idle = True
        while (news := rank.listen(idle)) != _CLOSED:
            if idle := news == _IDLE:
                rank.settle()
            else:
                rank.run(*news)
        rank.settle()


class _Desk:
    """Stands between the source and the scheduler. A source's failure must not leave messages under way."""

    def __init__(self, source: Source, scheduler: Scheduler) -> None:
        self._source, self.scheduler = source, scheduler
        self.closed = False
        self.failure: Exception | None = None

    def poll(self, block: bool) -> None:
        if self.failure:
            return
        start = time.monotonic()
        try:
            arrivals = self._source.poll(block)
            for request in arrivals.requests:
                self.scheduler.add(request)
            self.scheduler.set_masks(arrivals.masks)
            self.scheduler.cancel(arrivals.cancelled)
            self.closed |= arrivals.closed
        except Exception as error:
            self._fail(error)
        if block and self.scheduler.idle and not self.closed:
            time.sleep(max(0.0, start + _NAP - time.monotonic()))

    def emit(self, tokens: list[Token]) -> None:
        try:
            if tokens:
                self._source.emit(tokens)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.failure, self.closed = error, True
        self.scheduler.cancel_all()


class _Rank:
    """This rank's work and its talk with the others. The timeout applies to all of it but an idle wait."""

    def __init__(self, host: Host, route: Route, store: Store) -> None:
        mesh = host.mesh
        width, place = mesh.ep * mesh.tp, mesh.ep_rank * mesh.tp + mesh.tp_rank  # all of these get the same tokens
        ranks = [mesh.peer(pp) - place + other for pp in range(mesh.pp) for other in range(width)]
        self._leader, *self._followers = ranks
        self._drawer, self._rank, self._wait = ranks[host.placement[-1] * width], mesh.rank, route.wait
        self.leads = mesh.rank == self._leader
        self._worker, self._channel = Worker(host, route, store, self._rank == self._drawer), Channel(mesh)
        self._sending: deque[tuple[int, Sending]] = deque()
        self._drawn: deque[list[Drawn]] = deque()

    @watchdog.watched("generating")
    def run(self, beat: int, turn: Turn | None) -> None:
        while self._sending and self._sending[0][0] + self._wait <= beat:
            finish(self._sending.popleft()[1])
        if self.leads:
            self._sending.append((beat, self._channel.send((beat, turn), self._followers)))
        if (drawn := self._worker.run(beat, turn)) is not None:
            if self.leads:
                self._drawn.append(drawn)
            else:
                self._sending.append((beat, self._channel.send(drawn, [self._leader])))

    @watchdog.watched("waiting for the last stage's tokens")
    def collect(self) -> list[Drawn]:
        """The oldest turn's."""
        return self._drawn.popleft() if self._rank == self._drawer else self._channel.receive(self._drawer)

    def listen(self, idle: bool) -> Any:
        with nullcontext() if idle else watchdog.watched("waiting for the next turn"):
            return self._channel.receive(self._leader)

    @watchdog.watched("generating")
    def announce(self, news: str) -> None:
        finish(self._channel.send(news, self._followers))
        self.settle()

    def settle(self) -> None:
        """No turn is in flight."""
        self._worker.free(math.inf)
        while self._sending:
            finish(self._sending.popleft()[1])
