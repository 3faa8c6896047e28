"""Chooses the grouped matmul of a stack of experts, so that it needs no sync on any GPU.

torch's is one kernel only for bf16 on Hopper and on Blackwell's datacenter cards. Elsewhere it copies the offsets to
the host and loops over the experts, and there a Triton kernel takes its place.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.kernel_guard import Kernel, assert_matches
from fullpipe.models import matmul as cpu
from fullpipe.models.devices import can_compile_gpu_kernels
from fullpipe.models.precision import add_gradient, get_master

_TRIAL_OFFSETS = (0, 1, 200, 200, 333)  # of groups that are empty, shorter than a tile, and longer
_TRIAL_ROWS = 340


@dataclass(frozen=True)
class GroupedMatmul:
    """torch's grouped matmul."""

    loops_on_host: bool = False
    zeroes_idle: bool = False  # whether to clear the gradient of each expert that has no token

    def multiply(self, input: Tensor, stack: Tensor, offs: Tensor) -> Tensor:
        """Returns each expert's rows of the input times its matrix."""
        return nn.functional.grouped_mm(input, stack, offs=offs)

    def weight_grad(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        """Returns the stack of `left.T @ right` over each expert's rows."""
        grad = nn.functional.grouped_mm(left.t(), right, offs=offs)
        if self.zeroes_idle:
            grad.masked_fill_((offs.diff(prepend=offs.new_zeros(1)) == 0)[:, None, None], 0)
        return grad

    def accumulate_weight_grad(self, weight: Tensor, left: Tensor, right: Tensor, offs: Tensor) -> None:
        # Unlike `addmm`, the grouped matmul can neither add to its output nor widen it.
        add_gradient(weight, self.weight_grad(left, right, offs))


@dataclass(frozen=True)
class CpuGroupedMatmul(GroupedMatmul):
    """A loop over the experts on the CPU's fastest matmul, or torch's own loop where that has none faster."""

    loops_on_host: bool = True

    def multiply(self, input: Tensor, stack: Tensor, offs: Tensor) -> Tensor:
        if not cpu.choose_kernel(input, stack[0]):
            return super().multiply(input, stack, offs)
        output = input.new_zeros(len(input), stack.shape[2])
        for rows, matrix in zip(_groups(offs.tolist()), stack, strict=True):
            output[rows] = cpu.mm(input[rows], matrix)
        return output

    def weight_grad(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        if not cpu.choose_kernel(left.t(), right):
            return super().weight_grad(left, right, offs)
        grad = left.new_empty(len(offs), left.shape[1], right.shape[1])
        for rows, matrix in zip(_groups(offs.tolist()), grad, strict=True):
            matrix.copy_(cpu.mm(left[rows].t(), right[rows]))
        return grad


def _groups(offsets: Iterable[int]) -> list[slice]:
    return [slice(*span) for span in pairwise((0, *offsets))]


@dataclass(frozen=True)
class TritonGroupedMatmul(GroupedMatmul):
    tile_rows: int = 64

    def multiply(self, input: Tensor, stack: Tensor, offs: Tensor) -> Tensor:
        from fullpipe.backward.grouped_triton import multiply

        return multiply(input, stack, offs, self.tile_rows)

    def weight_grad(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        from fullpipe.backward.grouped_triton import accumulate

        grad = left.new_zeros(len(offs), left.shape[1], right.shape[1])
        accumulate(grad, left, right, offs)
        return grad

    def accumulate_weight_grad(self, weight: Tensor, left: Tensor, right: Tensor, offs: Tensor) -> None:
        from fullpipe.backward.grouped_triton import accumulate

        master = get_master(weight)
        if master.grad is None:
            master.grad = torch.zeros_like(master, memory_format=torch.contiguous_format)
        if master.grad.is_contiguous():
            accumulate(master.grad, left, right, offs)
        else:
            super().accumulate_weight_grad(weight, left, right, offs)


def modules_with_stacks(model: nn.Module) -> Iterator[tuple[Any, list[Tensor]]]:
    """Yields each module that holds its experts' matrices in stacks, with those stacks."""
    for module in model.modules():
        stacks: list[Tensor] = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
        if stacks and hasattr(module, "num_experts"):
            yield module, stacks


def choose_grouped_matmul(
    experts: int, stacks: Iterable[Tensor], dtype: torch.dtype, device: torch.device
) -> GroupedMatmul:
    """Returns the grouped matmul for one layer's stacks in `dtype`, after a trial if it is Triton's."""
    if device.type != "cuda":
        return CpuGroupedMatmul()
    major = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    is_one_kernel = dtype == torch.bfloat16 and major in (9, 10)
    if not is_one_kernel and dtype != torch.float64 and can_compile_gpu_kernels(device):
        # A tile holds rows of one expert only, and the more experts there are, the fewer rows each has.
        matmul = TritonGroupedMatmul(tile_rows=128 if experts <= 32 else 64)
        shapes = tuple(sorted({tuple(stack.shape[1:]) for stack in stacks}))
        sizes = " and ".join("×".join(map(str, shape)) for shape in shapes)
        name = f"The Triton grouped matmul for experts of {sizes} in {str(dtype).removeprefix('torch.')}"
        if Kernel(name, "torch loops over the experts", _trial, (matmul, shapes, dtype)).is_usable(device):
            return matmul
    # Only Hopper's kernel is known to write the gradient of an empty group (pytorch/pytorch#172439).
    return GroupedMatmul(loops_on_host=not is_one_kernel, zeroes_idle=major != 9)


def _trial(
    device: torch.device, matmul: GroupedMatmul, shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype
) -> None:
    """Compares all three products of each stack, the weight's in both dtypes, with one fp32 matmul per expert."""
    offs = torch.tensor(_TRIAL_OFFSETS, dtype=torch.int32, device=device)
    groups = _groups(_TRIAL_OFFSETS)
    tolerance = 1e-2 if dtype.itemsize == 2 else 2e-3  # the latter allows for TF32
    for height, width in shapes:
        stack = torch.randn(len(groups), height, width, dtype=dtype, device=device)
        left, right = (torch.randn(_TRIAL_ROWS, size, dtype=dtype, device=device) for size in (height, width))
        for rows, matrices in ((left, stack), (right, stack.mT)):
            expected = torch.cat([rows[group].float() @ matrices[i].float() for i, group in enumerate(groups)])
            assert_matches("the product", matmul.multiply(rows, matrices, offs)[: len(expected)], expected, tolerance)
        expected = torch.stack([left[group].float().t() @ right[group].float() for group in groups])
        assert_matches("the weight gradient", matmul.weight_grad(left, right, offs), expected, tolerance)
        master = torch.empty_like(expected)
        master.grad = expected.clone()
        matmul.accumulate_weight_grad(master, left, right, offs)
        assert_matches("the accumulated weight gradient", master.grad, 2 * expected, tolerance)
