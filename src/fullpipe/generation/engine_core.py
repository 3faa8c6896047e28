"""The engine's main loop, which keeps several batches in flight in the pipeline.

    driver      schedule A [ A ] schedule B [ B ] tokens of A, schedule A [ A ] tokens of B, schedule B [ B ]
    last stage                   [ A ] sample          [ B ] sample                    [ A ] sample

A replica's first rank is the driver: in each tick it schedules a batch and sends it to the other ranks, without waiting
for them. It needs a batch's tokens only once the pipeline is full of later ones, so nothing stalls all ranks.
"""

import time
from collections import deque
from contextlib import closing, nullcontext
from itertools import count

import torch

from fullpipe.costs.decoding import (
    CPU_CHUNK_SIZE,
    max_decode_rows,
)
from fullpipe.errors import FullpipeError, check_count
from fullpipe.generation.graphs import DecodeGraphs
from fullpipe.generation.kv_cache import size
from fullpipe.generation.kv_cache.profile import preallocate_kv_cache, profile_memory
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.program import verified_program
from fullpipe.generation.requests import Request, RequestSource, TokenOutput
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledBatch, blocks_for
from fullpipe.generation.scheduler import BatchLimits, Scheduler, SchedulerStats
from fullpipe.generation.worker import CLOSED, IDLE, Worker
from fullpipe.launch import watchdog
from fullpipe.limits import MAX_IN_FLIGHT

_IDLE_POLL_SECONDS = 0.02  # the least time between two idle polls
_CPU_CLIENT_SHARE, _GPU_CLIENT_SHARE = 32, 512  # about as many tokens as take the same time as reading the weights


class EngineCore:
    """The inference engine on one rank. All ranks build it and call `run` together."""

    def __init__(self, runner: ModelRunner, microbatches: int | None = None, cache_tokens: int | None = None) -> None:
        self.mesh, self.model = runner.mesh, runner.model
        tokens = size.CPU_CACHE_TOKENS if cache_tokens is None else cache_tokens
        with self.mesh.sync_errors():
            check_count("microbatches", 1 if microbatches is None else microbatches)
            check_count("cache_tokens", tokens)
            if (microbatches or 1) > MAX_IN_FLIGHT:
                raise FullpipeError(f"microbatches={microbatches} is too large; {self.mesh.pp} keep every rank busy.")
        self.stop_tokens = self.model.stop_tokens
        self.stats = SchedulerStats()  # known only to the driver
        self.step_seconds = 0.0  # the last batch's, from its scheduling to its tokens
        self._runner = runner
        self._on_gpu = self.mesh.device.type == "cuda"
        self._program = verified_program(runner.placement, self.mesh.pp, microbatches)
        self.cache_size = size.KVCacheSize(tokens, self._max_running(CPU_CHUNK_SIZE))
        self.cache_bytes = 0  # on all ranks together, once `size_kv_cache` has measured it
        self._preallocated: KVCache | None = None
        if self._on_gpu:
            self.size_kv_cache(None)
            most = self.cache_tokens
            self.cache_size = self.cache_size._replace(tokens=min(cache_tokens or most, most))

    @property
    def cache_tokens(self) -> int:
        return self.cache_size.tokens

    def check_request(self, request: Request) -> None:
        request.check(self.model.vocab_size, self.model.max_positions, self.cache_tokens)

    @watchdog.named_phase("sizing the KV cache")
    def size_kv_cache(self, tokens: int | None) -> None:
        """Sets the KV cache's size to `tokens`, which must fit, or else from the free memory. Collective."""
        budget = profile_memory(self._runner)
        self.cache_size = budget.choose_size(tokens, self._max_running(budget.chunk_size))
        self.cache_bytes = budget.total_bytes(self.cache_size)

    @watchdog.named_phase("reserving the KV cache")
    def preallocate_kv_cache(self) -> None:
        """Allocates the whole KV cache for good. Otherwise each `run` has its own, and frees it. Collective."""
        self.cache_size = self.cache_size._replace(is_preallocated=True)
        self._preallocated = preallocate_kv_cache(self._runner, self.cache_size)
        self.mesh.all_gather_object(None)

    def run(self, source: RequestSource | None, needed_blocks: int | None = None) -> None:
        """Generates for the requests of `source`, which only the driver has, until it is closed and all have ended.

        The source gives only requests that `check_request` accepts. If it raises, all ranks wind down and the driver
        raises. If all its requests are known, `needed_blocks` bounds the KV cache. A replica's ranks give the same.
        """
        self._runner.make_way_for_hooks()
        cache_size, max_blocks = self.cache_size, blocks_for(self.cache_tokens)
        if needed_blocks is not None:
            max_blocks = min(max_blocks, max(1, needed_blocks))
        if self._on_gpu and not cache_size.is_preallocated:  # a pool that grew would move under its CUDA graphs
            tokens = min(self.cache_tokens, max_blocks * BLOCK_SIZE)
            cache_size, max_blocks = cache_size._replace(tokens=tokens, is_preallocated=True), 0
        self._run_worker(source, cache_size, self._preallocated or KVCache(max_blocks))
        if self._on_gpu:  # training would otherwise find the memory cut up into the KV cache's and the graphs' pools
            torch.cuda.empty_cache()

    def _max_running(self, chunk_size: int) -> int:
        return size.max_running_requests(self.model.cache_spec, self._program.in_flight, chunk_size)

    def _run_worker(self, source: RequestSource | None, cache_size: size.KVCacheSize, kv_cache: KVCache) -> None:
        model, graphs = self.model, None
        if self._runner.uses_graphs:
            num_blocks, rows = cache_size.num_blocks(model.cache_spec), max_decode_rows(cache_size.chunk_size)
            width = blocks_for(min(cache_size.tokens, model.max_positions or cache_size.tokens))
            graphs = DecodeGraphs(self.mesh, model, kv_cache, num_blocks, rows, width)
        worker = Worker(self._runner, self._program, kv_cache, graphs)
        if (source is not None) != worker.is_driver:
            raise FullpipeError("give a source on each replica's first rank, and None on all other ranks.")
        watchdog.end_startup()
        with self._runner.inference_mode(), closing(graphs) if graphs else nullcontext():
            if source is None:
                worker.follow_driver()
            else:
                self._run_driver(worker, source, cache_size)

    def _run_driver(self, worker: Worker, source: RequestSource, cache_size: size.KVCacheSize) -> None:
        """Runs the driver's loop: takes in requests, schedules and starts batches, and emits their tokens."""
        program, limits = self._program, BatchLimits()
        if self._preallocated is not None:  # only a server has clients that wait for each batch
            # Rows that share a prefix could make a batch read the KV cache many times over.
            limits = BatchLimits(self.cache_tokens, _GPU_CLIENT_SHARE if self._on_gpu else _CPU_CLIENT_SHARE)
        scheduler = Scheduler(program.in_flight, cache_size, self.model.cache_spec, limits)
        queue = RequestQueue(source, scheduler)
        in_flight: deque[tuple[int, ScheduledBatch, float]] = deque()  # each with its first tick and start time
        for tick in count():
            if in_flight and in_flight[0][0] + program.result_lag <= tick:
                _, oldest, start_time = in_flight.popleft()
                outputs = scheduler.update(oldest, worker.receive_oldest_outputs())
                self.stats, self.step_seconds = scheduler.stats, time.monotonic() - start_time
                queue.emit(outputs)
            queue.poll(block=False)
            while scheduler.is_idle and not in_flight and not queue.closed:
                self.stats = scheduler.stats
                worker.broadcast_status(IDLE)  # again and again, so that no receive lasts until Gloo's timeout
                queue.poll(block=True)
            batch = scheduler.schedule() if len(in_flight) < program.in_flight else None
            self.stats = scheduler.stats
            if scheduler.is_idle and not in_flight:
                break
            if batch:
                in_flight.append((tick, batch, time.monotonic()))
            elif not in_flight and scheduler.awaits_masks:
                worker.broadcast_status(IDLE)
                queue.poll(block=True)
            if in_flight and tick - in_flight[-1][0] <= program.depth:  # an empty tick moves older batches on
                worker.run_tick(tick, batch)
        worker.broadcast_status(CLOSED)
        if queue.failure:
            raise queue.failure


class RequestQueue:
    """The link from a request source to the scheduler. It defers the source's exceptions until the pipeline drains."""

    def __init__(self, source: RequestSource, scheduler: Scheduler) -> None:
        self._source, self._scheduler = source, scheduler
        self.closed = False
        self.failure: Exception | None = None

    def poll(self, block: bool) -> None:
        if self.failure:
            return
        start = time.monotonic()
        try:
            updates = self._source.poll(block)
            for request in updates.requests:
                self._scheduler.add(request)
            self._scheduler.set_masks(updates.masks)
            self._scheduler.cancel(updates.cancelled)
            self.closed |= updates.closed
        except Exception as error:
            self._fail(error)
        if block and self._scheduler.is_idle and not self.closed:
            time.sleep(max(0.0, start + _IDLE_POLL_SECONDS - time.monotonic()))

    def emit(self, outputs: list[TokenOutput]) -> None:
        try:
            if outputs:
                self._source.emit(outputs)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Records the source's exception, and cancels all requests so that the engine winds down."""
        self.failure, self.closed = error, True
        self._scheduler.cancel_all()
