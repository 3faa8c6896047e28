"""Chooses the fastest attention kernel that is installed, suits the call, and has passed its trial on this GPU.

Nothing is timed, so a resumed run chooses what the first one did.
"""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from fullpipe.attention.kernels import flex, trials
from fullpipe.attention.kernels.arguments import AttentionSpec
from fullpipe.attention.kernels.base import FusedKernel
from fullpipe.attention.kernels.cudnn import Cudnn
from fullpipe.attention.kernels.flash import Flash2, Flash3, Flash4, TorchFlash
from fullpipe.attention.kernels.fused import CpuFlash, MemoryEfficient
from fullpipe.kernel_guard import Kernel

# The fastest first.
CUDA_KERNELS: tuple[FusedKernel, ...] = (
    Flash3(),
    Flash4(),
    Cudnn(),
    TorchFlash(),
    Flash2(),
    flex.FlexTiles(),
    MemoryEfficient(),
)
_CPU_KERNEL = CpuFlash()
_PLAIN = "plain matmuls"

_T = TypeVar("_T")


def choose_kernel(spec: AttentionSpec, device: torch.device, length: int = 0) -> FusedKernel | None:
    """Returns the kernel for documents that all have this length or, without one, for any. None is plain matmuls."""
    if device.type == "cpu":
        return _CPU_KERNEL if _CPU_KERNEL.supports(spec, device) else None
    guarded = candidates(spec, device)
    return next((kernel for kernel, guard in guarded if kernel.takes(length) and guard.is_usable(device)), None)


def run_fastest(
    run: Callable[[FusedKernel | None], _T], spec: AttentionSpec, device: torch.device, length: int = 0
) -> _T:
    """Returns `run(kernel)` for the chosen kernel. One that raises, on a shape that its trial lacked, is given up."""
    while True:
        kernel = choose_kernel(spec, device, length)
        try:
            return run(kernel)
        except (torch.OutOfMemoryError, torch.AcceleratorError):  # no other kernel would fare better
            raise
        except Exception as error:  # a kernel or its compiler may raise anything
            guard = dict(candidates(spec, device)).get(kernel) if kernel else None
            if guard is None or spec.dropout:  # another kernel's backward would draw another mask
                raise
            guard.reject(device, error)


def uses_flex(spec: AttentionSpec, device: torch.device) -> bool:
    """Returns whether FlexAttention takes the call, which it does only where no fused kernel can."""
    if spec.sliced or not flex.supports(spec, device) or choose_kernel(spec, device):
        return False
    name = f"{flex.FlexTiles.name} ({spec.describe()})"
    return Kernel(name, f"attention runs on {_PLAIN}", trials.try_flex, (spec,)).is_usable(device)


def takes_unpadded(spec: AttentionSpec, device: torch.device) -> bool:
    """Returns whether a kernel takes values of another head size than the keys', which the others need padded."""
    return choose_kernel(spec, device) is not None


def with_padded_heads(spec: AttentionSpec, device: torch.device) -> AttentionSpec:
    """Returns the spec with one head size that every kernel takes. Padding with zeros changes no product."""
    width = max(spec.head_dim, spec.value_dim)
    width += -width % 8 if device.type == "cuda" else 0
    return spec._replace(head_dim=width, value_dim=width)


@cache
def candidates(spec: AttentionSpec, device: torch.device) -> list[tuple[FusedKernel, Kernel]]:
    """Returns each kernel that is meant for this attention on this device, the fastest first, with its guard."""
    if device.type != "cuda" or torch.version.hip:
        return []
    kernels = [kernel for kernel in CUDA_KERNELS if kernel.supports(spec, device)]
    tried = spec._replace(dropout=0.0)  # two kernels draw different masks, so they cannot be compared with dropout
    guarded = []
    for index, kernel in enumerate(kernels):
        fallback = _describe_fallback(spec, device, kernels[index + 1 :])
        guarded.append(
            (kernel, Kernel(f"{kernel.name} ({tried.describe()})", fallback, trials.try_kernel, (kernel, tried)))
        )
    return guarded


def _describe_fallback(spec: AttentionSpec, device: torch.device, slower: list[FusedKernel]) -> str:
    if name := next((kernel.name for kernel in slower if kernel.takes(0)), None):
        return f"attention runs on {name}"
    if spec.head_dim != spec.value_dim:
        return "attention pads its values to the size of its keys"
    has_flex = not spec.sliced and flex.supports(spec, device)
    return f"attention runs on {flex.FlexTiles.name if has_flex else _PLAIN}"
