"""A command's ranks before it has a `Pipeline`, so that they can refuse its input together."""

import warnings

from fullpipe.distributed.mesh import Mesh
from fullpipe.launch import watchdog
from fullpipe.models.library_output import quiet_libraries


def init_command_mesh(timeout: float, pp: int, tp: int, dp: int = 1, fsdp: bool = False) -> Mesh:
    quiet_libraries()
    watchdog.set_timeout(timeout)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* spans nodes|the ranks use (Gloo|NCCL)")  # the Pipeline will say so
        return Mesh(pp, tp, dp, fsdp)
