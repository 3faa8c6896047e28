"""The pages of one rank's blocks. Each layer has a pool for its keys and one for its values."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledRow


class KVCache:
    """A pool grows when a turn uses more pages than it has: to twice those, but with no spare past `most_pages`."""

    def __init__(self, most_pages: int) -> None:
        self._most = most_pages
        self.pools: dict[Hashable, Tensor] = {}

    def write(self, name: Hashable, places: Tensor, states: Tensor, pages: int) -> Tensor:
        """`states` has a token in each row. Returns the pool, which has one in each row too."""
        pool = self.pools.get(name)
        if pool is None or len(pool) < pages * BLOCK_SIZE:
            size = max(pages, min(self._most, 2 * pages)) * BLOCK_SIZE
            old, pool = pool, states.new_zeros(size, *states.shape[1:])  # a mask does not hide NaN
            if old is not None:
                pool[: len(old)] = old
            self.pools[name] = pool
        return pool.index_copy_(0, places, states.to(pool.dtype))


def slot_mapping(rows: Sequence[ScheduledRow], kind: int, device: torch.device) -> Tensor:
    spans = (
        (row.block_tables[kind], range(row.num_computed_tokens, row.num_computed_tokens + len(row.tokens)))
        for row in rows
    )
    return torch.tensor(
        [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for table, span in spans for at in span], device=device
    )
