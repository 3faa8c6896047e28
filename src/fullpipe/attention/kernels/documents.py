"""Where the documents of a micro-batch lie, worked out on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from fullpipe.models.devices import upload


@dataclass(frozen=True, eq=False)
class Documents:
    """`lengths` cover the rows' tokens in order, and none crosses a row. A negative one is padding."""

    lengths: tuple[int, ...]
    device: torch.device
    # Compiled code reads only these two. Each has an entry a token, so that one graph serves every packing.
    table: Tensor  # on the host: the lengths, then zeros
    starts: Tensor  # on the device: the index of the first token of each token's document; for padding, past the end
    opaque: bool = False  # attention is one op, as it is to the compiler, so that a profiler prices it for any device

    @classmethod
    def from_lengths(cls, lengths: tuple[int, ...], device: torch.device | str) -> "Documents":
        lengths, device = tuple(filter(None, lengths)), torch.device(device)
        *firsts, tokens = accumulate(map(abs, lengths), initial=0)
        table = _on_host(lengths + (0,) * (tokens - len(lengths)))
        starts = _on_host(tuple(first if n > 0 else tokens for first, n in zip(firsts, lengths, strict=True)))
        starts = starts.repeat_interleave(table[: len(lengths)].abs(), output_size=tokens)
        return cls(lengths, device, table, upload(starts, device))

    def spans(self, length: int) -> Iterator[tuple[int, int, int]]:
        """The row, start and signed length of each document or run of padding, in rows of this length."""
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
        """Where each document starts once the padding is taken out, and where the last one ends."""
        return upload(_on_host(tuple(accumulate((n for n in self.lengths if n > 0), initial=0))), self.device)

    @cached_property
    def unpadded_indices(self) -> Tensor | None:
        """The indices of the tokens that are no padding, or None if all are."""
        if min(self.lengths) > 0:
            return None
        sizes = self.table[: len(self.lengths)]
        return upload((sizes > 0).repeat_interleave(sizes.abs()).nonzero()[:, 0], self.device)


def _on_host(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")
