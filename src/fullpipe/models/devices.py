"""From the host to the device, without waiting for the device."""

import os
import shutil
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


def upload(numbers: Sequence[Any] | Tensor, device: torch.device) -> Tensor:
    """`torch.tensor(numbers, device=device)` would wait for all the work that is queued on a GPU."""
    tensor = torch.as_tensor(numbers, device="cpu")
    pinned = tensor.pin_memory() if device.type == "cuda" and torch.cuda.is_available() else tensor
    return pinned.to(device, non_blocking=True)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def can_compile_gpu_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton() and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _has_triton() -> bool:
    """Triton builds its launchers with a C compiler, so it needs one too."""
    return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
