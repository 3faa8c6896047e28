"""Refuses to fall back to the CPU on a machine whose GPUs torch cannot use."""

import ctypes
import logging
import os
from functools import cache

import torch

from fullpipe.errors import FullpipeError
from fullpipe.kernel_guard.environment import driver_version

_NO_GPU = (34, 100)  # cuInit's errors for the toolkit's stub of a driver, and for a machine without a visible GPU
_USE_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."


def check_driver() -> None:
    """Raises FullpipeError if torch's CUDA build sees no GPU because of the driver, unless the GPUs were hidden."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return
    driver = driver_version()
    if driver is None:
        return
    status = _start_driver()
    if status in _NO_GPU:
        return
    if torch.version.cuda is None:  # installing that build is a way to ask for the CPU
        _warn_of_cpu_build()
    elif driver[0] < int(torch.version.cuda.partition(".")[0]):
        raise FullpipeError(
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, but this machine's NVIDIA driver "
            f"supports only CUDA {driver[0]}.{driver[1]}; update the driver, or install a build of torch for CUDA "
            f"{driver[0]} from https://pytorch.org/get-started/locally/. {_USE_CPU}"
        )
    else:
        raise FullpipeError(
            f"torch cannot use this machine's GPUs{f' (CUDA error {status})' if status else ''}; see what `nvidia-smi` "
            f"says, and reboot if the driver was just updated. {_USE_CPU}"
        )


def _start_driver() -> int:
    """Returns the CUDA error with which the driver starts, or 0."""
    return int(ctypes.CDLL("libcuda.so.1").cuInit(0))


@cache
def _warn_of_cpu_build() -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logging.getLogger("fullpipe").warning(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built without CUDA, so it runs on the "
            "CPU; install a CUDA build from https://pytorch.org/get-started/locally/."
        )
