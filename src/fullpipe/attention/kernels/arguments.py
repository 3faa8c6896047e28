"""The arguments that all attention kernels take: the documents' boundaries, and how queries are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fullpipe.models.devices import upload

_PADDING_RUN = 256  # a varlen kernel takes padding as documents of this length at most, which cost next to nothing


class AttentionParams(NamedTuple):
    scale: float
    window: int | None  # a query sees this many keys at most, its own among them
    softcap: float | None
    dropout: float


class AttentionSpec(NamedTuple):
    """All that decides which kernels can run a layer's attention, apart from the micro-batch's shape."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    sliced: bool = False  # whether queries also attend to an earlier slice or a shared prefix
    deterministic: bool = False  # whether `torch.use_deterministic_algorithms` is on

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, sliced: bool) -> "AttentionSpec":
        """Returns the spec of a call on [rows, length, heads, d] tensors."""
        sizes = query.shape[2], key.shape[2], query.shape[3], value.shape[3]
        deterministic = torch.are_deterministic_algorithms_enabled()
        return cls(*sizes, query.dtype, params.window, params.softcap, params.dropout, sliced, deterministic)

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in (torch.bfloat16, torch.float16)

    def describe(self) -> str:
        size = self.head_dim if self.head_dim == self.value_dim else f"{self.head_dim}+{self.value_dim}"
        parts = (
            f"{self.heads}/{self.kv_heads} heads of {size}",
            str(self.dtype).removeprefix("torch."),
            self.window and f"window {self.window}",
            self.softcap and f"soft cap {self.softcap:g}",
            self.sliced and "prefixes",
            self.deterministic and "deterministic",
        )
        return ", ".join(part for part in parts if isinstance(part, str))


# What a backward kernel reads: the output's gradient, query, key, value, the output, and its log-sum-exp.
BackwardInputs = Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class Documents:
    """The documents that are packed into a micro-batch's rows."""

    lengths: tuple[int, ...]  # they cover the tokens in order, and none crosses a row; a negative one is padding
    device: torch.device
    # Compiled code reads only these two. Each has an entry a token, so that one graph serves every packing.
    table: Tensor  # on the host: the lengths, then zeros
    starts: Tensor  # on the device: the index of the first token of each token's document; for padding, past the end
    opaque: bool = False  # attention is one op, as it is to the compiler, so that a profiler prices it for any device
    in_tree: bool = False  # whether documents may continue a prefix, or be one

    @classmethod
    def from_lengths(cls, lengths: tuple[int, ...], device: torch.device | str, in_tree: bool = False) -> "Documents":
        lengths, device = tuple(filter(None, lengths)), torch.device(device)
        *firsts, tokens = accumulate(map(abs, lengths), initial=0)
        table = _host_int32(lengths + (0,) * (tokens - len(lengths)))
        starts = _host_int32(tuple(first if n > 0 else tokens for first, n in zip(firsts, lengths, strict=True)))
        starts = starts.repeat_interleave(table[: len(lengths)].abs(), output_size=tokens)
        return cls(lengths, device, table, upload(starts, device), in_tree=in_tree)

    def spans(self, length: int) -> Iterator[tuple[int, int, int]]:
        """Yields the row, start and signed length of each document or run of padding, in rows of this length."""
        for first, size in zip(accumulate(map(abs, self.lengths), initial=0), self.lengths, strict=False):
            row, start = divmod(first, length)
            if start + abs(size) > length:
                raise ValueError(f"the documents {self.lengths} cross the end of a row of {length} tokens")
            yield row, start, size

    @cached_property
    def common_length(self) -> int:
        """The length of the documents if they all have the same one and there is no padding, or else 0."""
        return max(self.lengths[0], 0) if len(set(self.lengths)) == 1 else 0

    @cached_property
    def max_seqlen(self) -> int:
        return max(self._sequence_lengths)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """The cumulative lengths of the documents and runs of padding, from 0, as flash attention takes them."""
        return upload(_host_int32(tuple(accumulate(self._sequence_lengths, initial=0))), self.device)

    @cached_property
    def padding_indices(self) -> Tensor | None:
        """The indices of the padding tokens, or None if there are none."""
        if min(self.lengths) > 0:
            return None
        sizes = self.table[: len(self.lengths)]
        return upload((sizes < 0).repeat_interleave(sizes.abs()).nonzero()[:, 0], self.device)

    @cached_property
    def _sequence_lengths(self) -> list[int]:
        lengths = []
        for size in self.lengths:
            lengths += [size] if size > 0 else [min(left, _PADDING_RUN) for left in range(-size, 0, -_PADDING_RUN)]
        return lengths


def _host_int32(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")
