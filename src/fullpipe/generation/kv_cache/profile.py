"""Memory profiling: dummy batches measure what the KV cache and a forward pass take on each rank."""

import gc
import os
import socket
from collections.abc import Sequence

import torch

from fullpipe.costs.decoding import (
    CPU_CHUNK_SIZE,
    GATHERED_CHUNK_SIZE,
    GRAPH_BYTES,
    MAX_PREFILL_ROWS,
    SAMPLING_BYTES_PER_LOGIT,
    gpu_chunk_size,
    graph_sizes,
    max_decode_rows,
)
from fullpipe.distributed.backend import gpu_uuid
from fullpipe.generation.forward_passes import forward_passes
from fullpipe.generation.kv_cache import size
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.paged.flex import MAX_POOL_NUMEL
from fullpipe.generation.requests import SamplingParams
from fullpipe.generation.sampling import sample_batch
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledBatch, ScheduledRow, blocks_for
from fullpipe.profiling.machine import free_address_space, free_host_memory

_PROFILED_CONTEXT = 8192  # the sequence length at which a step's peak is measured. It grows linearly from there.
_PROFILED_UNCHUNKED_CONTEXT = 1024  # the same, for a model without chunked prefill
_PROFILED_PAGED_CHUNK = 1024
_FRAGMENTATION = 1.25  # how much more the allocator holds than a step's tensors take
_LIBRARY_BYTES = 256 << 20  # of a GPU, that NCCL and kernels which load late may still take
_COSTLIEST_SAMPLING = SamplingParams(temperature=1.0, top_p=0.5)


def profile_memory(runner: ModelRunner) -> size.MemoryBudget:
    """Returns each rank's free memory, bytes per KV block and peak activation memory. Collective.

    Only the free memory is measured in every call.
    """
    if runner.memory is None:
        runner.memory = _measure_rank(runner)
    return _gather_budget(runner, runner.memory)


def _measure_rank(runner: ModelRunner) -> size.RankMemory:
    model, device = runner.model, runner.mesh.device
    on_gpu = device.type == "cuda"
    before = 0
    if on_gpu:
        gc.collect()
        before = torch.cuda.memory_allocated(device)
    with runner.inference_mode():
        # These are the weights that FSDP or vocabulary parallelism has gathered.
        unsharded = max(0, torch.cuda.memory_allocated(device) - before) if on_gpu else 0
        memory = size.RankMemory({}, *_measure_cache_bytes(runner))
        if not on_gpu:  # the peak is estimated, since the fullest batch would take seconds
            samples = any(cut.last for cut in runner.cuts.values())
            logits = (max_decode_rows(CPU_CHUNK_SIZE) + MAX_PREFILL_ROWS) * model.vocab_size
            return memory._replace(step=samples * logits * SAMPLING_BYTES_PER_LOGIT)
        chunk_size = gpu_chunk_size(torch.cuda.mem_get_info(device)[1], model.cache_spec.paged)
        memory = memory._replace(chunk_size=chunk_size)
        if model.cache_spec.paged:
            widths = (shape.kv_heads * max(shape.head_dim, shape.value_dim) for shape in model.attention_shapes)
            memory = memory._replace(max_tokens=MAX_POOL_NUMEL // max(widths, default=1) - 2 * BLOCK_SIZE)
        budget = _gather_budget(runner, memory)
        slots = size.max_running_requests(model.cache_spec, 2, budget.chunk_size)
        step, per_token, per_chunk_token = _measure_step_peak(runner, budget.choose_size(None, slots))
        return memory._replace(step=step + unsharded, step_per_token=per_token, step_per_chunk_token=per_chunk_token)


def _gather_budget(runner: ModelRunner, memory: size.RankMemory) -> size.MemoryBudget:
    mesh, model = runner.mesh, runner.model
    on_gpu = mesh.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
    mesh.all_gather_object(None)  # ranks that share a device must all have freed their tensors
    ranks = mesh.all_gather_object(memory._replace(free=_free_memory(mesh.device)))
    return size.MemoryBudget(ranks, model.cache_spec, model.max_positions, on_gpu)


def preallocate_kv_cache(runner: ModelRunner, cache_size: size.KVCacheSize) -> KVCache:
    """Returns this rank's KV cache, with every pool allocated at its full size. Collective."""
    kv_cache = KVCache(max_blocks=0)
    with runner.inference_mode():
        _dummy_run(runner, kv_cache, [_dummy_row(runner.model, 0, 2)], cache_size.num_blocks(runner.model.cache_spec))
    kv_cache.recurrent_states.clear()
    return kv_cache


def _measure_cache_bytes(runner: ModelRunner) -> tuple[tuple[int, ...], int]:
    """Returns the bytes in a block of each cache group, and those in one request's recurrent states."""
    kv_cache = KVCache(max_blocks=0)
    num_blocks = range(1, len(runner.model.cache_spec.windows) + 1)  # a pool's length then tells its group
    _dummy_run(runner, kv_cache, [_dummy_row(runner.model, 0, 2)], num_blocks)
    pools, states = kv_cache.pools.values(), kv_cache.recurrent_states.values()
    counts = [count + runner.model.cache_spec.spare_blocks for count in num_blocks]
    block_bytes = tuple(sum(pool.nbytes for pool in pools if len(pool) == n * BLOCK_SIZE) // n for n in counts)
    return block_bytes, sum(_tensor_bytes(vars(layer)) for layers in states for layer in layers.values())


def _tensor_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_tensor_bytes, value.values()))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _measure_step_peak(runner: ModelRunner, cache_size: size.KVCacheSize) -> tuple[int, float, float]:
    """Returns the peak GPU bytes of the fullest decode step, and what a token of context and one of a chunk add.

    The chunks are short, so that profiling fits where a whole token budget would not.
    """
    model, spec, device = runner.model, runner.model.cache_spec, runner.mesh.device
    kv_cache, num_blocks = KVCache(max_blocks=0), [1] * len(spec.windows)

    def peak(rows: list[ScheduledRow], samples: bool = True) -> float:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _dummy_run(runner, kv_cache, rows, num_blocks, samples)
        return _FRAGMENTATION * (torch.cuda.max_memory_allocated(device) - before)

    context = max(2, min(_PROFILED_CONTEXT, model.max_positions or _PROFILED_CONTEXT, cache_size.tokens))
    chunk = min(CPU_CHUNK_SIZE, context)
    with_logprobs = _dummy_row(model, 0, chunk, prompt_logprobs=True)
    peak([with_logprobs])  # which makes the recurrent state that the other rows continue
    max_rows, decode = max_decode_rows(cache_size.chunk_size), _dummy_row(model, min(context, 1024) - 1, 1)
    decoding = [decode] * min(max_rows + MAX_PREFILL_ROWS, cache_size.slots)
    fullest = int(peak([*decoding, with_logprobs])) + _LIBRARY_BYTES
    if runner.uses_graphs:  # at worst each size is captured after the smaller ones, and reuses none of their memory
        sizes = graph_sizes(max_rows)
        per_row = peak([decode] * max_rows, samples=False) / max_rows
        fullest += len(runner.cuts) * int(per_row * sum(sizes) + GRAPH_BYTES * len(sizes))
    if spec.paged:
        chunk = min(_PROFILED_PAGED_CHUNK, context)
        return fullest, 0, peak([_dummy_row(model, 0, chunk)], samples=False) / chunk
    if spec.unchunked_prefill:
        context = min(context, _PROFILED_UNCHUNKED_CONTEXT)
        per_token = peak([_dummy_row(model, 0, context, prompt_logprobs=True)]) / context
        return fullest, per_token, peak([_dummy_row(model, 0, chunk)], samples=False) / chunk
    # A whole chunk ends at most here, since the scheduler shrinks later ones.
    end = min(context, 2 * GATHERED_CHUNK_SIZE)
    per_chunk_token = peak([_dummy_row(model, end - chunk, chunk)], samples=False) / chunk
    return fullest, peak([_dummy_row(model, context - chunk, chunk)]) / context if num_blocks else 0, per_chunk_token


def _dummy_row(model: ModelInfo, num_computed: int, num_new: int, prompt_logprobs: bool = False) -> ScheduledRow:
    """Returns a row that reads and writes only the first block of each pool, however long it is."""
    tokens = tuple(at % model.vocab_size for at in range(num_new))
    tables = ((0,) * blocks_for(num_computed + num_new),) * len(model.cache_spec.windows)
    row = ScheduledRow(0, num_computed, tokens, _COSTLIEST_SAMPLING, block_tables=tables, num_logprobs=1)
    return row._replace(logprob_targets=tokens[1:]) if prompt_logprobs else row


def _dummy_run(
    runner: ModelRunner, kv_cache: KVCache, rows: list[ScheduledRow], num_blocks: Sequence[int], samples: bool = True
) -> None:
    """Runs `rows` through each of this rank's stages separately, on random hidden states."""
    batch = ScheduledBatch(tuple(rows), tuple(num_blocks))
    for stage, cut in runner.cuts.items():
        outputs = []
        for forward in forward_passes(runner.model, kv_cache, batch):
            shape, dtype = cut.hidden_spec(*forward.shape, output=False)
            hidden = 0.05 * torch.randn(shape, dtype=dtype, device=runner.mesh.device) if stage else None
            outputs.append(forward.run(cut, hidden))
        if cut.last and samples:
            sample_batch(torch.cat(outputs), rows)
    for pool in kv_cache.pools.values():
        pool[:BLOCK_SIZE] = 0  # random inputs may overflow, and a mask does not hide NaN


def _free_memory(device: torch.device) -> dict[str, int]:
    """Returns the free bytes under each limit on this rank: its GPU's or host's, and its process's."""
    machine = socket.gethostname()
    process = f"{machine} {os.getpid()}"
    if device.type != "cuda":
        return {machine: free_host_memory(), process: free_address_space()}
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return {gpu_uuid(device): free, process: allowed - torch.cuda.memory_reserved(device)}
