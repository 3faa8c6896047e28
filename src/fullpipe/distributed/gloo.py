"""Keeps Gloo's network threads from spinning where ranks take up all the cores.

Such a thread wakes on a message and, if another thread holds the connection's lock, spins until it is free. Woken on
that thread's core, it displaces the lock's holder and spins away a time slice. A batch thread never displaces another.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path


def deprioritize_network_threads() -> None:
    """Moves Gloo's network threads to SCHED_BATCH. Call it after a group's first use, which names its thread."""
    if sys.platform == "linux":
        for task in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # the thread has ended, or a sandbox forbids this
                if (task / "comm").read_text().startswith("gloo_tcp_loop"):
                    os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))
