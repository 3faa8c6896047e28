"""The arguments that all attention kernels take: the documents' boundaries, and how queries are scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fullpipe.models.devices import upload


class AttentionParams(NamedTuple):
    scale: float
    window: int | None  # a query sees this many keys at most, its own among them
    softcap: float | None
    dropout: float


# What a backward kernel reads: the output's gradient, query, key, value, the output, and its log-sum-exp.
BackwardInputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Documents:
    """The documents that are packed into a micro-batch's rows."""

    lengths: tuple[int, ...]  # they cover the tokens in order, and none crosses a row; a negative one is padding
    device: torch.device
    # Compiled code reads only these two. Each has an entry a token, so that one graph serves every packing.
    table: Tensor  # on the host: the lengths, then zeros
    starts: Tensor  # on the device: the index of the first token of each token's document; for padding, past the end
    opaque: bool = False  # attention is one op, as it is to the compiler, so that a profiler prices it for any device

    @classmethod
    def from_lengths(cls, lengths: tuple[int, ...], device: torch.device | str) -> "Documents":
        lengths, device = tuple(filter(None, lengths)), torch.device(device)
        *firsts, tokens = accumulate(map(abs, lengths), initial=0)
        table = _host_int32(lengths + (0,) * (tokens - len(lengths)))
        starts = _host_int32(tuple(first if n > 0 else tokens for first, n in zip(firsts, lengths, strict=True)))
        starts = starts.repeat_interleave(table[: len(lengths)].abs(), output_size=tokens)
        return cls(lengths, device, table, upload(starts, device))

    def spans(self, length: int) -> Iterator[tuple[int, int, int]]:
        """Yields the row, start and signed length of each document or run of padding, in rows of this length."""
        for first, size in zip(accumulate(map(abs, self.lengths), initial=0), self.lengths, strict=False):
            row, start = divmod(first, length)
            if start + abs(size) > length:
                raise ValueError(f"the documents {self.lengths} cross the end of a row of {length} tokens")
            yield row, start, size

    @cached_property
    def max_seqlen(self) -> int:
        return max(0, *self.lengths)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """The cumulative lengths of the documents without padding, from 0, as flash attention takes them."""
        return upload(_host_int32(tuple(accumulate((n for n in self.lengths if n > 0), initial=0))), self.device)

    @cached_property
    def unpadded_indices(self) -> Tensor | None:
        """The indices of the tokens that are not padding, or None if there is no padding."""
        if min(self.lengths) > 0:
            return None
        sizes = self.table[: len(self.lengths)]
        return upload((sizes > 0).repeat_interleave(sizes.abs()).nonzero()[:, 0], self.device)


def _host_int32(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")
