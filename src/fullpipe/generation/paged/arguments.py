"""What all implementations of attention over the KV cache take."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fullpipe.generation.scheduled_batch import BLOCK_SIZE, ScheduledRow


class AttentionShape(NamedTuple):
    """What a kernel is built for, and tried at."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    scale: float
    softcap: float | None
    has_sinks: bool

    def __str__(self) -> str:
        extras = ", soft cap" * bool(self.softcap) + ", sinks" * self.has_sinks
        return f"{self.heads}/{self.kv_heads} heads of {self.head_dim}, {str(self.dtype).rpartition('.')[2]}{extras}"


class PagedBatch(NamedTuple):
    """Where a batch's rows lie in one cache group. Only `lengths` is on the host, and a decode step's are all 1."""

    block_tables: Tensor  # [rows, width], in int32. Entries that a row does not use are valid blocks too.
    positions: Tensor  # of each new token
    lengths: Sequence[int]  # each row's number of new tokens
    num_blocks: int  # in each pool
    window: int | None  # a query sees this many keys at most, its own among them


# Takes the query [tokens, heads, d], the pools of keys and values [slots, KV heads, d], and the sinks, if any.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
# Does the work that a batch's like layers share. For a decode step it copies nothing from the host.
PagedKernel = Callable[[AttentionShape, PagedBatch], Attend]


def pack_rows(rows: Sequence[ScheduledRow]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Returns the rows' tokens and block tables, as [2 + cache groups, tokens] and [cache groups, rows, width].

    A token's column holds its id, its position, and its slot in each cache group's pools.
    """
    width = max(len(table) for row in rows for table in row.block_tables)
    tables = np.zeros((len(rows[0].block_tables), len(rows), width), np.int32)
    is_used = np.arange(width) < np.array([[len(row.block_tables[0])] for row in rows])
    for group, table in enumerate(tables):
        table[is_used] = np.fromiter(chain.from_iterable(row.block_tables[group] for row in rows), np.int32)
    tables.clip(min=0, out=tables)  # a kernel may load a freed block beside the window, and then mask it
    ids = np.array([token for row in rows for token in row.tokens], np.int64)
    positions = np.array([position for row in rows for position in row.positions], np.int64)
    row_of_token = np.arange(len(rows)).repeat([len(row.tokens) for row in rows])
    slots = tables[:, row_of_token, positions // BLOCK_SIZE].astype(np.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
    return np.ascontiguousarray(np.vstack([ids, positions, slots])), tables
