"""One rank's share of a stack of experts. It computes through the module's own forward, with fewer experts in it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.features.tensor.collectives import TensorGroup
from fullpipe.models import compat
from fullpipe.models.inspection.experts import stack_of
from fullpipe.models.wrapping import Wrapper


class Routed(NamedTuple):
    """The arguments of transformers' experts interface."""

    hidden: Tensor  # [tokens, width]
    chosen: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]


Carry = Callable[["Share", Routed], Tensor]


class Share(Wrapper):
    """Experts are dealt out in runs: to each expert-parallel rank in turn, and within that to each tensor-parallel one.

    `carry` brings tokens to the expert-parallel ranks' shares, and their results back.
    """

    def __init__(self, module: Any, ep: tuple[int, int], group: TensorGroup | None, carry: Carry | None) -> None:
        """`ep` is (rank, size)."""
        stack, (self._tp_rank, self._tp) = stack_of(module), group.place if group else (0, 1)
        self._group, self._carry, self.count = group, carry, stack.num_experts // (ep[1] * self._tp)
        self._first, stack.num_experts = (ep[0] * self._tp + self._tp_rank) * self.count, self.count
        while module is not stack:
            compat.narrow_expert_adapter(module, partial(Tensor.narrow, dim=0, start=self._first, length=self.count))
            module = module.base_layer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        routed, group = Routed(*args, *kwargs.values()), self._group
        if group:
            routed = Routed(group.replicate(routed.hidden), routed.chosen, group.replicate(routed.weights))
        result = self._carry(self, routed) if self._carry else self.compute(routed)
        return group.add_up(result) if group else result

    def destinations(self, chosen: Tensor) -> Tensor:
        """The expert-parallel rank for each choice, or -1 where another tensor-parallel rank sees to it."""
        run = chosen // self.count
        return torch.where(run % self._tp == self._tp_rank, run // self._tp, -1)

    def compute(self, routed: Routed) -> Tensor:
        """For each token, the weighted sum of its experts that are here."""
        hidden, chosen, weights = routed
        tokens, places = self.own_choices(chosen)
        rows, own, scales = hidden[tokens], chosen[tokens, places] - self._first, weights[tokens, places]
        if not len(tokens):  # a row of zeros keeps the graph whole, and gives the weights their gradients of zero
            rows, own, scales = (torch.cat([one, one.new_zeros(1, *one.shape[1:])]) for one in (rows, own, scales))
        results = self.inner(rows, own[:, None], scales[:, None])[: len(tokens)]
        return torch.zeros_like(hidden).index_put_((tokens,), results.to(hidden.dtype), accumulate=True)

    def own_choices(self, chosen: Tensor) -> tuple[Tensor, ...]:
        return torch.where((chosen >= self._first) & (chosen < self._first + self.count))
