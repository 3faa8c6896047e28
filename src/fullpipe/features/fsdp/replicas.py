"""Data parallelism in which each replica holds a shard of the weights between steps.

torch's `fully_shard` expects one forward and one backward with every gradient made by autograd, which a pipeline with a
deferred W is not. So the program's instructions drive the collectives here, and the optimizer sees the same DTensors.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor, nn

from fullpipe.distributed.dtensors import DTensorFactory
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.fsdp.params import FSDPParam, FSDPParamGroup
from fullpipe.stages.local_model import LocalModel


def check_shardable(model: nn.Module) -> None:
    """Raises FullpipeError if the model has a scalar parameter, which has no rows to shard."""
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise FullpipeError(f"FSDP cannot shard {name}, which is a scalar; use fsdp=False.")


class ShardedParameters:
    """A rank's parameters under FSDP. `parameters` are the sharded DTensors that the optimizer sees.

    Each of `full_weights` is sharded as it arrives, so a rank never holds more than one unsharded block while loading.
    """

    def __init__(
        self, mesh: Mesh, local_model: LocalModel, dtensors: DTensorFactory, full_weights: Iterable[tuple[str, Tensor]]
    ) -> None:
        masters, working = local_model.parameters, local_model.working
        loaded = {name: FSDPParam(name, value, masters[name], working[name], dtensors) for name, value in full_weights}
        self._params = {name: loaded[name] for name in masters}
        self.parameters = {name: param.parameter for name, param in self._params.items()}
        by_owners: dict[object, list[FSDPParam]] = {}
        for name, param in self._params.items():
            by_owners.setdefault(None if name in local_model.vocab_rows else local_model.owners[name], []).append(param)
        self.param_groups = {owners: FSDPParamGroup(params) for owners, params in by_owners.items()}

    def begin_step(self, training: bool) -> None:
        """Copies `requires_grad` from the optimizer's parameters to the tensors that the model uses."""
        for param in self._params.values():
            param.master.requires_grad_(param.parameter.requires_grad)
            param.working.requires_grad_(param.parameter.requires_grad)

    def unshard(self, names: Sequence[str]) -> None:
        self._for_groups_of(FSDPParamGroup.unshard, names)

    def wait_for_unshard(self, names: Sequence[str]) -> None:
        self._for_groups_of(FSDPParamGroup.wait_for_unshard, names)

    def reduce_grads(self, names: Sequence[str]) -> None:
        """Reshards the named weights and starts reduce-scattering their gradients."""
        self._for_groups_of(FSDPParamGroup.reshard, names)
        self._for_groups_of(FSDPParamGroup.reduce_grads, names)

    def wait_for_reduce_grads(self, names: Sequence[str]) -> None:
        self._for_groups_of(FSDPParamGroup.wait_for_reduce_grads, names)

    def end_step(self) -> None:
        for group in self.param_groups.values():
            group.reshard()

    def gather_buffers(self) -> Iterator[Tensor]:
        """Yields each weight's all-gather buffer, whose storage is empty while the weight is sharded."""
        return (param.unsharded for param in self._params.values())

    def release_master_weight(self, name: str) -> Tensor:
        """Frees a master shard, for an optimizer on the CPU, and returns the shard that steps all-gather instead."""
        param = self._params[name]
        param.release_master_weight()
        self.parameters[name] = param.parameter
        return param.local_shard

    def _for_groups_of(self, action: Callable[[FSDPParamGroup], None], names: Sequence[str]) -> None:
        wanted = set(names)
        for group in self.param_groups.values():
            if group.params[0].name in wanted:
                action(group)
