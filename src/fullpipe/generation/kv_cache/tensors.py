"""The KV cache's tensors on one rank."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledRow
from fullpipe.models.devices import upload


class KVCache:
    """A pool of keys and a pool of values for each of this rank's layers, and the requests' recurrent states.

    A pool that is too small grows to twice the blocks in use, but has no spare ones past `max_blocks`.
    """

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self.pools: dict[Hashable, Tensor] = {}  # each has a token in each row
        self.recurrent_states: dict[tuple[int, int], dict[int, Any]] = {}  # by stage and slot, and then by layer

    def write(self, name: Hashable, slots: Tensor, states: Tensor, num_blocks: int) -> Tensor:
        """Writes one key or value per token to the rows `slots` of a pool of at least `num_blocks`, and returns it."""
        pool = self.pools.get(name)
        if pool is None or len(pool) < num_blocks * BLOCK_SIZE:
            size = max(num_blocks, min(self._max_blocks, 2 * num_blocks)) * BLOCK_SIZE
            old, pool = pool, states.new_zeros(size, *states.shape[1:])  # a mask does not hide NaN
            if old is not None:
                pool[: len(old)] = old
            self.pools[name] = pool
        return pool.index_copy_(0, slots, states.to(pool.dtype))


def slot_mapping(rows: Sequence[ScheduledRow], group: int, device: torch.device) -> Tensor:
    """Returns, for each new token of `rows`, its index in the pools of one cache group."""
    slots = [
        row.block_tables[group][position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        for row in rows
        for position in row.positions
    ]
    return upload(slots, device)
