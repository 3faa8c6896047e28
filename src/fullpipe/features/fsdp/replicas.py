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
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise FullpipeError(f"FSDP cannot shard {name}, which is a single number; use fsdp=False.")


class ShardedParameters:
    """It takes its shards from `values` as they come, so a rank never holds more than a block whole."""

    def __init__(
        self, mesh: Mesh, local_model: LocalModel, slices: DTensorFactory, values: Iterable[tuple[str, Tensor]]
    ) -> None:
        masters, working = local_model.parameters, local_model.working
        made = {name: FSDPParam(name, value, masters[name], working[name], slices) for name, value in values}
        self._shards = {name: made[name] for name in masters}
        self.parameters = {name: shard.parameter for name, shard in self._shards.items()}
        homes: dict[object, list[FSDPParam]] = {}
        for name, shard in self._shards.items():
            homes.setdefault(None if name in local_model.vocab_rows else local_model.owners[name], []).append(shard)
        self.param_groups = {home: FSDPParamGroup(shards) for home, shards in homes.items()}

    def begin_step(self, training: bool) -> None:
        for shard in self._shards.values():
            shard.master.requires_grad_(shard.parameter.requires_grad)
            shard.working.requires_grad_(shard.parameter.requires_grad)

    def unshard(self, names: Sequence[str]) -> None:
        self._each(FSDPParamGroup.unshard, names)

    def wait_for_unshard(self, names: Sequence[str]) -> None:
        self._each(FSDPParamGroup.wait_for_unshard, names)

    def reduce_grads(self, names: Sequence[str]) -> None:
        self._each(FSDPParamGroup.reshard, names)
        self._each(FSDPParamGroup.reduce_grads, names)

    def wait_for_reduce_grads(self, names: Sequence[str]) -> None:
        self._each(FSDPParamGroup.wait_for_reduce_grads, names)

    def end_step(self) -> None:
        for unit in self.param_groups.values():
            unit.reshard()

    def gather_buffers(self) -> Iterator[Tensor]:
        return (shard.unsharded for shard in self._shards.values())

    def release_master_weight(self, name: str) -> Tensor:
        """Returns where a step reads the weight's values from."""
        (shard := self._shards[name]).release_master_weight()
        self.parameters[name] = shard.parameter
        return shard.local_shard

    def _each(self, action: Callable[[FSDPParamGroup], None], names: Sequence[str]) -> None:
        wanted = set(names)
        for unit in self.param_groups.values():
            if unit.params[0].name in wanted:
                action(unit)
