"""Who uses which page of the cache. Holds no tensors.

A full page is known by a digest of all tokens up to its end, so requests with a common prefix share it. Once no request
uses it, it counts as free, but can still be found until its room is needed.
"""

import hashlib
import heapq
from array import array
from collections.abc import Sequence


def hash_block(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """A `thrifty` pool forgets a page sooner than it grows."""

    def __init__(self, count: int, thrifty: bool = False) -> None:
        self.num_blocks, self._evicts_before_growing, self.num_created = count, thrifty, 0
        self.ref_counts: dict[int, int] = {}
        self._empty: list[int] = []
        self._evictable: dict[int, None] = {}  # those that can still be found, the oldest first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.ref_counts)

    def allocate(self) -> int:
        if self._empty:
            page = heapq.heappop(self._empty)
        elif self.num_created < self.num_blocks and not (self._evicts_before_growing and self._evictable):
            page, self.num_created = self.num_created, self.num_created + 1
        else:
            del self._evictable[page := next(iter(self._evictable))]
            del self._block_by_hash[self._hash_by_block.pop(page)]
        self.ref_counts[page] = 1
        return page

    def find_cached(self, name: bytes) -> int | None:
        return self._block_by_hash.get(name)

    def add_reference(self, page: int) -> None:
        self._evictable.pop(page, None)
        self.ref_counts[page] = self.ref_counts.get(page, 0) + 1

    def register_hash(self, page: int, name: bytes) -> None:
        if name not in self._block_by_hash:
            self._block_by_hash[name], self._hash_by_block[page] = page, name

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if not self.ref_counts[page]:
            del self.ref_counts[page]
            if page in self._hash_by_block:
                self._evictable[page] = None
            else:
                heapq.heappush(self._empty, page)
