"""FSDP block by block, as in ZeRO-3: within each op, a block is all-gathered while the one before runs, then freed.

    F    gather 0 | gather 1, run 0 | gather 2, run 1 | run 2 |
    BW   gather 2 | gather 1, run 2 | gather 0, reduce 2, run 1 | reduce 1, run 0 | reduce 0

B only gathers and W only reduces. The order follows from the op alone, and hooks on the blocks say how far it has come.
Whatever is left runs at the op's end, so a replica that lacks this micro-batch posts the same collectives.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fullpipe.features.fsdp.params import FSDPParamGroup
from fullpipe.models.tensors import iter_tensors
from fullpipe.models.wrapping import Around, wrap
from fullpipe.schedule import Kind, Op
from fullpipe.stages.local_model import LocalModel


class BlockResharder:
    """Unshards each block just before it runs and reshards it afterwards, as `reshard_after_forward` does in FSDP2.

    `param_groups` is keyed by the set of blocks that use a group. `before_reduce` is called with the names of the
    weights whose gradients are about to be reduced.
    """

    def __init__(
        self, local_model: LocalModel, param_groups: Mapping[object, FSDPParamGroup], before_reduce: Callable[..., None]
    ) -> None:
        found = {index: param_groups.get(frozenset({index})) for index in range(len(local_model.blocks))}
        self._groups = {index: group for index, group in found.items() if group}
        self._blocks_by_stage = {
            stage: [index for index in blocks if index in self._groups]
            for stage, blocks in local_model.blocks_by_stage.items()
        }
        self.param_names = frozenset(param.name for group in self._groups.values() for param in group.params)
        self._before_reduce, self._context = before_reduce, local_model.context
        self._kind: Kind | None = None  # of the op that is running
        self._order: Sequence[int] = ()
        self._position = -1  # of the running block in `_order`
        for index in self._groups:
            wrap(local_model.blocks[index], Around(self._run_block, index))

    def enter(self, op: Op) -> None:
        """Begins an op, and starts all-gathering the first block that it runs."""
        self._kind, self._position = op.kind, -1
        self._order = self._blocks_by_stage[op.stage][:: -1 if op.kind in (Kind.B, Kind.BW) else 1]
        if op.kind is not Kind.W and self._order:
            self._groups[self._order[0]].unshard()

    def leave(self) -> None:
        """Ends the op, after running those of its collectives that no hook has triggered."""
        self._advance(len(self._order) + 1)
        self.reset()

    def reset(self) -> None:
        """Forgets the running op, which a failed step may have left behind."""
        self._kind, self._order = None, ()

    def unshard_block(self, index: int) -> None:
        """Advances to a block and unshards it, for a caller that uses its weights without running its forward."""
        if index in self._order:
            self._advance(self._order.index(index))

    def _run_block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._kind is not Kind.F:  # the block is being recomputed, or is generating
            return forward(*args, **kwargs)
        self._advance(self._order.index(index))
        result = forward(*args, **kwargs)
        for tensor in iter_tensors(result):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._pre_backward, index))
        return result

    def _pre_backward(self, index: int, grad: Tensor) -> None:
        """Unshards a block when the gradient of its output arrives."""
        if self._kind is not Kind.F and self._order.index(index) > self._position:
            self._advance(self._order.index(index))
            if self._kind is Kind.B:  # W runs its queue from the end, so this follows the block's weight gradients
                self._context.defer(lambda: self._advance(self._order.index(index) + 1))  # which starts their reduction

    def _advance(self, position: int) -> None:
        """Runs, in their fixed order, all collectives that are due before the block at `position` runs."""
        while self._position < position:
            self._position += 1
            nearby = range(self._position - 2, self._position + 2)
            before_previous, previous, current, following = map(self._group_at, nearby)
            gathers, reduces = self._kind is not Kind.W, self._kind in (Kind.W, Kind.BW)
            if previous and gathers:
                previous.reshard()
            if before_previous and reduces:
                before_previous.wait_for_reduce_grads()
            if following and gathers:
                following.unshard()
            if previous and reduces:
                self._before_reduce([param.name for param in previous.params])
                previous.reduce_grads()
            if current and gathers:
                current.wait_for_unshard()

    def _group_at(self, position: int) -> FSDPParamGroup | None:
        return self._groups[self._order[position]] if 0 <= position < len(self._order) else None
