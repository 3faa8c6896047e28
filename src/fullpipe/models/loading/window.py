"""Windows: the slice of a weight that one rank holds."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

Window = tuple[int, int, int]  # dim, start and length, as for `Tensor.narrow`
Windows = Mapping[str, Window]

NO_WINDOWS: Windows = MappingProxyType({})
_MAX_ROW_GAP = 256  # unwanted rows that are read to save a second read


def copy_window(tensor: Tensor, window: Window | None) -> Tensor:
    """Returns a copy of the window, which does not keep the rest alive, or the tensor itself if there is no window."""
    if window is None:
        return tensor
    return tensor.detach().narrow(*window).clone(memory_format=torch.contiguous_format)


def read_rows(read: Callable[[Window], Tensor], rows: Sequence[int]) -> Tensor:
    """Returns these rows of a weight, in this order. `read` reads one window, and nearby rows share a window."""
    runs: list[list[int]] = []
    for row in sorted(set(rows)):
        if not runs or row - runs[-1][-1] > _MAX_ROW_GAP:
            runs.append([])
        runs[-1].append(row)
    found: dict[int, Tensor] = {}
    for run in runs:
        values = read((0, run[0], run[-1] - run[0] + 1))
        found |= {row: values[row - run[0]] for row in run}
    return torch.stack([found[row] for row in rows])


def window_shape(shape: Sequence[int], window: Window | None) -> tuple[int, ...]:
    """Returns the shape of a window in a tensor of `shape`. Raises, as `narrow` does, if it lies outside."""
    return tuple(shape if window is None else torch.empty(shape, device="meta").narrow(*window).shape)
