"""Chooses each rank's GPU, and NCCL or Gloo as the backend.

Counting the visible GPUs cannot tell whether NCCL works: a rank that sees one GPU may have it to itself, or share it
with all the others.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fullpipe.distributed.driver import check_driver
from fullpipe.distributed.launch_order import LAUNCH_ORDER
from fullpipe.errors import FullpipeError
from fullpipe.models import compat


def select_device() -> torch.device:
    """Makes the GPU of LOCAL_RANK the current device and returns it, or returns the CPU if there is no GPU."""
    check_driver()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def gpu_uuid(device: torch.device) -> str:
    """Returns the UUID of the physical GPU, whatever its index in this process, or "" for the CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def count_ranks_on_visible_gpus(gpus: Sequence[str]) -> int:
    """Counts the ranks whose GPU this process can see, given each rank's GPU UUID."""
    visible = {gpu_uuid(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    return sum(gpu in visible for gpu in gpus)


def agree_on_backend(store: Any, rank: int, size: int, device: torch.device) -> str:
    """Returns "nccl" or "gloo", the same on all ranks. They exchange GPU UUIDs through `store`, without a group."""
    attempt = store.add(f"gpus/{rank}", 1)  # the store may outlive a group
    # NCCL takes ranks with different host ids for different machines, and so lets them share a GPU.
    gpu = gpu_uuid(device)
    store.set(f"gpus/{attempt}/{rank}", gpu and gpu + os.environ.get("NCCL_HOSTID", ""))
    gpus = [gpu.decode() for gpu in store.multi_get([f"gpus/{attempt}/{peer}" for peer in range(size)])]
    return "gloo" if _nccl_obstacle(gpus) else "nccl"


def require_launch_order(several_communicators: bool) -> None:
    """Turns on NCCL's implicit launch order. Raises FullpipeError if the layout needs it and it is too late."""
    if LAUNCH_ORDER in os.environ:
        return
    if not compat.nccl_has_started():
        os.environ[LAUNCH_ORDER] = "1"
    elif several_communicators:
        raise FullpipeError(
            f"NCCL was started without {LAUNCH_ORDER}=1, so this layout's communicators could deadlock; "
            "import fullpipe before you start the process group, or set that variable."
        )


def backend_warning(gpus: Sequence[str], nccl: bool, several_communicators: bool) -> str | None:
    """Returns a warning if ranks on these GPUs use slow Gloo, or use NCCL in a way that can deadlock."""
    if not nccl and any(gpus):
        why = _nccl_obstacle(gpus) or "the process group was started without NCCL; let Pipeline start it"
        return f"the ranks use Gloo, which is slow because it copies through host memory: {why}."
    if nccl and several_communicators and os.environ.get(LAUNCH_ORDER) != "1":
        return (
            f"the ranks use NCCL with {LAUNCH_ORDER} turned off, and this layout runs several communicators at once, "
            "which can then deadlock; unset that variable."
        )
    return None


def _nccl_obstacle(gpus: Sequence[str]) -> str | None:
    """Returns the reason why ranks on these GPUs cannot use NCCL, or None if they can."""
    first_rank_on: dict[str, int] = {}
    for rank, gpu in enumerate(gpus):
        if not gpu:
            return f"rank {rank} sees no GPU; check its CUDA_VISIBLE_DEVICES"
        if first_rank_on.setdefault(gpu, rank) != rank:
            return (
                f"ranks {first_rank_on[gpu]} and {rank} are on the same GPU, which NCCL does not allow; "
                "give each rank a GPU of its own, by LOCAL_RANK or CUDA_VISIBLE_DEVICES"
            )
    return None if dist.is_nccl_available() else "this torch was built without NCCL"
