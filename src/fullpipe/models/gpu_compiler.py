"""Whether torch.compile can make kernels for a GPU on this machine."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def can_compile(device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton() and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _has_triton() -> bool:
    """Triton builds its launchers with a C compiler, so it needs one too."""
    return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
