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
from fullpipe.generation.channel import ControlChannel, PendingSends, wait_for_sends
from fullpipe.generation.kv_cache.profile import preallocate_kv_cache, profile_memory
from fullpipe.generation.kv_cache.size import (
    DEFAULT_CACHE_TOKENS,
    KVCacheSize,
    blocks_needed,
    default_chunk_size,
    max_running_requests,
)
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.program import DecodeProgram, verified_program
from fullpipe.generation.requests import Request, RequestLimits, RequestSource, TokenOutput
from fullpipe.generation.scheduled_batch import SamplerOutput, ScheduledBatch, blocks_for
from fullpipe.generation.scheduler import BatchLimits, Scheduler, SchedulerStats
from fullpipe.generation.worker import Worker
from fullpipe.launch import watchdog
from fullpipe.limits import MAX_IN_FLIGHT

_NAP = 0.02  # the least time between two idle polls
_CPU_SHARE, _GPU_SHARE = 32, 512  # about as many tokens as take the same time as reading the weights
_IDLE, _CLOSED = "idle", "closed"


class EngineCore:
    """All ranks build it and call `run` together. `chunk` is how many tokens of prompts a turn reads."""

    def __init__(
        self,
        host: ModelRunner,
        microbatches: int | None = None,
        cache_tokens: int | None = None,
        chunk: int | None = None,
    ) -> None:
        mesh, model, on_gpu = host.mesh, host.model, host.mesh.device.type == "cuda"
        tokens = DEFAULT_CACHE_TOKENS if cache_tokens is None else cache_tokens
        with mesh.sync_errors():
            check_count("microbatches", 1 if microbatches is None else microbatches)
            check_count("cache_tokens", tokens)
            if (microbatches or 1) > MAX_IN_FLIGHT:
                raise FullpipeError(f"microbatches={microbatches} is too large; {mesh.pp} keep every rank busy.")
        self.stop_tokens, self.max_positions = model.stop_tokens, model.max_positions
        self.vocab_size, self.model_type = model.vocab_size, model.model_type
        self.replica = mesh.dp_rank
        self.stats = SchedulerStats()  # known only to the leader
        self.step_seconds = 0.0  # the last turn's, from its plan to its tokens
        self._runner = host
        self._program = verified_program(host.placement, mesh.pp, microbatches)
        self.microbatches = self._program.in_flight
        self.cache_size = KVCacheSize(
            tokens, max_running_requests(model.cache_spec, self.microbatches), chunk or default_chunk_size(on_gpu)
        )
        self.cache_bytes = 0  # on all ranks together, once `fit_cache` has measured it
        self._reserved: KVCache | None = None

    @property
    def cache_tokens(self) -> int:
        return self.cache_size.tokens

    @property
    def generation_defaults(self) -> Mapping[str, float]:
        return self._runner.model.generation_defaults

    def check_request(self, request: Request) -> None:
        """Refuse a request that could never run."""
        RequestLimits(self.vocab_size, self.max_positions, self.cache_tokens).check(request)

    @watchdog.named_phase("sizing the KV cache")
    def size_kv_cache(self, tokens: int | None) -> None:
        """Collective. Size the cache from the free memory, or refuse a size of `tokens` that does not fit in it."""
        slots = max_running_requests(self._runner.model.cache_spec, self.microbatches)
        budget = profile_memory(self._runner, slots)
        self.cache_size = budget.choose_size(tokens, slots)
        self.cache_bytes = budget.total_bytes(self.cache_size)

    @watchdog.named_phase("reserving the KV cache")
    def preallocate_kv_cache(self) -> None:
        """Collective. Allocate the whole cache now and keep it. Otherwise it grows within a run, and ends with it."""
        self.cache_size = self.cache_size._replace(is_preallocated=True)
        self._reserved = preallocate_kv_cache(self._runner, self.cache_size)
        self._runner.mesh.all_gather_object(None)

    def run(self, source: RequestSource | None, expected: Sequence[Request] | None = None) -> None:
        """Serve the source, which only a replica's first rank has, until it is closed and all requests have ended.

        The source gives only requests that `check` accepts. If it raises, all ranks wind down and the first raises.
        If all its requests are known, `expected` keeps the cache from growing beyond what they need.
        """
        most_pages = blocks_for(self.cache_tokens)
        if expected is not None:
            most_pages = min(most_pages, blocks_needed(expected, self._runner.model.cache_spec))
        store = self._reserved or KVCache(most_pages)
        rank = _RankDriver(self._runner, self._program, store)
        if (source is not None) != rank.leads:
            raise FullpipeError("give a source on each replica's first rank, and None on all other ranks.")
        watchdog.end_startup()
        with self._runner.inference_mode():
            if source is None:
                self._follow(rank)
            else:
                scheduler = Scheduler(
                    self.microbatches, self.cache_size, self._runner.model.cache_spec, self._turn_limits()
                )
                self._lead(rank, RequestQueue(source, scheduler))

    def _turn_limits(self) -> BatchLimits:
        if self._reserved is None:  # only a server has clients that wait for each turn
            return BatchLimits()
        share = _GPU_SHARE if self._runner.mesh.device.type == "cuda" else _CPU_SHARE
        # Rows that share a prefix could make a turn read the cache many times over.
        return BatchLimits(context_tokens=self.cache_tokens, client_share=share)

    def _lead(self, rank: "_RankDriver", desk: "RequestQueue") -> None:
        scheduler, route = desk.scheduler, self._program
        flying: deque[tuple[int, ScheduledBatch, float]] = deque()
        for beat in count():
            if flying and flying[0][0] + route.result_lag <= beat:
                _, oldest, planned = flying.popleft()
                tokens = scheduler.update(oldest, rank.collect())
                self.stats, self.step_seconds = scheduler.stats, time.monotonic() - planned
                desk.emit(tokens)
            desk.poll(block=False)
            while scheduler.is_idle and not flying and not desk.closed:
                self.stats = scheduler.stats
                rank.announce(_IDLE)  # again and again, so that no receive lasts until Gloo's timeout
                desk.poll(block=True)
            turn = scheduler.schedule() if len(flying) < self.microbatches else None
            self.stats = scheduler.stats
            if scheduler.is_idle and not flying:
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

    def _follow(self, rank: "_RankDriver") -> None:
        idle = True
        while (news := rank.listen(idle)) != _CLOSED:
            if idle := news == _IDLE:
                rank.settle()
            else:
                rank.run(*news)
        rank.settle()


class RequestQueue:
    """Stands between the source and the scheduler. A source's failure must not leave messages under way."""

    def __init__(self, source: RequestSource, scheduler: Scheduler) -> None:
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
        if block and self.scheduler.is_idle and not self.closed:
            time.sleep(max(0.0, start + _NAP - time.monotonic()))

    def emit(self, tokens: list[TokenOutput]) -> None:
        try:
            if tokens:
                self._source.emit(tokens)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.failure, self.closed = error, True
        self.scheduler.cancel_all()


class _RankDriver:
    """This rank's work and its talk with the others. The timeout applies to all of it but an idle wait."""

    def __init__(self, host: ModelRunner, route: DecodeProgram, store: KVCache) -> None:
        mesh = host.mesh
        width, place = mesh.ep * mesh.tp, mesh.ep_rank * mesh.tp + mesh.tp_rank  # all of these get the same tokens
        ranks = [mesh.global_rank_of(pp) - place + other for pp in range(mesh.pp) for other in range(width)]
        self._leader, *self._followers = ranks
        self._drawer, self._rank, self._wait = ranks[host.placement[-1] * width], mesh.rank, route.result_lag
        self.leads = mesh.rank == self._leader
        self._worker, self._channel = Worker(host, route, store, self._rank == self._drawer), ControlChannel(mesh)
        self._sending: deque[tuple[int, PendingSends]] = deque()
        self._drawn: deque[list[SamplerOutput]] = deque()

    @watchdog.enforce_timeout("generating")
    def run(self, beat: int, turn: ScheduledBatch | None) -> None:
        while self._sending and self._sending[0][0] + self._wait <= beat:
            wait_for_sends(self._sending.popleft()[1])
        if self.leads:
            self._sending.append((beat, self._channel.send((beat, turn), self._followers)))
        if (drawn := self._worker.run(beat, turn)) is not None:
            if self.leads:
                self._drawn.append(drawn)
            else:
                self._sending.append((beat, self._channel.send(drawn, [self._leader])))

    @watchdog.enforce_timeout("waiting for the last stage's tokens")
    def collect(self) -> list[SamplerOutput]:
        """The oldest turn's."""
        return self._drawn.popleft() if self._rank == self._drawer else self._channel.receive(self._drawer)

    def listen(self, idle: bool) -> Any:
        with nullcontext() if idle else watchdog.enforce_timeout("waiting for the next turn"):
            return self._channel.receive(self._leader)

    @watchdog.enforce_timeout("generating")
    def announce(self, news: str) -> None:
        wait_for_sends(self._channel.send(news, self._followers))
        self.settle()

    def settle(self) -> None:
        """No turn is in flight."""
        self._worker.free(math.inf)
        while self._sending:
            wait_for_sends(self._sending.popleft()[1])
