"""One rank's share of a stack of experts. It computes through the module's own forward, with fewer experts in it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.models import compat
from fullpipe.models.inspection.experts import unwrap_experts
from fullpipe.models.wrapping import Wrapper


class RoutedTokens(NamedTuple):
    """The arguments of transformers' experts interface."""

    hidden: Tensor  # [tokens, width]
    expert_indices: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]


Carry = Callable[["LocalExperts", RoutedTokens], Tensor]


class LocalExperts(Wrapper):
    """Experts are dealt out in runs: to each expert-parallel rank in turn, and within that to each tensor-parallel one.

    `carry` brings tokens to the expert-parallel ranks' shares, and their results back.
    """

    def __init__(
        self, module: Any, ep: tuple[int, int], group: TensorParallelGroup | None, carry: Carry | None
    ) -> None:
        """`ep` is (rank, size)."""
        stack, (self._tp_rank, self._tp) = unwrap_experts(module), group.rank_and_size if group else (0, 1)
        self._group, self._carry, self.num_local_experts = group, carry, stack.num_experts // (ep[1] * self._tp)
        self._first, stack.num_experts = (
            (ep[0] * self._tp + self._tp_rank) * self.num_local_experts,
            self.num_local_experts,
        )
        while module is not stack:
            compat.narrow_expert_adapter(
                module, partial(Tensor.narrow, dim=0, start=self._first, length=self.num_local_experts)
            )
            module = module.base_layer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        routed, group = RoutedTokens(*args, *kwargs.values()), self._group
        if group:
            routed = RoutedTokens(
                group.copy_to_region(routed.hidden), routed.expert_indices, group.copy_to_region(routed.weights)
            )
        result = self._carry(self, routed) if self._carry else self.compute(routed)
        return group.reduce_from_region(result) if group else result

    def destination_ranks(self, chosen: Tensor) -> Tensor:
        """The expert-parallel rank for each choice, or -1 where another tensor-parallel rank sees to it."""
        run = chosen // self.num_local_experts
        return torch.where(run % self._tp == self._tp_rank, run // self._tp, -1)

    def compute(self, routed: RoutedTokens) -> Tensor:
        """For each token, the weighted sum of its experts that are here."""
        hidden, chosen, weights = routed
        tokens, places = self.local_assignments(chosen)
        rows, own, scales = hidden[tokens], chosen[tokens, places] - self._first, weights[tokens, places]
        if not len(tokens):  # a row of zeros keeps the graph whole, and gives the weights their gradients of zero
            rows, own, scales = (torch.cat([one, one.new_zeros(1, *one.shape[1:])]) for one in (rows, own, scales))
        results = self.inner(rows, own[:, None], scales[:, None])[: len(tokens)]
        return torch.zeros_like(hidden).index_put_((tokens,), results.to(hidden.dtype), accumulate=True)

    def local_assignments(self, chosen: Tensor) -> tuple[Tensor, ...]:
        return torch.where((chosen >= self._first) & (chosen < self._first + self.num_local_experts))
