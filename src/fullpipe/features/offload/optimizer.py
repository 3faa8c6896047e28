"""Master weights in host memory, and so the optimizer's state and its step too, as in ZeRO-Offload.

The device keeps the weights in the type that it computes in, and adds up a step's gradients in fp32 as ever. Weights go
up as a step begins, and gradients come down as it ends.
"""

import torch
from torch import nn

from fullpipe.distributed.dtensors import cpu_copy, local_tensor
from fullpipe.distributed.replicas import ReplicatedParameters
from fullpipe.features.fsdp.replicas import ShardedParameters


class HostMasterWeights:
    """The host's copies of the trainable weights, which the optimizer steps in place of those on the device."""

    def __init__(self, replicas: ReplicatedParameters | ShardedParameters) -> None:
        self._on_device = replicas.parameters
        self.parameters: dict[str, nn.Parameter] = {}
        self._values = {}
        for name in [name for name, weight in replicas.parameters.items() if weight.requires_grad]:
            self.parameters[name] = nn.Parameter(cpu_copy(replicas.parameters[name]))
            self._values[name] = replicas.release_master_weight(name)

    @torch.no_grad()
    def begin_step(self) -> None:
        """Copies the master weights to the device."""
        for name, master in self.parameters.items():
            self._values[name].copy_(local_tensor(master))
            self._on_device[name].requires_grad_(master.requires_grad)

    @torch.no_grad()
    def end_step(self) -> None:
        """Moves the device's gradients to the host, and adds them to the master weights' `.grad`."""
        for name, master in self.parameters.items():
            if (grad := self._on_device[name].grad) is not None:
                self._on_device[name].grad = None
                if master.grad is None:
                    master.grad = cpu_copy(grad)
                else:
                    local_tensor(master.grad).add_(local_tensor(grad).cpu())
