"""The choice of the KV cache's size, from what each rank needs and has free. Imports no torch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fullpipe.costs.decoding import CPU_CHUNK_SIZE, max_decode_rows
from fullpipe.errors import FullpipeError
from fullpipe.formatting import format_bytes
from fullpipe.generation.requests import Request
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, KVCacheSpec, blocks_for
from fullpipe.limits import LIMITS

CPU_CACHE_TOKENS = 32768  # the largest default on a CPU
_CHUNK_SHARE = 0.25  # the most of the free memory that a chunk's activations take
_WIDE_CHUNKS = 8  # how many requests a sliding window's pool has room to prefill a GPU's whole chunk for
_RECURRENT_SLOTS = 64  # each holds a state that is as large as thousands of tokens
_GPU_SHARE, _CPU_SHARE = 0.9, 0.25  # of the memory that a step leaves free, what the KV cache takes by default
_STATE_SHARE = 0.33  # the most of that which recurrent states take, if there are keys to cache as well


class KVCacheSize(NamedTuple):
    tokens: int
    slots: int  # how many requests may run at once
    chunk_size: int = CPU_CHUNK_SIZE  # the most tokens that a batch prefills
    is_preallocated: bool = False  # or else its pools grow as they fill

    def num_blocks(self, spec: KVCacheSpec) -> tuple[int, ...]:
        """Returns each cache group's number of blocks. A sliding window needs only the running requests' windows."""
        full, narrow = blocks_for(self.tokens), min(self.chunk_size, CPU_CHUNK_SIZE)
        wide = _WIDE_CHUNKS * blocks_for(self.chunk_size - narrow)
        return tuple(
            min(full, self.slots * (blocks_for(window + narrow) + 2) + wide) if window else full
            for window in ([None] * len(spec.windows) if spec.unchunked_prefill else spec.windows)
        )


def max_running_requests(spec: KVCacheSpec, in_flight: int, chunk_size: int = CPU_CHUNK_SIZE) -> int:
    return _RECURRENT_SLOTS if spec.recurrent else max_decode_rows(chunk_size) * in_flight


def blocks_needed(requests: Sequence[Request], spec: KVCacheSpec) -> int:
    """Returns the KV blocks that the requests take if all run at once. Equal prompts share their full blocks."""
    repeats = Counter(() if spec.recurrent else (request.prompt for request in requests))
    shared = sum((count - 1) * ((len(prompt) - 1) // BLOCK_SIZE) for prompt, count in repeats.items())
    return sum(blocks_for(request.max_length) for request in requests) - shared


class RankMemory(NamedTuple):
    """What memory profiling found on one rank, in bytes."""

    free: dict[str, int]  # under each limit that applies. Ranks that name the same limit share it.
    block_bytes: tuple[int, ...]  # one block of each cache group
    state_bytes: int  # one request's recurrent states
    step: int = 0  # a step's peak, with its CUDA graphs, apart from the next two
    step_per_token: float = 0.0  # what each token of the longest sequence adds to that peak
    step_per_chunk_token: float = 0.0  # and each token of the prefill chunk
    chunk_size: int = CPU_CHUNK_SIZE  # the token budget of the device, if memory allows
    max_tokens: int = LIMITS["cache_tokens"]  # that the attention kernel can address

    def cache_bytes(self, size: KVCacheSize, spec: KVCacheSpec) -> int:
        groups = zip(size.num_blocks(spec), self.block_bytes, strict=True)
        return sum((count + spec.spare_blocks) * each for count, each in groups) + size.slots * self.state_bytes

    def affordable_chunk_size(self) -> int:
        """Returns the device's token budget, halved until a chunk's activations leave most of the memory free."""
        size, room = self.chunk_size, _CHUNK_SHARE * min(self.free.values())
        while size > CPU_CHUNK_SIZE and size * self.step_per_chunk_token > room:
            size //= 2
        return size


class MemoryBudget:
    """The profiled memory of all ranks. Each rank has the same copy, and so chooses the same KV cache size."""

    def __init__(self, ranks: Sequence[RankMemory], spec: KVCacheSpec, max_positions: int | None, on_gpu: bool) -> None:
        self._ranks, self._spec = ranks, spec
        self._on_gpu = on_gpu
        self.chunk_size = min(rank.affordable_chunk_size() for rank in ranks)
        self._max_positions = max_positions or LIMITS["cache_tokens"]

    def choose_size(self, tokens: int | None, slots: int) -> KVCacheSize:
        """Returns a size of `tokens`, or else the default, with as many of `slots` as fit. Raises if it cannot fit."""
        if tokens is None:
            share = _GPU_SHARE if self._on_gpu else _CPU_SHARE
            slots = self._max_slots(BLOCK_SIZE, slots, share * (_STATE_SHARE if self._spec.windows else 1))
            # More tokens than all running requests can hold would never be used.
            useful = min(slots * BLOCK_SIZE * blocks_for(self._max_positions), LIMITS["max_new_tokens"])
            wanted = useful if self._on_gpu else CPU_CACHE_TOKENS
            tokens = max(BLOCK_SIZE, self._max_tokens(wanted, slots, share))
        else:
            slots = self._max_slots(tokens, slots, _GPU_SHARE)
        size = KVCacheSize(tokens, slots, self.chunk_size)
        if self._fits(tokens, slots, share=1):
            return size
        if most := self._max_tokens(tokens, slots, _GPU_SHARE):
            raise FullpipeError(
                f"--cache-tokens {tokens} needs {format_bytes(self.total_bytes(size))} for the KV cache, which does "
                f"not fit beside the weights and a step; use --cache-tokens {most} or less, or leave it out."
            )
        free = min(free for rank in self._ranks for free in rank.free.values())
        raise FullpipeError(
            f"the weights leave {format_bytes(max(free, 0))} free, which is too little for a step and a KV cache; "
            "free some memory, use more devices with --pp, or use --quantize nf4."
        )

    def total_bytes(self, size: KVCacheSize) -> int:
        return sum(rank.cache_bytes(size, self._spec) for rank in self._ranks)

    def _max_slots(self, tokens: int, slots: int, share: float) -> int:
        """Returns how many running requests, up to `slots`, have room for their recurrent states."""
        if not self._spec.recurrent:
            return slots
        return max(1, bisect_right(range(1, slots + 1), False, key=lambda count: not self._fits(tokens, count, share)))

    def _max_tokens(self, wanted: int, slots: int, share: float) -> int:
        """Returns the tokens in the largest KV cache that fits, up to `wanted`."""
        counts = range(BLOCK_SIZE, wanted + 1, BLOCK_SIZE)
        return BLOCK_SIZE * bisect_right(counts, False, key=lambda count: not self._fits(count, slots, share))

    def _fits(self, tokens: int, slots: int, share: float) -> bool:
        """Returns whether such a KV cache takes at most `share` of the memory that a step leaves, on every rank."""
        size, needed = KVCacheSize(tokens, slots, self.chunk_size), Counter[str]()
        if any(tokens > rank.max_tokens for rank in self._ranks):
            return False
        for rank in self._ranks:
            step = rank.step + rank.step_per_token * min(tokens, self._max_positions)
            step += rank.step_per_chunk_token * self.chunk_size
            needed.update(dict.fromkeys(rank.free, int(step + rank.cache_bytes(size, self._spec) / share)))
        return all(needed[limit] <= free for rank in self._ranks for limit, free in rank.free.items())
