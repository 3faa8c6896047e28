"""The matmuls of linear layers, on the fastest kernel that a CPU has. Other devices use torch's own.

    fp32, on an AMD CPU with AVX-512     oneDNN, as MKL leaves half of such a CPU's vector width unused
    fp32, few rows, on any AMD CPU       a part of the weight for each thread, as MKL would use only one thread
    bf16, where oneDNN has no kernel     in fp32, tile by tile, as torch's fallback is a scalar loop

The choice follows from the CPU's kind, the threads and the shapes, never from a timing, so resuming stays bit-equal.
`torch.backends.mkldnn.enabled = False` leaves every matmul to torch. Autograd cannot differentiate these functions.
"""

from collections.abc import Callable
from functools import cache
from itertools import product

import torch
from torch import Tensor, nn

from fullpipe.models import compat

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # returns `left @ right + bias`

_MIN_PRODUCTS = 1 << 20  # below which the call or the conversion costs more than it gains
_MIN_SPLIT_WEIGHT = 1 << 16  # values, below which splitting it costs more than it gains
_FEW_ROWS, _FEW_ROWS_ON_ONE_THREAD = range(1, 65), range(2, 5)
_TILE = 1024  # rows and columns, so that the fp32 copies take 12 MB however large the matrices are
_PLAIN_TYPES = (Tensor, nn.Parameter)  # a subclass, such as a DTensor, has matmuls of its own


@cache
def is_amd() -> bool:
    name: str = torch.cpu.get_capabilities().get("cpu_name", "")
    return name.startswith("AMD")


@cache
def prefers_onednn() -> bool:
    """Returns whether oneDNN is faster than torch's BLAS in fp32 on this CPU. With AVX2 alone it is a little slower."""
    return is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


@cache
def lacks_bf16() -> bool:
    """Returns whether torch has no fast bf16 matmul on this CPU."""
    return not (torch.backends.mkldnn.is_available() and compat.onednn_has_bf16())


def choose_kernel(left: Tensor, right: Tensor) -> Kernel | None:
    """Returns a faster kernel than torch's for `left` times `right` or its transpose, if there is one."""
    if not left.is_cpu:
        return None
    kernel: Kernel
    if left.dtype == torch.float32 and prefers_onednn():
        kernel = _onednn
    elif left.dtype == torch.bfloat16 and lacks_bf16():
        kernel = _widened
    else:
        return None
    rows = _count_rows(left)
    return kernel if rows > 1 and rows * right.numel() >= _MIN_PRODUCTS and _may_replace(left, right) else None


def choose_linear_kernel(input: Tensor, weight: Tensor) -> Kernel | None:
    """Returns a faster kernel than torch's for `F.linear(input, weight)`, if there is one."""
    if kernel := choose_kernel(input, weight):
        return kernel
    if not (input.is_cpu and input.dtype == torch.float32 and is_amd() and weight.numel() >= _MIN_SPLIT_WEIGHT):
        return None
    has_few_rows = _count_rows(input) in (_FEW_ROWS if torch.get_num_threads() > 1 else _FEW_ROWS_ON_ONE_THREAD)
    return _split_weight if has_few_rows and weight.is_contiguous() and _may_replace(input, weight) else None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear(input, weight, bias)`."""
    if kernel := choose_linear_kernel(input, weight):
        return kernel(as_matrix(input), weight.t(), bias).view(*input.shape[:-1], len(weight))
    return nn.functional.linear(input, weight, bias)


def mm(left: Tensor, right: Tensor) -> Tensor:
    """Returns `torch.mm(left, right)`."""
    kernel = choose_kernel(left, right)
    return kernel(left, right, None) if kernel else torch.mm(left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total` in place, with no large temporary. Only a kernel of ours can widen bf16."""
    kernel = choose_kernel(left, right)
    if kernel is None:
        total.addmm_(left, right)
    elif kernel is _widened:
        for rows, columns in product(_tiles(len(left)), _tiles(right.shape[1])):
            total[rows, columns] += _fp32_product(left[rows], right[:, columns])
    else:
        for rows in _tiles(len(left)):  # oneDNN cannot add to its output
            total[rows] += kernel(left[rows], right, None)


def as_matrix(tensor: Tensor) -> Tensor:
    """Returns the tensor with all its leading dimensions as one."""
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def _count_rows(tensor: Tensor) -> int:
    return tensor.numel() // max(tensor.shape[-1], 1)


def _may_replace(left: Tensor, right: Tensor) -> bool:
    is_plain = type(left) in _PLAIN_TYPES and type(right) in _PLAIN_TYPES and left.dtype == right.dtype
    return is_plain and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


def _split_weight(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies as a batch, which is run in parallel. The weight goes first, which is also faster for a few rows."""
    inner, columns = right.shape
    parts = next(count for count in range(torch.get_num_threads(), 0, -1) if columns % count == 0)
    batched = torch.bmm(right.t().view(parts, -1, inner), left.t().expand(parts, -1, -1))
    output = batched.view(columns, -1).t().contiguous()
    return output if bias is None else output.add_(bias)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    weight = right.t()
    is_dense = weight.is_contiguous() or right.is_contiguous()  # other strides would get its reference kernel
    return compat.onednn_linear(left, weight if is_dense else weight.contiguous(), bias)


def _widened(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    output = left.new_empty(len(left), right.shape[1])
    for rows, columns in product(_tiles(len(left)), _tiles(right.shape[1])):
        tile = _fp32_product(left[rows], right[:, columns])
        output[rows, columns] = tile if bias is None else tile.add_(bias[columns])
    return output


def _fp32_product(left: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    for inner in _tiles(len(right)):
        total.addmm_(left[:, inner].float(), right[inner].float())
    return total


def _tiles(length: int) -> list[slice]:
    return [slice(start, start + _TILE) for start in range(0, length, _TILE)]
