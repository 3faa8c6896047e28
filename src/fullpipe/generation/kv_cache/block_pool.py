"""Allocation of the KV cache's blocks, with prefix caching. Holds no tensors.

A full block is known by a hash of all tokens up to its end, so requests with a common prefix share it. Once no request
uses it, it counts as free, but can still be found until it is evicted.
"""

import heapq


class BlockPool:
    """The reference-counted block ids of one cache group, and its prefix cache."""

    def __init__(self, num_blocks: int, evicts_before_growing: bool = False) -> None:
        self.num_blocks = num_blocks
        self.num_created = 0  # the ids below this have been used, so the tensors must hold them
        self.ref_counts: dict[int, int] = {}  # of the blocks in use
        self._evicts_before_growing = evicts_before_growing
        self._empty: list[int] = []
        self._evictable: dict[int, None] = {}  # free blocks that are still in the prefix cache, the oldest first
        self.block_by_hash: dict[bytes, int] = {}  # the prefix cache
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.ref_counts)

    def allocate(self) -> int:
        """Returns a free block's id, evicting the least recently used cached block if need be."""
        if self._empty:
            block = heapq.heappop(self._empty)
        elif self.num_created < self.num_blocks and not (self._evicts_before_growing and self._evictable):
            block = self.num_created
            self.num_created += 1
        else:
            block = next(iter(self._evictable))
            del self._evictable[block], self.block_by_hash[self._hash_by_block.pop(block)]
        self.ref_counts[block] = 1
        return block

    def add_reference(self, block: int) -> None:
        self._evictable.pop(block, None)
        self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def register_hash(self, block: int, block_hash: bytes) -> None:
        """Enters a full block in the prefix cache, unless that already has an equal one."""
        if block_hash not in self.block_by_hash:
            self.block_by_hash[block_hash], self._hash_by_block[block] = block, block_hash

    def release(self, block: int) -> None:
        self.ref_counts[block] -= 1
        if not self.ref_counts[block]:
            del self.ref_counts[block]
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                heapq.heappush(self._empty, block)
