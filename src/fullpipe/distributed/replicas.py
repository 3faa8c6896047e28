"""Data parallelism as in DDP: every replica holds all of its stages' weights, and gradients are all-reduced."""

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
    """A rank's parameters without FSDP. `parameters` are what the optimizer sees.

    With one replica there is nothing to all-reduce, and gradients are only handed on to `parameters`.
    """

    def __init__(self, mesh: Mesh, local_model: LocalModel, dtensors: DTensorFactory) -> None:
        self._mesh, self._local_model = mesh, local_model
        self._dtensors = dtensors
        self.parameters = {
            name: nn.Parameter(dtensors.from_tp_shard(name, weight), weight.requires_grad) if mesh.tp > 1 else weight
            for name, weight in local_model.parameters.items()
        }
        self._handles: list[Any] = []
        self._released: set[str] = set()

    def begin_step(self, training: bool) -> None:
        """Moves gradients of earlier steps back to the master weights, and refreshes the compute copies from those."""
        plan = self._local_model.plan
        for name, parameter in self.parameters.items():
            master = self._local_model.parameters[name].requires_grad_(parameter.requires_grad)
            if training and master.requires_grad:
                # Every copy holds the gradient of earlier steps. Keep one, or the sum would count it again.
                replica, _ = self._mesh.replica_index_and_count(name in plan.expert_weights)
                is_duplicate = replica or (self._mesh.tp_rank and name in plan.partial_grads)
                earlier, parameter.grad = parameter.grad, None
                master.grad = None if earlier is None or is_duplicate else local_tensor(earlier)
        for name, working in self._local_model.working.items():
            if name in self._released:
                working.requires_grad_(self.parameters[name].requires_grad)
            else:
                precision.sync_from_master(working)

    def unshard(self, names: Sequence[str]) -> None:
        """Does nothing, since replicated weights are never sharded."""

    def wait_for_unshard(self, names: Sequence[str]) -> None:
        """Does nothing, since replicated weights are never sharded."""

    def reduce_grads(self, names: Sequence[str]) -> None:
        """Starts all-reducing the named weights' gradients over the replicas."""
        for is_expert in (False, True):
            selected = [name for name in names if (name in self._local_model.plan.expert_weights) == is_expert]
            if selected and self._mesh.replica_index_and_count(is_expert)[1] > 1:
                weights = self._local_model.trainable_parameters(selected)
                self._handles += start_grad_all_reduce(weights, self._dtensors.replica_group(selected[0]))

    def wait_for_reduce_grads(self, names: Sequence[str]) -> None:
        """Waits for all pending all-reduces, and moves the named weights' gradients to `parameters`."""
        while self._handles:
            self._handles.pop(0).wait()
        for name in names:
            master = self._local_model.parameters[name]
            if (grad := master.grad) is not None:
                master.grad = None
                self.parameters[name].grad = self._dtensors.from_tp_shard(name, grad)

    def end_step(self) -> None:
        """Does nothing, since replicated weights stay in memory."""

    def gather_buffers(self) -> Iterator[Tensor]:
        """Yields nothing, since only FSDP has all-gather buffers."""
        return iter(())

    def release_master_weight(self, name: str) -> Tensor:
        """Frees a master weight's values, for an optimizer on the CPU, and returns the tensor that steps read instead.

        The master weight remains as the holder of the gradient.
        """
        master, working = self._local_model.parameters[name], self._local_model.working[name]
        if master is not working:
            master.data = placeholder_like(master.data, torch.nan, master.dtype, master.device)
            if self._mesh.tp > 1:
                self.parameters[name] = nn.Parameter(self._dtensors.from_tp_shard(name, master), master.requires_grad)
        self._released.add(name)
        return working.data
