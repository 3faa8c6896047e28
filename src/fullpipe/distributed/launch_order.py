"""Makes NCCL launch its kernels in the host's order, without which several communicators can deadlock.

NCCL reads the setting once for the whole process, when its first communicator is used. A script may well use one before
it builds a `Pipeline`, so importing fullpipe sets it. This module imports no torch.
"""

import os
import sys

LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"


def request_launch_order() -> None:
    """Sets the variable, unless the user has, or a process group exists and so it may be too late."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)
    # Or NCCL would register a captured collective's buffers, which is unsafe with the allocator's expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if not is_initialized():
        os.environ.setdefault(LAUNCH_ORDER, "1")
