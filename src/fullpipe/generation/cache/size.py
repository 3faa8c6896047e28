"""How large the KV cache may be, given what each rank needs and has. Imports no torch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fullpipe.errors import FullpipeError
from fullpipe.generation.requests import Request
from fullpipe.generation.turn import CHUNK, GPU_CHUNK, MOST_ROWS, PAGE, Needs, pages_for
from fullpipe.limits import LIMITS
from fullpipe.report.numbers import size

CACHE_TOKENS = 32768  # the default where the free memory is not measured, and the largest default on a CPU
_RECURRENT_SLOTS = 64  # each holds a state that is as large as thousands of tokens
_GPU_SHARE, _CPU_SHARE = 0.9, 0.25  # of the memory that a step leaves free, what the cache takes by default
_STATE_SHARE = 0.33  # the most of that which recurrent states take, if there are keys to cache as well


class CacheSize(NamedTuple):
    tokens: int
    slots: int  # how many requests may run at once
    chunk: int = CHUNK  # the most tokens that a turn prefills
    is_reserved: bool = False  # or else its pools grow as they fill

    def pages(self, needs: Needs) -> tuple[int, ...]:
        """The pages in each pool. A sliding window's pool needs no more than all running requests' windows."""
        whole, chunk = pages_for(self.tokens), self.chunk
        return tuple(
            min(whole, self.slots * (pages_for(window + chunk) + 2)) if window and not needs.whole_prompts else whole
            for window in needs.windows
        )


def default_chunk(on_gpu: bool) -> int:
    """A GPU's turn takes about the same time for a few tokens as for hundreds."""
    return GPU_CHUNK if on_gpu else CHUNK


def most_slots(needs: Needs, in_flight: int) -> int:
    return _RECURRENT_SLOTS if needs.recurrent else MOST_ROWS * in_flight


def pages_needed(requests: Sequence[Request], needs: Needs) -> int:
    """The pages that these requests take if all run at once. Answers to one prompt share its full pages."""
    repeats = Counter(() if needs.recurrent else (request.prompt for request in requests))
    shared = sum((count - 1) * ((len(prompt) - 1) // PAGE) for prompt, count in repeats.items())
    return sum(pages_for(request.longest) for request in requests) - shared


class Footprint(NamedTuple):
    """One rank's memory, in bytes."""

    free: dict[str, int]  # under each limit that applies. Ranks that name the same limit share it.
    page: tuple[int, ...]  # a page of each pool
    state: int  # one request's recurrent states
    step: int = 0  # a step's peak, apart from what grows with a sequence's length
    step_per_token: float = 0.0  # what each token of the longest sequence adds to that peak

    def cache(self, cache: CacheSize, needs: Needs) -> int:
        paged = sum(count * each for count, each in zip(cache.pages(needs), self.page, strict=True))
        return paged + cache.slots * self.state


class Budget:
    """The memory of all ranks. Each builds it from the same footprints, and so chooses the same size."""

    def __init__(self, footprints: Sequence[Footprint], needs: Needs, positions: int | None, on_gpu: bool) -> None:
        self._footprints, self._needs, self._on_gpu = footprints, needs, on_gpu
        self._chunk = default_chunk(on_gpu)
        self._positions = positions or LIMITS["cache_tokens"]

    def choose(self, tokens: int | None, slots: int) -> CacheSize:
        """A cache of `tokens`, or else of the default size, with as many of `slots` as there is room for."""
        if tokens is None:
            share = _GPU_SHARE if self._on_gpu else _CPU_SHARE
            slots = self._most_slots(PAGE, slots, share * (_STATE_SHARE if self._needs.windows else 1))
            # More tokens than all running requests can hold would never be used.
            useful = min(slots * self._positions, LIMITS["max_new_tokens"])
            wanted = max(useful, CACHE_TOKENS) if self._on_gpu else CACHE_TOKENS
            chosen = CacheSize(max(PAGE, self._most_tokens(wanted, slots, share)), slots, self._chunk)
        else:
            chosen = CacheSize(tokens, self._most_slots(tokens, slots, _GPU_SHARE), self._chunk)
        if not self._fits(chosen.tokens, chosen.slots, 1):
            raise self._refusal(chosen)
        return chosen

    def bytes_of(self, cache: CacheSize) -> int:
        """The cache's size on all ranks together."""
        return sum(footprint.cache(cache, self._needs) for footprint in self._footprints)

    def _most_slots(self, tokens: int, slots: int, share: float) -> int:
        if not self._needs.recurrent:
            return slots
        counts = range(1, slots + 1)
        return max(1, bisect_right(counts, False, key=lambda count: not self._fits(tokens, count, share)))

    def _most_tokens(self, wanted: int, slots: int, share: float) -> int:
        counts = range(PAGE, wanted + 1, PAGE)
        return PAGE * bisect_right(counts, False, key=lambda count: not self._fits(count, slots, share))

    def _fits(self, tokens: int, slots: int, share: float) -> bool:
        cache, needed = CacheSize(tokens, slots, self._chunk), Counter[str]()
        for footprint in self._footprints:
            step = footprint.step + footprint.step_per_token * min(cache.tokens, self._positions)
            needed.update(dict.fromkeys(footprint.free, int(step + footprint.cache(cache, self._needs) / share)))
        return all(needed[limit] <= free for footprint in self._footprints for limit, free in footprint.free.items())

    def _refusal(self, cache: CacheSize) -> FullpipeError:
        most = self._most_tokens(cache.tokens, cache.slots, _GPU_SHARE)
        free = min(free for footprint in self._footprints for free in footprint.free.values())
        if not most:
            return FullpipeError(
                f"the weights leave {size(max(free, 0))} free, which is too little for a step and a KV cache; "
                "free some memory, use more devices with --pp, or use --quantize nf4."
            )
        return FullpipeError(
            f"--cache-tokens {cache.tokens} needs {size(self.bytes_of(cache))} for the KV cache, which does not fit "
            f"beside the weights and a step; use --cache-tokens {most} or less, or leave it out."
        )
