"""The optimizer's parameters in host memory, and so its state and its step, as in ZeRO-Offload.

The device keeps the weights in the type that it computes in, and adds up a step's gradients in fp32 as ever. Weights go
up as a step begins, and gradients come down as it ends.
"""

import torch
from torch import nn

from fullpipe.distributed.dtensors import local, on_host
from fullpipe.distributed.replicas import Replicated
from fullpipe.features.fsdp.sharded_replicas import Sharded


class HostMasters:
    def __init__(self, replicas: Replicated | Sharded) -> None:
        self._on_device = replicas.parameters
        self.parameters: dict[str, nn.Parameter] = {}
        self._values = {}
        for name in [name for name, weight in replicas.parameters.items() if weight.requires_grad]:
            self.parameters[name] = nn.Parameter(on_host(replicas.parameters[name]))
            self._values[name] = replicas.give_up_master(name)

    @torch.no_grad()
    def begin_step(self) -> None:
        for name, master in self.parameters.items():
            self._values[name].copy_(local(master))
            self._on_device[name].requires_grad_(master.requires_grad)

    @torch.no_grad()
    def end_step(self) -> None:
        for name, master in self.parameters.items():
            if (grad := self._on_device[name].grad) is not None:
                self._on_device[name].grad = None
                if master.grad is None:
                    master.grad = on_host(grad)
                else:
                    local(master.grad).add_(local(grad).cpu())
