"""A rank's weights as the optimizer sees them, with the reductions that complete their gradients.

A gradient is summed over the tensor-parallel ranks if it is partial, then over the replicas, then over tied copies.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.config import PipelineConfig
from fullpipe.distributed.buckets import start_grad_all_reduce
from fullpipe.distributed.dtensors import DTensorFactory, lazy_full_tensor, local_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.replicas import ReplicatedParameters
from fullpipe.errors import FullpipeError
from fullpipe.features.experts.placement import gather_experts
from fullpipe.features.fsdp.replicas import ShardedParameters
from fullpipe.features.fsdp.resharding import BlockResharder
from fullpipe.features.offload.optimizer import HostMasterWeights
from fullpipe.features.vocabulary.gather import gather_vocab_tensors, unsharded_vocabulary
from fullpipe.schedule import Action, Collective
from fullpipe.stages.local_model import LocalModel


def check_max_norm(max_norm: float) -> None:
    if math.isnan(max_norm) or max_norm < 0:
        raise FullpipeError(f"max_norm={max_norm} must be 0 or more; use math.inf to measure without clipping.")


def clip_scale(norm: Tensor | float, max_norm: float) -> Tensor:
    """Returns the factor by which `torch.nn.utils.clip_grad_norm_` scales gradients of this norm."""
    return (max_norm / (torch.as_tensor(norm, dtype=torch.float32) + 1e-6)).clamp(max=1.0)


def squared_norm(gradient: Tensor) -> Tensor:
    """Returns the squared 2-norm of this rank's shard of a gradient, in float64."""
    part = local_tensor(gradient)
    norm: Tensor = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
    return norm.double() ** 2


class Weights:
    """A rank's master weights, and the all-gathers, gradient reductions and clipping that act on them."""

    def __init__(self, mesh: Mesh, local_model: LocalModel, config: PipelineConfig, may_differ: bool) -> None:
        """`may_differ` says that each rank brought weights of its own, so they are broadcast from the first copy."""
        self._mesh, self._local_model = mesh, local_model
        holders = {local_model.holders[name] for name in local_model.parameter_names}
        self.ties = sorted(ranks for ranks in holders if len(ranks) > 1)  # each set of ranks that shares a weight
        self._tie_groups = {ranks: mesh.pipeline_group(ranks) for ranks in self.ties}
        self._replicas = replicas = self._distribute(may_differ)
        self.resharder = None
        if config.parallel.reshard and isinstance(replicas, ShardedParameters):
            self.resharder = BlockResharder(local_model, replicas.param_groups, self._before_reduce)
        self._resharded_names = frozenset[str]()  # the weights that ops gather and reduce themselves
        self._host = HostMasterWeights(replicas) if config.memory.offload_optimizer else None
        self.parameters = replicas.parameters | (self._host.parameters if self._host else {})
        self._reduced: set[int] = set()  # the stages whose gradients are done
        self._used: set[str] = set()  # the weights that have a gradient on this rank

    def begin_step(self, training: bool, whole_stages: bool = False) -> None:
        """Readies the weights for a program. `whole_stages` is for one that has no Enter and Leave to reshard in."""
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
        """Starts or awaits the all-gather of a stage's weights, or the reduction of its gradients."""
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
        """Sums the gradients of the tied weights that exactly these pipeline ranks share."""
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
        """Yields the weight tensors that the model computes with, including 4-bit matrices and all-gather buffers."""
        yield from self._local_model.working.values()
        yield from (part for matrix in self._local_model.matrices.values() for part in (matrix.codes, matrix.scales))
        yield from self._replicas.gather_buffers()

    def unsharded_parameters(self) -> set[Tensor]:
        """Returns the unsharded parameters to whose `.grad` the stages add directly. A user's loss may read them."""
        local_model = self._local_model
        parts = {*local_model.vocab_rows, *local_model.plan.expert_weights}
        return {w for name, w in self.parameters.items() if w is local_model.parameters[name] and name not in parts}

    def used_flags(self) -> list[bool]:
        """Returns for each of the model's weights whether this rank made a gradient for it, or [] if none are summed.

        A sum needs zeros from a rank without a gradient. But a weight that no rank used must end with none, as in the
        unsplit model, or the optimizer would decay it.
        """
        summed = self._mesh.dp > 1 or self.ties or self._local_model.plan.partial_grads
        return [name in self._used for name in self._local_model.parameter_names] if summed else []

    def unused_names(self, use_counts: Sequence[float]) -> frozenset[str]:
        """Returns the names of the weights that no rank used, from the sum of all ranks' `used_flags`."""
        return frozenset(compress(self._local_model.parameter_names, (not count for count in use_counts)))

    def drop_unused_grads(self, use_counts: Sequence[float]) -> None:
        for name in self.unused_names(use_counts) & self.parameters.keys():
            self.parameters[name].grad = None

    def swap_grads(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives the weights these gradients and no others, and returns those that they had."""
        earlier = {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}
        for name, weight in self.parameters.items():
            weight.grad = grads.get(name)
        return earlier

    def local_squared_norm(self, include_copies: bool = False) -> Tensor:
        """Returns this rank's term of the squared gradient norm, or with `include_copies` that of all it holds."""
        total = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        for name, weight in self.parameters.items():
            if weight.grad is not None and (include_copies or self._counts_in_norm(name)):
                total += squared_norm(weight.grad)
        return total

    def scale_grads(self, scale: Tensor, others: Sequence[Tensor] = ()) -> None:
        """Multiplies the gradients of all weights, and of the parameters `others`, by `scale`."""
        on_host = scale.cpu() if self._host or any(weight.is_cpu for weight in others) else scale
        for weight in (*self.parameters.values(), *others):
            if weight.grad is not None:
                grad = local_tensor(weight.grad)
                grad.mul_(on_host if grad.is_cpu else scale)

    def clip_grad_norm(self, max_norm: float, others: Sequence[Tensor] = ()) -> Tensor:
        """Clips by the gradient norm over all ranks, and returns that norm from before clipping. Collective.

        `others` are parameters outside the model, whose gradients are the same on every rank.
        """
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
        """Returns the tensors that this rank saves, by name. Of a tied weight's copies, that is the first rank's."""
        state = self._local_model.state | self.parameters
        saved = {name: tensor for name, tensor in state.items() if self._local_model.is_first_copy(name)}
        for name in saved.keys() & self._local_model.plan.expert_weights:
            fetch = partial(gather_experts, self._mesh, saved[name])
            saved[name] = lazy_full_tensor(self._local_model.shapes[name], saved[name], fetch)
        return gather_vocab_tensors(self._mesh, self._local_model, saved)

    def unshard_vocabulary(self) -> AbstractContextManager[None]:
        """Returns a context in which the first stage has the whole embedding and the last the whole head."""
        return unsharded_vocabulary(self._mesh, self._local_model, self.parameters)

    def _counts_in_norm(self, name: str) -> bool:
        """Returns whether the norm counts this rank's shard of a gradient, so that each element counts on one rank."""
        mesh = self._mesh
        replica = mesh.replica_index_and_count(name in self._local_model.plan.expert_weights)[0]
        counts_under_tp = mesh.tp_rank == 0 or name in self._local_model.plan.shard_dims
        return counts_under_tp and (mesh.fsdp or replica == 0) and self._local_model.is_first_copy(name)

    def _stage_weight_names(self, stage: int) -> list[str]:
        """Returns the names of the weights that a stage gathers and reduces at once, and not block by block."""
        return [name for name in self._local_model.names_by_stage[stage] if name not in self._resharded_names]

    def _reduce(self, stage: int) -> None:
        """Starts reducing a finished stage's gradients over the replicas."""
        self._reduced.add(stage)
        # A weight that two of this rank's stages share waits for the later one.
        by_stage = self._local_model.names_by_stage
        waiting = {name for other in by_stage.keys() - self._reduced for name in by_stage[other]}
        names = [name for name in self._stage_weight_names(stage) if name not in waiting]
        self._before_reduce(names)
        self._replicas.reduce_grads(names)

    def _before_reduce(self, names: list[str]) -> None:
        """Records which of these weights have a gradient, and all-reduces those that are partial under tp."""
        local_model = self._local_model
        self._used.update(name for name in names if local_model.parameters[name].grad is not None)
        partial_names = [name for name in names if name in local_model.plan.partial_grads]
        if terms := local_model.trainable_parameters(partial_names):
            for handle in start_grad_all_reduce(terms, self._mesh.submesh("tp").get_group()):
                handle.wait()

    def _distribute(self, may_differ: bool) -> ReplicatedParameters | ShardedParameters:
        """Builds the replicated or FSDP-sharded parameters from the local model's weights."""
        mesh, local_model = self._mesh, self._local_model
        dtensors = DTensorFactory(mesh, local_model)
        for name, weight in local_model.state.items():
            if may_differ and not (mesh.fsdp and name in local_model.parameters):
                weight.data.copy_(self._broadcast(name, weight))
        if not mesh.fsdp:
            return ReplicatedParameters(mesh, local_model, dtensors)
        with mesh.sync_errors():
            values = local_model.unloaded_weights()
            values = ((name, self._broadcast(name, value)) for name, value in values) if may_differ else values
            return ShardedParameters(mesh, local_model, dtensors, values)

    def _broadcast(self, name: str, weight: Tensor) -> Tensor:
        """Returns the first copy's value of a tied or replicated weight. Equal gradients then keep the copies equal."""
        mesh, local_model = self._mesh, self._local_model
        tied = name in local_model.parameters and len(holders := local_model.holders[name]) > 1
        groups = [self._tie_groups[holders]] if tied else []
        groups += [mesh.submesh("tp").get_group()] if mesh.tp > 1 and name not in local_model.plan.shard_dims else []
        if mesh.dp > 1:
            groups.append(mesh.submesh("edp" if name in local_model.plan.expert_weights else "dp").get_group())
        value = weight.detach().to(mesh.device, copy=True).contiguous() if groups else weight.detach()
        for group in groups:
            dist.broadcast(value, group=group, group_src=0)
        return value
