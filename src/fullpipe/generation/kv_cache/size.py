"""How large the KV cache may be, given what each rank needs and has. Imports no torch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fullpipe.errors import FullpipeError
from fullpipe.formatting import format_bytes
from fullpipe.generation.requests import Request
from fullpipe.generation.scheduled_batch import (
    BLOCK_SIZE,
    CPU_CHUNK_SIZE,
    GPU_CHUNK_SIZE,
    MAX_DECODE_ROWS,
    KVCacheSpec,
    blocks_for,
)
from fullpipe.limits import LIMITS

DEFAULT_CACHE_TOKENS = 32768  # the default where the free memory is not measured, and the largest default on a CPU
_RECURRENT_SLOTS = 64  # each holds a state that is as large as thousands of tokens
_GPU_SHARE, _CPU_SHARE = 0.9, 0.25  # of the memory that a step leaves free, what the cache takes by default
_STATE_SHARE = 0.33  # the most of that which recurrent states take, if there are keys to cache as well


class KVCacheSize(NamedTuple):
    tokens: int
    slots: int  # how many requests may run at once
    chunk_size: int = CPU_CHUNK_SIZE  # the most tokens that a turn prefills
    is_preallocated: bool = False  # or else its pools grow as they fill

    def num_blocks(self, needs: KVCacheSpec) -> tuple[int, ...]:
        """The pages in each pool. A sliding window's pool needs no more than all running requests' windows."""
        whole, chunk = blocks_for(self.tokens), self.chunk_size
        return tuple(
            min(whole, self.slots * (blocks_for(window + chunk) + 2))
            if window and not needs.unchunked_prefill
            else whole
            for window in needs.windows
        )


def default_chunk_size(on_gpu: bool) -> int:
    """A GPU's turn takes about the same time for a few tokens as for hundreds."""
    return GPU_CHUNK_SIZE if on_gpu else CPU_CHUNK_SIZE


def max_running_requests(needs: KVCacheSpec, in_flight: int) -> int:
    return _RECURRENT_SLOTS if needs.recurrent else MAX_DECODE_ROWS * in_flight


def blocks_needed(requests: Sequence[Request], needs: KVCacheSpec) -> int:
    """The pages that these requests take if all run at once. Answers to one prompt share its full pages."""
    repeats = Counter(() if needs.recurrent else (request.prompt for request in requests))
    shared = sum((count - 1) * ((len(prompt) - 1) // BLOCK_SIZE) for prompt, count in repeats.items())
    return sum(blocks_for(request.max_length) for request in requests) - shared


class RankMemory(NamedTuple):
    """One rank's memory, in bytes."""

    free: dict[str, int]  # under each limit that applies. Ranks that name the same limit share it.
    block_bytes: tuple[int, ...]  # a page of each pool
    state_bytes: int  # one request's recurrent states
    step: int = 0  # a step's peak, apart from what grows with a sequence's length
    step_per_token: float = 0.0  # what each token of the longest sequence adds to that peak

    def cache_bytes(self, cache: KVCacheSize, needs: KVCacheSpec) -> int:
        paged = sum(count * each for count, each in zip(cache.num_blocks(needs), self.block_bytes, strict=True))
        return paged + cache.slots * self.state_bytes


class MemoryBudget:
    """The memory of all ranks. Each builds it from the same footprints, and so chooses the same size."""

    def __init__(
        self, footprints: Sequence[RankMemory], needs: KVCacheSpec, positions: int | None, on_gpu: bool
    ) -> None:
        self._ranks, self._spec, self._on_gpu = footprints, needs, on_gpu
        self._chunk_size = default_chunk_size(on_gpu)
        self._positions = positions or LIMITS["cache_tokens"]

    def choose_size(self, tokens: int | None, slots: int) -> KVCacheSize:
        """A cache of `tokens`, or else of the default size, with as many of `slots` as there is room for."""
        if tokens is None:
            share = _GPU_SHARE if self._on_gpu else _CPU_SHARE
            slots = self._max_slots(BLOCK_SIZE, slots, share * (_STATE_SHARE if self._spec.windows else 1))
            # More tokens than all running requests can hold would never be used.
            useful = min(slots * self._positions, LIMITS["max_new_tokens"])
            wanted = max(useful, DEFAULT_CACHE_TOKENS) if self._on_gpu else DEFAULT_CACHE_TOKENS
            chosen = KVCacheSize(max(BLOCK_SIZE, self._max_tokens(wanted, slots, share)), slots, self._chunk_size)
        else:
            chosen = KVCacheSize(tokens, self._max_slots(tokens, slots, _GPU_SHARE), self._chunk_size)
        if not self._fits(chosen.tokens, chosen.slots, 1):
            raise self._out_of_memory_error(chosen)
        return chosen

    def total_bytes(self, cache: KVCacheSize) -> int:
        """The cache's size on all ranks together."""
        return sum(footprint.cache_bytes(cache, self._spec) for footprint in self._ranks)

    def _max_slots(self, tokens: int, slots: int, share: float) -> int:
        if not self._spec.recurrent:
            return slots
        counts = range(1, slots + 1)
        return max(1, bisect_right(counts, False, key=lambda count: not self._fits(tokens, count, share)))

    def _max_tokens(self, wanted: int, slots: int, share: float) -> int:
        counts = range(BLOCK_SIZE, wanted + 1, BLOCK_SIZE)
        return BLOCK_SIZE * bisect_right(counts, False, key=lambda count: not self._fits(count, slots, share))

    def _fits(self, tokens: int, slots: int, share: float) -> bool:
        cache, needed = KVCacheSize(tokens, slots, self._chunk_size), Counter[str]()
        for footprint in self._ranks:
            step = footprint.step + footprint.step_per_token * min(cache.tokens, self._positions)
            needed.update(dict.fromkeys(footprint.free, int(step + footprint.cache_bytes(cache, self._spec) / share)))
        return all(needed[limit] <= free for footprint in self._ranks for limit, free in footprint.free.items())

    def _out_of_memory_error(self, cache: KVCacheSize) -> FullpipeError:
        most = self._max_tokens(cache.tokens, cache.slots, _GPU_SHARE)
        free = min(free for footprint in self._ranks for free in footprint.free.values())
        if not most:
            return FullpipeError(
                f"the weights leave {format_bytes(max(free, 0))} free, which is too little for a step and a KV cache; "
                "free some memory, use more devices with --pp, or use --quantize nf4."
            )
        return FullpipeError(
            f"--cache-tokens {cache.tokens} needs {format_bytes(self.total_bytes(cache))} for the KV cache, which does not fit "
            f"beside the weights and a step; use --cache-tokens {most} or less, or leave it out."
        )
