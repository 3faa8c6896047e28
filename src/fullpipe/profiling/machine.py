"""The devices and memory of this machine."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from fullpipe.distributed.driver import check_driver
from fullpipe.launch.launcher import available_cores

# Of a GPU's memory, what is left to the CUDA context, NCCL's buffers and fragmentation. The fraction is about what the
# presets leave by reading gibibytes as gigabytes, and the least is assumed.
_HEADROOM, _LEAST_HEADROOM = 0.07, 1 << 30


def device_count() -> int:
    """Returns the number of GPUs, or of CPU cores if there is no GPU. Refuses GPUs whose driver is too old."""
    check_driver()
    return torch.cuda.device_count() if torch.cuda.is_available() else available_cores()


def memory_per_rank(local_ranks: int) -> int:
    """Returns the usable bytes of GPU memory, or else of RAM, for each of this many ranks on the machine."""
    if torch.cuda.is_available():
        memory: int = torch.cuda.get_device_properties().total_memory // -(-local_ranks // device_count())
        return memory - min(max(int(memory * _HEADROOM), _LEAST_HEADROOM), memory // 2)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory // local_ranks


def free_host_memory() -> int:
    """Returns the bytes of RAM that are available, within the container's limit if there is one."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        cgroup = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free = min(free, int((cgroup / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free


def free_address_space() -> int:
    """Returns the bytes that this process may still map under `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit - int(psutil.Process().memory_info().vms)
