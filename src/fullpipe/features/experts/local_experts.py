"""One rank's shard of an MoE layer's experts. It runs the module's own forward, with fewer experts in it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.models import compat
from fullpipe.models.adapters.layers import base_layer
from fullpipe.models.wrapping import Wrapper


class RoutedTokens(NamedTuple):
    """Tokens with their router's choices: the arguments of transformers' experts interface."""

    hidden: Tensor  # [tokens, hidden size]
    expert_indices: Tensor  # [tokens, top-k]
    weights: Tensor  # [tokens, top-k]


RunExperts = Callable[["LocalExperts", RoutedTokens], Tensor]


class LocalExperts(Wrapper):
    """The forward of an experts module that holds only this rank's experts.

    Each expert-parallel rank has a contiguous range of them, which its tensor-parallel ranks divide in the same way.
    """

    def __init__(
        self, module: Any, ep: tuple[int, int], group: TensorParallelGroup | None, run_experts: RunExperts | None
    ) -> None:
        """`ep` is (rank, size). `run_experts` dispatches and combines over those ranks; None computes locally."""
        self._stack = stack = base_layer(module)
        self._skips_sentinels = compat.skips_expert_sentinels(stack)
        ep_rank, ep_size = ep
        self._tp_rank, self._tp = group.rank_and_size if group else (0, 1)
        self._group, self._run_experts = group, run_experts
        stack.num_experts = self.num_local_experts = stack.num_experts // (ep_size * self._tp)
        self._first: int = (ep_rank * self._tp + self._tp_rank) * self.num_local_experts
        narrow = partial(Tensor.narrow, dim=0, start=self._first, length=self.num_local_experts)
        while module is not stack:
            compat.narrow_expert_adapter(module, narrow)
            module = module.base_layer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        routed, group = RoutedTokens(*args, *kwargs.values()), self._group
        if group:
            hidden, weights = group.copy_to_region(routed.hidden), group.copy_to_region(routed.weights)
            routed = RoutedTokens(hidden, routed.expert_indices, weights)
        result = self._run_experts(self, routed) if self._run_experts else self.compute(routed)
        return group.reduce_from_region(result) if group else result

    def destination_ranks(self, expert_indices: Tensor) -> Tensor:
        """Returns each chosen expert's expert-parallel rank, or -1 where another tensor-parallel rank holds it."""
        shard = expert_indices // self.num_local_experts
        return torch.where(shard % self._tp == self._tp_rank, shard // self._tp, -1)

    def compute(self, routed: RoutedTokens) -> Tensor:
        """Returns, for each token, the weighted sum of the outputs of those of its experts that this rank holds."""
        if self.keeps_all_choices(routed.hidden):
            return self._compute_with_sentinels(routed)
        return self._compute_assignments(routed, *self.local_assignments(routed.expert_indices))

    def compute_counted(self, routed: RoutedTokens, num_assignments: int) -> Tensor:
        """Returns what `compute` does, given how many of the choices are of this rank's experts."""
        assignments = torch.nonzero_static(self._is_local(routed.expert_indices), size=num_assignments)
        return self._compute_assignments(routed, *assignments.unbind(1))

    def local_assignments(self, expert_indices: Tensor) -> tuple[Tensor, ...]:
        """Returns the token index and the top-k index of each choice of an expert that this rank holds."""
        return torch.where(self._is_local(expert_indices))

    def keeps_all_choices(self, hidden: Tensor) -> bool:
        """Returns whether other ranks' choices keep their rows, since counting the local ones would be a sync."""
        return hidden.is_cuda and self._skips_sentinels

    def _is_local(self, expert_indices: Tensor) -> Tensor:
        return expert_indices.ge(self._first) & expert_indices.lt(self._first + self.num_local_experts)

    def _compute_assignments(self, routed: RoutedTokens, tokens: Tensor, choices: Tensor) -> Tensor:
        rows = routed.hidden[tokens]
        local_indices = routed.expert_indices[tokens, choices] - self._first
        weights = routed.weights[tokens, choices]
        if not len(tokens):  # a row of zeros keeps the graph whole, and gives the weights their gradients of zero
            rows, local_indices, weights = map(_append_zero_row, (rows, local_indices, weights))
        results = self.inner(rows, local_indices[:, None], weights[:, None])[: len(tokens)]
        return torch.zeros_like(routed.hidden).index_put_((tokens,), results.to(routed.hidden.dtype), accumulate=True)

    def _compute_with_sentinels(self, routed: RoutedTokens) -> Tensor:
        """Gives other ranks' choices an index past the last expert, whose rows the grouped matmul skips."""
        is_local = self._is_local(routed.expert_indices)
        local_indices = torch.where(is_local, routed.expert_indices - self._first, self.num_local_experts)
        with compat.expert_sentinels(self._stack):
            result: Tensor = self.inner(routed.hidden, local_indices, routed.weights.masked_fill(~is_local, 0))
        return result


def _append_zero_row(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])
