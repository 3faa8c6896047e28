"""Data parallelism in which each replica holds a shard of the weights between steps.

torch's `fully_shard` expects one forward and one backward with every gradient made by autograd, which a pipeline with a
deferred W is not. So the program's instructions drive the collectives here, and the optimizer sees the same DTensors.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor, nn

from fullpipe.distributed.dtensors import Slices
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.fsdp.shards import Shard, Unit
from fullpipe.stages.local_model import LocalModel


def check_shardable(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise FullpipeError(f"FSDP cannot shard {name}, which is a single number; use fsdp=False.")


class Sharded:
    """It takes its shards from `values` as they come, so a rank never holds more than a block whole."""

    def __init__(
        self, mesh: Mesh, local_model: LocalModel, slices: Slices, values: Iterable[tuple[str, Tensor]]
    ) -> None:
        masters, working = local_model.parameters, local_model.working
        made = {name: Shard(name, value, masters[name], working[name], slices) for name, value in values}
        self._shards = {name: made[name] for name in masters}
        self.parameters = {name: shard.parameter for name, shard in self._shards.items()}
        homes: dict[object, list[Shard]] = {}
        for name, shard in self._shards.items():
            homes.setdefault(None if name in local_model.spread else local_model.owners[name], []).append(shard)
        self.units = {home: Unit(shards) for home, shards in homes.items()}

    def begin_step(self, training: bool) -> None:
        for shard in self._shards.values():
            shard.master.requires_grad_(shard.parameter.requires_grad)
            shard.working.requires_grad_(shard.parameter.requires_grad)

    def gather(self, names: Sequence[str]) -> None:
        self._each(Unit.gather, names)

    def await_gather(self, names: Sequence[str]) -> None:
        self._each(Unit.await_gather, names)

    def reduce(self, names: Sequence[str]) -> None:
        self._each(Unit.take_back, names)
        self._each(Unit.reduce, names)

    def await_reduce(self, names: Sequence[str]) -> None:
        self._each(Unit.await_reduce, names)

    def end_step(self) -> None:
        for unit in self.units.values():
            unit.take_back()

    def resident(self) -> Iterator[Tensor]:
        return (shard.whole for shard in self._shards.values())

    def give_up_master(self, name: str) -> Tensor:
        """Returns where a step reads the weight's values from."""
        (shard := self._shards[name]).give_up_master()
        self.parameters[name] = shard.parameter
        return shard.values

    def _each(self, action: Callable[[Unit], None], names: Sequence[str]) -> None:
        wanted = set(names)
        for unit in self.units.values():
            if unit.shards[0].name in wanted:
                action(unit)
