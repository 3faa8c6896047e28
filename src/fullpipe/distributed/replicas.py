"""Data parallelism in which every replica holds all of its stages' weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.distributed.buckets import start_grad_all_reduce
from fullpipe.distributed.dtensors import DTensorFactory, local_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.models import precision
from fullpipe.models.tensors import placeholder_like
from fullpipe.stages.local_model import LocalModel


class ReplicatedParameters:
    """With one replica there is nothing to reduce, and this only hands the gradients to the optimizer's parameters."""

    def __init__(self, mesh: Mesh, local_model: LocalModel, slices: DTensorFactory) -> None:
        self._mesh, self._local_model, self._slices = mesh, local_model, slices
        self.parameters = {
            name: nn.Parameter(slices.from_tp_shard(name, weight), weight.requires_grad) if mesh.tp > 1 else weight
            for name, weight in local_model.parameters.items()
        }
        self._handles: list[Any] = []
        self._given_up: set[str] = set()

    def begin_step(self, training: bool) -> None:
        for name, parameter in self.parameters.items():
            master = self._local_model.parameters[name].requires_grad_(parameter.requires_grad)
            if training and master.requires_grad:
                # Every copy holds the gradient of earlier steps. Keep one, or the sum would count it again.
                again = self._mesh.replica_index_and_count(name in self._local_model.plan.expert_weights)[0] or (
                    self._mesh.tp_rank and name in self._local_model.plan.partial_grads
                )
                earlier, parameter.grad = parameter.grad, None
                master.grad = None if earlier is None or again else local_tensor(earlier)
        for name, working in self._local_model.working.items():
            if name in self._given_up:
                working.requires_grad_(self.parameters[name].requires_grad)
            else:
                precision.sync_from_master(working)

    def unshard(self, names: Sequence[str]) -> None:
        """The weights are here already."""

    def wait_for_unshard(self, names: Sequence[str]) -> None:
        """The weights are here already."""

    def reduce_grads(self, names: Sequence[str]) -> None:
        for of_experts in (False, True):
            own = [name for name in names if (name in self._local_model.plan.expert_weights) == of_experts]
            if own and self._mesh.replica_index_and_count(of_experts)[1] > 1:
                self._handles += start_grad_all_reduce(
                    self._local_model.trainable_parameters(own), self._slices.replica_group(own[0])
                )

    def wait_for_reduce_grads(self, names: Sequence[str]) -> None:
        while self._handles:
            self._handles.pop(0).wait()
        for name in names:
            if (grad := (master := self._local_model.parameters[name]).grad) is not None:
                master.grad = None
                self.parameters[name].grad = self._slices.from_tp_shard(name, grad)

    def end_step(self) -> None:
        """The weights stay."""

    def gather_buffers(self) -> Iterator[Tensor]:
        """The model's own tensors are all."""
        return iter(())

    def release_master_weight(self, name: str) -> Tensor:
        """Returns where a step reads the weight's values from. The master stays as the place of its gradient."""
        master, working = self._local_model.parameters[name], self._local_model.working[name]
        if master is not working:
            master.data = placeholder_like(master.data, torch.nan, master.dtype, master.device)
            if self._mesh.tp > 1:
                self.parameters[name] = nn.Parameter(self._slices.from_tp_shard(name, master), master.requires_grad)
        self._given_up.add(name)
        return working.data
