"""The slice of a weight that one rank holds."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

Window = tuple[int, int, int]  # dim, start and length, as for `Tensor.narrow`
Windows = Mapping[str, Window]

NO_WINDOWS: Windows = MappingProxyType({})
_MAX_ROW_GAP = 256  # rows that are read for nothing to save a second read


def copy_window(tensor: Tensor, window: Window | None) -> Tensor:
    """A copy of the slice, which does not keep the rest alive. With no window, the tensor itself."""
    if window is None:
        return tensor
    return tensor.detach().narrow(*window).clone(memory_format=torch.contiguous_format)


def read_rows(read: Callable[[Window], Tensor], rows: Sequence[int]) -> Tensor:
    """These rows of a weight, in this order. `read` gives a window of it, and rows that lie close share one."""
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
    """Raises, as `cut` does, if the window lies outside the shape."""
    return tuple(shape if window is None else torch.empty(shape, device="meta").narrow(*window).shape)
