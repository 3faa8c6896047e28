"""Device helpers: host-to-device copies without a sync, and whether torch.compile can build GPU kernels."""

import os
import shutil
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


def upload(numbers: Sequence[Any] | Tensor, device: torch.device) -> Tensor:
    """Copies `numbers` to the device through pinned memory. `torch.tensor(numbers, device=device)` would sync."""
    tensor = torch.as_tensor(numbers, device="cpu")
    pinned = tensor.pin_memory() if device.type == "cuda" and torch.cuda.is_available() else tensor
    return pinned.to(device, non_blocking=True)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def can_compile_gpu_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton() and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _has_triton() -> bool:
    """Returns whether Triton is installed, and also the C compiler with which it builds its launchers."""
    return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
