"""Device helpers: copies to and from a GPU with the fewest syncs, and whether torch.compile can build GPU kernels."""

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


def to_device(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """Returns `tensor.to(device)`. From the host to a GPU it goes through a pinned copy, which avoids a sync."""
    if tensor.is_cpu and device.type == "cuda" and tensor.layout == torch.strided and not tensor.requires_grad:
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device, copy=copy)


def download(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Returns these small tensors on the host, flat and in float64, with one sync for all of them."""
    flat = [to_device(tensor.detach(), device).double().flatten() for tensor in tensors]
    return list(torch.cat(flat).cpu().split([len(part) for part in flat])) if flat else []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def can_compile_gpu_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton() and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _has_triton() -> bool:
    """Returns whether Triton is installed, and also the C compiler with which it builds its launchers."""
    return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
