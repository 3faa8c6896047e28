"""The choice of the KV cache's size, from what each rank needs and has free. Imports no torch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fullpipe.errors import FullpipeError
from fullpipe.formatting import format_bytes
from fullpipe.generation.requests import Request
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, KVCacheSpec, blocks_for
from fullpipe.limits import GPU_PREFILL_CHUNK, LIMITS

CPU_CHUNK_SIZE = 256  # the most tokens that a batch prefills on a CPU, and with prompt logprobs on any device
MAX_PREFILL_ROWS = 64  # in a batch
MAX_DECODE_ROWS = 128  # in a batch, which bounds its logits
DEFAULT_CACHE_TOKENS = 32768  # where the free memory is not measured, and the largest default on a CPU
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
        full = blocks_for(self.tokens)
        return tuple(
            min(full, self.slots * (blocks_for(window + self.chunk_size) + 2)) if window else full
            for window in ([None] * len(spec.windows) if spec.unchunked_prefill else spec.windows)
        )


def default_chunk_size(on_gpu: bool) -> int:
    """Returns the most tokens that a batch prefills. A GPU takes about as long for a few tokens as for hundreds."""
    return GPU_PREFILL_CHUNK if on_gpu else CPU_CHUNK_SIZE


def max_running_requests(spec: KVCacheSpec, in_flight: int) -> int:
    return _RECURRENT_SLOTS if spec.recurrent else MAX_DECODE_ROWS * in_flight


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
    step: int = 0  # a step's peak, apart from what grows with a sequence's length
    step_per_token: float = 0.0  # what each token of the longest sequence adds to that peak

    def cache_bytes(self, size: KVCacheSize, spec: KVCacheSpec) -> int:
        paged = sum(count * each for count, each in zip(size.num_blocks(spec), self.block_bytes, strict=True))
        return paged + size.slots * self.state_bytes


class MemoryBudget:
    """The profiled memory of all ranks. Each rank has the same copy, and so chooses the same KV cache size."""

    def __init__(self, ranks: Sequence[RankMemory], spec: KVCacheSpec, max_positions: int | None, on_gpu: bool) -> None:
        self._ranks, self._spec = ranks, spec
        self._on_gpu, self._chunk_size = on_gpu, default_chunk_size(on_gpu)
        self._max_positions = max_positions or LIMITS["cache_tokens"]

    def choose_size(self, tokens: int | None, slots: int) -> KVCacheSize:
        """Returns a size of `tokens`, or else the default, with as many of `slots` as fit. Raises if it cannot fit."""
        if tokens is None:
            share = _GPU_SHARE if self._on_gpu else _CPU_SHARE
            slots = self._max_slots(BLOCK_SIZE, slots, share * (_STATE_SHARE if self._spec.windows else 1))
            # More tokens than all running requests can hold would never be used.
            useful = min(slots * self._max_positions, LIMITS["max_new_tokens"])
            wanted = max(useful, DEFAULT_CACHE_TOKENS) if self._on_gpu else DEFAULT_CACHE_TOKENS
            tokens = max(BLOCK_SIZE, self._max_tokens(wanted, slots, share))
        else:
            slots = self._max_slots(tokens, slots, _GPU_SHARE)
        size = KVCacheSize(tokens, slots, self._chunk_size)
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
        size, needed = KVCacheSize(tokens, slots, self._chunk_size), Counter[str]()
        for rank in self._ranks:
            step = rank.step + rank.step_per_token * min(tokens, self._max_positions)
            needed.update(dict.fromkeys(rank.free, int(step + rank.cache_bytes(size, self._spec) / share)))
        return all(needed[limit] <= free for rank in self._ranks for limit, free in rank.free.items())
