"""Measure what the KV cache and a step take on each rank, by running dummy turns through its stages."""

import gc
import os
import socket
from collections.abc import Sequence

import torch

from fullpipe.distributed.backend import gpu_id
from fullpipe.generation.cache.padded import States
from fullpipe.generation.cache.size import Budget, CacheSize, Footprint
from fullpipe.generation.cache.store import Store
from fullpipe.generation.host import Host
from fullpipe.generation.parts import parts_of
from fullpipe.generation.requests import Sampling
from fullpipe.generation.sampling import draw
from fullpipe.generation.turn import CHUNK, GPU_CHUNK, MOST_PREFILLS, MOST_ROWS, PAGE, Row, Turn, pages_for
from fullpipe.profiling.decoding import SAMPLING_BYTES
from fullpipe.profiling.machine import free_address_space, free_host_memory

_CONTEXT = 8192  # the sequence at which a step's peak is measured. It grows linearly from there.
_WHOLE_PROMPT = 1024  # the same, for a model that cannot prefill in chunks
_FRAGMENTATION = 1.25  # how much more the allocator holds than a step's tensors take
_LIBRARIES = 256 << 20  # bytes of a GPU that NCCL and kernels which load late may still take
_COSTLIEST = Sampling(temperature=1.0, top_p=0.5)


def measure_budget(host: Host, slots: int) -> Budget:
    """Collective. `slots` is the most requests that may run at once."""
    mesh, model = host.mesh, host.model
    on_gpu = mesh.device.type == "cuda"
    with host.inferring():
        page, state = _cache_bytes(host)

        def gather(step: int, step_per_token: float) -> Budget:
            gc.collect()
            if on_gpu:
                torch.cuda.empty_cache()
            mesh.gather(None)  # ranks that share a device must all have freed their tensors
            footprint = Footprint(_free_memory(mesh.device), page, state, step, step_per_token)
            return Budget(mesh.gather(footprint), model.needs, model.positions, on_gpu)

        if not on_gpu:  # the peak is estimated, since the fullest turn would take seconds
            draws = any(cut.last for cut in host.cuts.values())
            return gather(draws * model.vocabulary * SAMPLING_BYTES, 0)
        return gather(*_step_peak(host, gather(0, 0).choose(None, slots)))


def reserved_store(host: Host, cache: CacheSize) -> Store:
    """Collective. Allocates every pool of this rank at its full size."""
    store = Store(most_pages=0)
    with host.inferring():
        _run(host, store, States(), [_row(host, 0, 2)], cache.pages(host.model.needs))
    return store


def _cache_bytes(host: Host) -> tuple[tuple[int, ...], int]:
    """The bytes in a page of each kind of pool, and in one request's recurrent states."""
    store, states = Store(most_pages=0), States()
    pages = range(1, len(host.model.needs.windows) + 1)  # a pool's length then tells its kind
    _run(host, store, states, [_row(host, 0, 2)], pages)
    page = tuple(sum(pool.nbytes for pool in store.pools.values() if len(pool) == n * PAGE) // n for n in pages)
    return page, sum(_bytes_in(vars(layer)) for layers in states.values() for layer in layers.values())


def _bytes_in(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_bytes_in, value.values()))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _step_peak(host: Host, cache: CacheSize) -> tuple[int, float]:
    """The peak of the fullest turn on a GPU, and what each token of a long sequence adds to it."""
    model, device = host.model, host.mesh.device
    store, states, pages = Store(most_pages=0), States(), [1] * len(model.needs.windows)

    def peak(rows: list[Row]) -> float:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _run(host, store, states, rows, pages)
        return _FRAGMENTATION * (torch.cuda.max_memory_allocated(device) - before)

    context = max(2, min(_CONTEXT, model.positions or _CONTEXT, cache.tokens))
    chunk = min(CHUNK, context)
    prefill = _row(host, 0, chunk, scored=True)
    peak([prefill])  # which makes the recurrent state that the other rows continue
    decoding = [_row(host, min(context, 1024) - 1, 1)] * min(MOST_ROWS + MOST_PREFILLS, cache.slots)
    widest = min(cache.chunk, context)
    cached = 0 if model.needs.whole_prompts else min(GPU_CHUNK, context - widest)
    fullest = int(max(peak([*decoding, prefill]), peak([*decoding, _row(host, cached, widest)]))) + _LIBRARIES
    if model.needs.whole_prompts:
        context = min(context, _WHOLE_PROMPT)
        return fullest, peak([_row(host, 0, context, scored=True)]) / context
    return fullest, peak([_row(host, context - chunk, chunk)]) / context if pages else 0


def _row(host: Host, cached: int, count: int, scored: bool = False) -> Row:
    """A row that reads and writes only the first page of each pool, however long it is."""
    tokens = tuple(at % host.model.vocabulary for at in range(count))
    tables = ((0,) * pages_for(cached + count),) * len(host.model.needs.windows)
    return Row(0, cached, tokens, _COSTLIEST, pages=tables, top=1, targets=tokens[1:] if scored else ())


def _run(host: Host, store: Store, states: States, rows: list[Row], pages: Sequence[int]) -> None:
    """Each of this rank's stages runs the turn by itself, on made-up hidden states."""
    turn = Turn(tuple(rows), tuple(pages))
    for stage, cut in host.cuts.items():
        outputs = []
        for part in parts_of(host.model, store, states, turn):
            shape, dtype = cut.hidden_spec(*part.shape, output=False)
            hidden = 0.05 * torch.randn(shape, dtype=dtype, device=host.mesh.device) if stage else None
            outputs.append(part.run(cut, hidden))
        if cut.last:
            draw(torch.cat(outputs), rows)
    for pool in store.pools.values():
        pool[:PAGE] = 0  # made-up inputs may overflow, and a mask does not hide NaN


def _free_memory(device: torch.device) -> dict[str, int]:
    """The bytes that are free under each limit that applies to this rank."""
    machine = socket.gethostname()
    process = f"{machine} {os.getpid()}"
    if device.type != "cuda":
        return {machine: free_host_memory(), process: free_address_space()}
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return {gpu_id(device): free, process: allowed - torch.cuda.memory_reserved(device)}
