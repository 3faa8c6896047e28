"""Chooses the cards and the mode, and runs a function on them."""

import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.null_gpu.ranks import ForkedRanks


@dataclass(frozen=True)
class NullGpus:
    """A machine with eight null cards, and the ranks that run on it."""

    card: str = "h100"  # a key of CARDS in native/device.cpp
    ranks: int = 1
    # With values, each op is repeated on the CPU and nothing is compiled. Without, kernels are compiled and launched,
    # device memory holds no meaningful numbers, and the guards' comparisons are taken as passed.
    values: bool = False
    traced: bool = False  # with values: whether torch.compile still traces, and only Inductor is left out
    child_trials: bool = False  # whether a guard's trial gets a process of its own, as it does for a user
    may_fall_back: bool = False  # or else a run fails if fullpipe gives up a kernel, which would hide that kernel
    devices: int = 8
    driver: int | None = None  # the newest CUDA that the driver supports, as in 12080
    context_mib: int = 0  # of each card's memory, taken before torch's allocator gets any
    time_limit: float = 280  # seconds

    def environment(self):
        """Returns the variables that put a command on these cards."""
        mode = "traced" if self.traced else "values" if self.values else "null"
        return {
            "NULL_GPU_CARD": self.card,
            "NULL_GPU_VALUES": str(int(self.values)),
            "NULL_GPU_TRACED": str(int(self.traced)),
            "NULL_GPU_CHILD_TRIALS": str(int(self.child_trials)),
            "NULL_GPU_COUNT": str(self.devices),
            "NULL_GPU_CONTEXT_MIB": str(self.context_mib),
            **({"NULL_GPU_DRIVER": str(self.driver)} if self.driver else {}),
            # A verdict that was taken as passed must reach neither the user's cache nor a test with values.
            "XDG_CACHE_HOME": str(Path(os.environ["NULL_GPU_FOLDER"], f"cache-{mode}")),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def run(self, function, /, *args, **kwargs):
        """Returns each rank's result. The ranks are forked for this call, so what they patch ends with it."""
        ranks = ForkedRanks(self)
        try:
            ranks.start(partial(function, *args, **kwargs))
            return ranks.collect(time.monotonic() + self.time_limit)
        finally:
            ranks.stop()
