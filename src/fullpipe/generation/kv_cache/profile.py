"""Measure what the KV cache and a step take on each rank, by running dummy turns through its stages."""

import gc
import os
import socket
from collections.abc import Sequence

import torch

from fullpipe.distributed.backend import gpu_uuid
from fullpipe.generation.forward_passes import forward_passes
from fullpipe.generation.kv_cache.padded import RecurrentStates
from fullpipe.generation.kv_cache.size import KVCacheSize, MemoryBudget, RankMemory
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.requests import SamplingParams
from fullpipe.generation.sampling import sample_batch
from fullpipe.generation.scheduled_batch import (
    BLOCK_SIZE,
    CPU_CHUNK_SIZE,
    GPU_CHUNK_SIZE,
    MAX_DECODE_ROWS,
    MAX_PREFILL_ROWS,
    ScheduledBatch,
    ScheduledRow,
    blocks_for,
)
from fullpipe.profiling.decoding import SAMPLING_BYTES
from fullpipe.profiling.machine import free_address_space, free_host_memory

_PROFILED_CONTEXT = 8192  # the sequence at which a step's peak is measured. It grows linearly from there.
_PROFILED_UNCHUNKED_CONTEXT = 1024  # the same, for a model that cannot prefill in chunks
_FRAGMENTATION = 1.25  # how much more the allocator holds than a step's tensors take
_LIBRARY_BYTES = 256 << 20  # bytes of a GPU that NCCL and kernels which load late may still take
_COSTLIEST_SAMPLING = SamplingParams(temperature=1.0, top_p=0.5)


def profile_memory(host: ModelRunner, slots: int) -> MemoryBudget:
    """Collective. `slots` is the most requests that may run at once."""
    mesh, model = host.mesh, host.model
    on_gpu = mesh.device.type == "cuda"
    with host.inference_mode():
        page, state = _measure_cache_bytes(host)

        def gather(step: int, step_per_token: float) -> MemoryBudget:
            gc.collect()
            if on_gpu:
                torch.cuda.empty_cache()
            mesh.all_gather_object(None)  # ranks that share a device must all have freed their tensors
            footprint = RankMemory(_free_memory(mesh.device), page, state, step, step_per_token)
            return MemoryBudget(mesh.all_gather_object(footprint), model.cache_spec, model.max_positions, on_gpu)

        if not on_gpu:  # the peak is estimated, since the fullest turn would take seconds
            draws = any(cut.last for cut in host.cuts.values())
            return gather(draws * model.vocab_size * SAMPLING_BYTES, 0)
        return gather(*_measure_step_peak(host, gather(0, 0).choose_size(None, slots)))


def preallocate_kv_cache(host: ModelRunner, cache: KVCacheSize) -> KVCache:
    """Collective. Allocates every pool of this rank at its full size."""
    store = KVCache(most_pages=0)
    with host.inference_mode():
        _dummy_run(host, store, RecurrentStates(), [_dummy_row(host, 0, 2)], cache.num_blocks(host.model.cache_spec))
    return store


def _measure_cache_bytes(host: ModelRunner) -> tuple[tuple[int, ...], int]:
    """The bytes in a page of each kind of pool, and in one request's recurrent states."""
    store, states = KVCache(most_pages=0), RecurrentStates()
    pages = range(1, len(host.model.cache_spec.windows) + 1)  # a pool's length then tells its kind
    _dummy_run(host, store, states, [_dummy_row(host, 0, 2)], pages)
    page = tuple(sum(pool.nbytes for pool in store.pools.values() if len(pool) == n * BLOCK_SIZE) // n for n in pages)
    return page, sum(_bytes_in(vars(layer)) for layers in states.values() for layer in layers.values())


def _bytes_in(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_bytes_in, value.values()))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _measure_step_peak(host: ModelRunner, cache: KVCacheSize) -> tuple[int, float]:
    """The peak of the fullest turn on a GPU, and what each token of a long sequence adds to it."""
    model, device = host.model, host.mesh.device
    store, states, pages = KVCache(most_pages=0), RecurrentStates(), [1] * len(model.cache_spec.windows)

    def peak(rows: list[ScheduledRow]) -> float:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _dummy_run(host, store, states, rows, pages)
        return _FRAGMENTATION * (torch.cuda.max_memory_allocated(device) - before)

    context = max(2, min(_PROFILED_CONTEXT, model.max_positions or _PROFILED_CONTEXT, cache.tokens))
    chunk = min(CPU_CHUNK_SIZE, context)
    prefill = _dummy_row(host, 0, chunk, scored=True)
    peak([prefill])  # which makes the recurrent state that the other rows continue
    decoding = [_dummy_row(host, min(context, 1024) - 1, 1)] * min(MAX_DECODE_ROWS + MAX_PREFILL_ROWS, cache.slots)
    widest = min(cache.chunk_size, context)
    cached = 0 if model.cache_spec.unchunked_prefill else min(GPU_CHUNK_SIZE, context - widest)
    fullest = int(max(peak([*decoding, prefill]), peak([*decoding, _dummy_row(host, cached, widest)]))) + _LIBRARY_BYTES
    if model.cache_spec.unchunked_prefill:
        context = min(context, _PROFILED_UNCHUNKED_CONTEXT)
        return fullest, peak([_dummy_row(host, 0, context, scored=True)]) / context
    return fullest, peak([_dummy_row(host, context - chunk, chunk)]) / context if pages else 0


def _dummy_row(host: ModelRunner, cached: int, count: int, scored: bool = False) -> ScheduledRow:
    """A row that reads and writes only the first page of each pool, however long it is."""
    tokens = tuple(at % host.model.vocab_size for at in range(count))
    tables = ((0,) * blocks_for(cached + count),) * len(host.model.cache_spec.windows)
    return ScheduledRow(
        0,
        cached,
        tokens,
        _COSTLIEST_SAMPLING,
        block_tables=tables,
        num_logprobs=1,
        logprob_targets=tokens[1:] if scored else (),
    )


def _dummy_run(
    host: ModelRunner, store: KVCache, states: RecurrentStates, rows: list[ScheduledRow], pages: Sequence[int]
) -> None:
    """Each of this rank's stages runs the turn by itself, on made-up hidden states."""
    turn = ScheduledBatch(tuple(rows), tuple(pages))
    for stage, cut in host.cuts.items():
        outputs = []
        for part in forward_passes(host.model, store, states, turn):
            shape, dtype = cut.hidden_spec(*part.shape, output=False)
            hidden = 0.05 * torch.randn(shape, dtype=dtype, device=host.mesh.device) if stage else None
            outputs.append(part.run(cut, hidden))
        if cut.last:
            sample_batch(torch.cat(outputs), rows)
    for pool in store.pools.values():
        pool[:BLOCK_SIZE] = 0  # made-up inputs may overflow, and a mask does not hide NaN


def _free_memory(device: torch.device) -> dict[str, int]:
    """The bytes that are free under each limit that applies to this rank."""
    machine = socket.gethostname()
    process = f"{machine} {os.getpid()}"
    if device.type != "cuda":
        return {machine: free_host_memory(), process: free_address_space()}
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return {gpu_uuid(device): free, process: allowed - torch.cuda.memory_reserved(device)}
