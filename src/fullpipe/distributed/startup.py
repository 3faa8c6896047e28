"""Starts a command's process group before it has a `Pipeline`, so that all ranks can refuse bad input together."""

import warnings

from fullpipe.config import ParallelConfig
from fullpipe.distributed.mesh import Mesh
from fullpipe.launch import watchdog
from fullpipe.models.library_output import quiet_libraries


def init_command_mesh(timeout: float, pp: int, tp: int, dp: int = 1, fsdp: bool = False, ep: int = 1) -> Mesh:
    """Sets the watchdog's timeout and returns this rank's mesh, without the warnings that `Pipeline` gives later."""
    quiet_libraries()
    watchdog.set_timeout(timeout)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* spans nodes|the ranks use (Gloo|NCCL)")
        return Mesh(ParallelConfig(pp, tp, dp, fsdp, ep=ep))
