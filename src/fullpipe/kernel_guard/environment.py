"""What a kernel's verdict depends on besides the kernel: the card, its driver, and the installed software."""

import ctypes
import hashlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

_PACKAGES = (
    *("fullpipe", "torch", "triton", "transformers", "peft", "bitsandbytes"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "nvidia-cutlass-dsl", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
    *("kernels", "liger-kernel", "flash-linear-attention", "causal-conv1d", "mamba-ssm"),
)


@cache
def package_versions() -> dict[str, str]:
    """Returns the version of each installed package that supplies or shapes a kernel."""
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def driver_version() -> tuple[int, int] | None:
    """Returns the newest CUDA release that NVIDIA's driver supports, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    major, minor = torch.cuda.get_device_capability(device)
    driver = driver_version()
    supported = f", driver for CUDA {driver[0]}.{driver[1]}" if driver else ""
    return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor}){supported}"


@cache
def source_digest() -> str:
    """Returns a digest of fullpipe's own source, whose version number does not change with each commit."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
