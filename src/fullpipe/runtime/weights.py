"""A rank's weights as the optimizer sees them, and everything that makes their gradients whole.

A gradient is summed over the tensor-parallel ranks if it is partial, then over the replicas, then over tied copies.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.buckets import start_grad_all_reduce
from fullpipe.distributed.dtensors import DTensorFactory, full_tensor, lazy_full_tensor, local_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.replicas import ReplicatedParameters
from fullpipe.errors import FullpipeError
from fullpipe.features.experts import placement as spread
from fullpipe.features.fsdp.replicas import ShardedParameters
from fullpipe.features.fsdp.resharding import BlockResharder
from fullpipe.features.offload.optimizer import HostMasterWeights
from fullpipe.features.vocabulary.gather import gather_vocab_shards
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.schedule import Action, Collective
from fullpipe.stages.local_model import LocalModel


def check_max_norm(max_norm: float) -> None:
    if math.isnan(max_norm) or max_norm < 0:
        raise FullpipeError(f"max_norm={max_norm} must be 0 or more; use math.inf to measure without clipping.")


def clip_scale(norm: Tensor | float, max_norm: float) -> Tensor:
    """As in torch.nn.utils.clip_grad_norm_."""
    return (max_norm / (torch.as_tensor(norm, dtype=torch.float32) + 1e-6)).clamp(max=1.0)


def squared_norm(gradient: Tensor) -> Tensor:
    """Of this rank's part."""
    part = local_tensor(gradient)
    norm: Tensor = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
    return norm.double() ** 2


class Weights:
    def __init__(
        self, mesh: Mesh, local_model: LocalModel, may_differ: bool, reshard: bool = False, on_host: bool = False
    ) -> None:
        """`may_differ` says that each rank brought weights of its own, and did not read them from one source."""
        self._mesh, self._local_model = mesh, local_model
        self.ties = sorted(
            {local_model.holders[name] for name in local_model.parameter_names if len(local_model.holders[name]) > 1}
        )
        self._tie_groups = {ranks: mesh.pipeline_group(ranks) for ranks in self.ties}
        self._replicas = replicas = self._distribute(may_differ)
        self.resharder = None
        if reshard and isinstance(replicas, ShardedParameters):
            self.resharder = BlockResharder(local_model, replicas.param_groups, self._before_reduce)
        self._resharded_names = frozenset[str]()  # the weights that ops gather and reduce themselves
        self._host = HostMasterWeights(replicas) if on_host else None
        self.parameters = replicas.parameters | (self._host.parameters if self._host else {})
        self._reduced: set[int] = set()  # the stages whose gradients are done
        self._used: set[str] = set()  # the weights that have a gradient on this rank

    def begin_step(self, training: bool, whole_stages: bool = False) -> None:
        """`whole_stages` is for a program without Enter and Leave."""
        self._reduced, self._used = set(), {name for name, w in self.parameters.items() if w.grad is not None}
        if self.resharder:
            self.resharder.reset()
            self._resharded_names = frozenset() if whole_stages else self.resharder.param_names
        if self._host:
            self._host.begin_step()
        for name, weight in self._replicas.parameters.items():
            # Every tied copy holds the gradient of earlier steps. Keep one, or the sum would count it again.
            if training and weight.requires_grad and not self._local_model.is_first_copy(name):
                weight.grad = None
        self._replicas.begin_step(training)

    def run_collective(self, collective: Collective) -> None:
        names = self._stage_weight_names(collective.stage)
        match collective.action:
            case Action.GATHER:
                self._replicas.unshard(names)
            case Action.AWAIT_GATHER:
                self._replicas.wait_for_unshard(names)
            case Action.REDUCE:
                self._reduce(collective.stage)
            case Action.AWAIT_REDUCE:
                self._replicas.wait_for_reduce_grads(names)

    def all_reduce_tied(self, ranks: tuple[int, ...]) -> None:
        for name, weight in self._replicas.parameters.items():
            if weight.requires_grad and self._local_model.holders[name] == ranks:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                dist.all_reduce(local_tensor(weight.grad), group=self._tie_groups[ranks])

    def end_step(self) -> None:
        self._replicas.end_step()
        if self._host:
            self._host.end_step()

    def device_tensors(self) -> Iterator[Tensor]:
        """What the model computes with."""
        yield from self._local_model.working.values()
        yield from (part for matrix in self._local_model.matrices.values() for part in (matrix.codes, matrix.scales))
        yield from self._replicas.gather_buffers()

    def unsharded_parameters(self) -> set[Tensor]:
        """The parameters that are whole, and to whose `.grad` the stages add. A user's loss may read these too."""
        local_model = self._local_model
        parts = {*local_model.vocab_rows, *local_model.plan.expert_weights}
        return {w for name, w in self.parameters.items() if w is local_model.parameters[name] and name not in parts}

    def used_flags(self) -> list[bool]:
        """For each of the model's weights, whether this rank made a gradient for it. Empty if no rank needs to know.

        A sum needs zeros from a rank without a gradient. But a weight that no rank used must end with none, as in the
        unsplit model, or the optimizer would decay it.
        """
        summed = self._mesh.dp > 1 or self.ties or self._local_model.plan.partial_grads
        return [name in self._used for name in self._local_model.parameter_names] if summed else []

    def unused_names(self, users: Sequence[float]) -> frozenset[str]:
        """From the sum of all ranks' `used`."""
        return frozenset(
            name for name, count in zip(self._local_model.parameter_names, users, strict=False) if not count
        )

    def drop_unused_grads(self, users: Sequence[float]) -> None:
        for name in self.unused_names(users) & self.parameters.keys():
            self.parameters[name].grad = None

    def swap_grads(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give the weights these gradients and no others. Returns those that they had."""
        earlier = {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}
        for name, weight in self.parameters.items():
            weight.grad = grads.get(name)
        return earlier

    def local_squared_norm(self, include_copies: bool = False) -> Tensor:
        """This rank's part of the square of the whole gradient's norm. With `copies`, all that it holds counts."""
        total = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        for name, weight in self.parameters.items():
            if weight.grad is not None and (include_copies or self._counts_in_norm(name)):
                total += squared_norm(weight.grad)
        return total

    def scale_grads(self, scale: Tensor, others: Sequence[Tensor] = ()) -> None:
        on_host = scale.cpu() if self._host or any(weight.is_cpu for weight in others) else scale
        for weight in (*self.parameters.values(), *others):
            if weight.grad is not None:
                (grad := local_tensor(weight.grad)).mul_(on_host if grad.is_cpu else scale)

    def clip_grad_norm(self, max_norm: float, others: Sequence[Tensor] = ()) -> Tensor:
        """`others` are parameters outside the model, whose gradients are the same on every rank."""
        check_max_norm(max_norm)
        squares = self.local_squared_norm()
        for weight in others if self._mesh.rank == 0 else ():
            if weight.grad is not None:
                squares += squared_norm(weight.grad)
        norm = self._mesh.all_reduce(squares).sqrt().float()
        scale = clip_scale(norm, max_norm)
        if math.isfinite(max_norm) and not (scale.is_cpu and scale == 1):  # on a GPU, looking would stall the host
            self.scale_grads(scale, others)
        return norm

    def state_to_save(self) -> dict[str, Tensor]:
        """Of a tied weight's copies, the first rank's is the one that is saved."""
        state = self._local_model.state | self.parameters
        own = {name: tensor for name, tensor in state.items() if self._local_model.is_first_copy(name)}
        for name in own.keys() & self._local_model.plan.expert_weights:
            fetch = partial(spread.gather_experts, self._mesh, own[name])
            own[name] = lazy_full_tensor(self._local_model.shapes[name], own[name], fetch)
        for name in self._local_model.vocab_rows:
            if (whole := self.joined(name, own[name], first_only=True)) is None:
                del own[name]
            else:
                own[name] = whole.requires_grad_(own[name].requires_grad)
        return own

    def joined(self, name: str, own: Tensor, first_only: bool = False) -> Tensor | None:
        """All of a spread weight or of its gradient, on the first stage's host. Collective.

        With `first_only`, only the first pipeline has its values.
        """
        mesh, shape, target = self._mesh, self._local_model.shapes[name], self._local_model.placement[0]
        own, host = full_tensor(own.detach()), torch.device("cpu")
        if not (first_only and (mesh.dp_rank or mesh.tp_rank)):
            return gather_vocab_shards(mesh, own, shape[0], target, host)
        return own.new_zeros((), device=host).expand(shape) if mesh.pp_rank == target else None

    @contextmanager
    def whole_vocabulary(self) -> Iterator[None]:
        """Within this, the model has the spread weights whole, where it would have them if they were not spread."""
        mesh, local_model = self._mesh, self._local_model
        absent = {name: local_model.model.get_parameter(name).data for name in local_model.vocab_rows}
        try:
            for name, blank in absent.items():
                own = full_tensor(self.parameters[name].detach()).to(blank.dtype)
                ends = (0 if owner == PRELUDE else -1 for owner in local_model.owners[name])
                for target in sorted({local_model.placement[end] for end in ends}):
                    if (whole := gather_vocab_shards(mesh, own, len(blank), target, mesh.device)) is not None:
                        local_model.model.get_parameter(name).data = whole
            yield
        finally:
            for name, blank in absent.items():
                local_model.model.get_parameter(name).data = blank

    def _counts_in_norm(self, name: str) -> bool:
        """Whether the norm counts this rank's part of a gradient: each element must count on one rank."""
        mesh = self._mesh
        replica = mesh.replica_index_and_count(name in self._local_model.plan.expert_weights)[0]
        own_slice = mesh.tp_rank == 0 or name in self._local_model.plan.shard_dims
        return own_slice and (mesh.fsdp or replica == 0) and self._local_model.is_first_copy(name)

    def _stage_weight_names(self, stage: int) -> list[str]:
        return [name for name in self._local_model.names_by_stage[stage] if name not in self._resharded_names]

    def _reduce(self, stage: int) -> None:
        local_model = self._local_model
        self._reduced.add(stage)
        # A weight that two of this rank's stages share waits for the later one.
        waiting = {
            name for other, names in local_model.names_by_stage.items() if other not in self._reduced for name in names
        }
        names = [name for name in self._stage_weight_names(stage) if name not in waiting]
        self._before_reduce(names)
        self._replicas.reduce_grads(names)

    def _before_reduce(self, names: list[str]) -> None:
        local_model = self._local_model
        self._used.update(name for name in names if local_model.parameters[name].grad is not None)
        if terms := local_model.trainable_parameters(
            [name for name in names if name in local_model.plan.partial_grads]
        ):
            for handle in start_grad_all_reduce(terms, self._mesh.submesh("tp").get_group()):
                handle.wait()

    def _distribute(self, may_differ: bool) -> ReplicatedParameters | ShardedParameters:
        mesh, local_model = self._mesh, self._local_model
        slices = DTensorFactory(mesh, local_model.plan, local_model.stage_shapes)
        for name, weight in local_model.state.items():
            if may_differ and not (mesh.fsdp and name in local_model.parameters):
                weight.data.copy_(self._broadcast(name, weight))
        if not mesh.fsdp:
            return ReplicatedParameters(mesh, local_model, slices)
        with mesh.sync_errors():
            values = local_model.unloaded_weights()
            values = ((name, self._broadcast(name, value)) for name, value in values) if may_differ else values
            return ShardedParameters(mesh, local_model, slices, values)

    def _broadcast(self, name: str, weight: Tensor) -> Tensor:
        """Copies of a weight start equal, whatever each rank was given, and equal gradients keep them so."""
        mesh, local_model = self._mesh, self._local_model
        tied = name in local_model.parameters and len(holders := local_model.holders[name]) > 1
        groups = [self._tie_groups[holders]] if tied else []
        groups += [mesh.submesh("tp").get_group()] if mesh.tp > 1 and name not in local_model.plan.shard_dims else []
        groups += (
            [mesh.submesh("edp" if name in local_model.plan.expert_weights else "dp").get_group()]
            if mesh.dp > 1
            else []
        )
        value = weight.detach().to(mesh.device, copy=True).contiguous() if groups else weight.detach()
        for group in groups:
            dist.broadcast(value, group=group, group_src=0)
        return value
