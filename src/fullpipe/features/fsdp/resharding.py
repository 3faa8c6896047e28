"""FSDP block by block, as in ZeRO-3: within each op, a block is gathered while the one before it runs, and then freed.

    F    gather 0 | gather 1, run 0 | gather 2, run 1 | run 2 |
    BW   gather 2 | gather 1, run 2 | gather 0, reduce 2, run 1 | reduce 1, run 0 | reduce 0

B only gathers and W only reduces. The order follows from the op alone, and hooks on the blocks say how far it has come.
What is left at the op's end is done then, so a replica that has no such micro-batch posts the same collectives.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fullpipe.backward import deferred
from fullpipe.features.fsdp.params import FSDPParamGroup
from fullpipe.models.tensors import iter_tensors
from fullpipe.models.wrapping import Wrapper, wrap
from fullpipe.schedule import Kind, Op
from fullpipe.stages.local_model import LocalModel


class BlockResharder:
    """`units` go by their owners. `before_reduce` is called with the names of the weights that are about to be."""

    def __init__(
        self,
        local_model: LocalModel,
        units: Mapping[object, FSDPParamGroup],
        before_reduce: Callable[[list[str]], None],
    ) -> None:
        found = {index: units.get(frozenset({index})) for index in range(len(local_model.blocks))}
        self._units = {index: unit for index, unit in found.items() if unit}
        self._blocks_of = {
            stage: [index for index in blocks if index in self._units]
            for stage, blocks in local_model.blocks_by_stage.items()
        }
        self.param_names = frozenset(shard.name for unit in self._units.values() for shard in unit.params)
        self._before_reduce = before_reduce
        self._kind: Kind | None = None  # of the op that is running
        self._order: Sequence[int] = ()
        self._place = -1  # in that order, of the block that is running
        for index in self._units:
            wrap(local_model.blocks[index], _Resharded(self, index))

    def enter(self, op: Op) -> None:
        self._kind, self._place = op.kind, -1
        self._order = self._blocks_of[op.stage][:: -1 if op.kind in (Kind.B, Kind.BW) else 1]
        if op.kind is not Kind.W and self._order:
            self._units[self._order[0]].unshard()

    def leave(self) -> None:
        self._advance(len(self._order) + 1)
        self.reset()

    def reset(self) -> None:
        self._kind, self._order = None, ()

    def unshard_block(self, index: int) -> None:
        """Make a block's weights whole, where no hook will."""
        if index in self._order:
            self._advance(self._order.index(index))

    def run_forward(self, index: int) -> bool:
        """False if the block runs for another reason: to be recomputed, or to generate."""
        if self._kind is Kind.F:
            self._advance(self._order.index(index))
        return self._kind is Kind.F

    def run_backward(self, index: int, grad: Tensor) -> None:
        if self._kind is not Kind.F and self._order.index(index) > self._place:
            self._advance(self._order.index(index))
            if self._kind is Kind.B:  # W takes its jobs from the end, so this one follows the block's own
                deferred.defer(partial(self._end_weights, index))

    def _end_weights(self, index: int) -> None:
        self._advance(self._order.index(index) + 1)

    def _advance(self, place: int) -> None:
        while self._place < place:
            self._place += 1
            older, done, now, following = (self._at(self._place + shift) for shift in (-2, -1, 0, 1))
            gathers, reduces = self._kind is not Kind.W, self._kind in (Kind.W, Kind.BW)
            if done and gathers:
                done.reshard()
            if older and reduces:
                older.wait_for_reduce_grads()
            if following and gathers:
                following.unshard()
            if done and reduces:
                self._before_reduce([shard.name for shard in done.params])
                done.reduce_grads()
            if now and gathers:
                now.wait_for_unshard()

    def _at(self, place: int) -> FSDPParamGroup | None:
        return self._units[self._order[place]] if 0 <= place < len(self._order) else None


class _Resharded(Wrapper):
    def __init__(self, resharder: BlockResharder, index: int) -> None:
        self._resharder, self._index = resharder, index

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first_run = self._resharder.run_forward(self._index)
        result = self.inner(*args, **kwargs)
        for tensor in iter_tensors(result if first_run else ()):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._resharder.run_backward, self._index))
        return result
