"""The balance loss of a micro-batch that passes the last stage in slices.

    loss = coefficient × experts × Σ over experts of (its share of the tokens × its mean probability)

Both factors are means over the whole micro-batch, so no slice can compute a part of the loss alone. But the shares have
no gradient, and a schedule runs a micro-batch's last F before its first B. So each slice's F only adds to two sums, and
its B takes the gradient of its probabilities from the counts, which are complete by then.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fullpipe.backward.graph import surrogate_loss
from fullpipe.features.slices.carry import Slice
from fullpipe.models.balance import balance_coefficient, experts_per_token


class SlicedBalanceLoss:
    """Shared by the slices of one micro-batch. A trial on a tiny copy proves that it is the model's own loss."""

    def __init__(self) -> None:
        self._sums: list[tuple[Tensor, Tensor, Tensor]] = []  # of each slice: counts, probabilities and tokens
        self._loss_weight = 0.0  # of the micro-batch in its step
        self._gradient: Tensor | None = None
        self._finished: list[tuple[Tensor, float]] = []

    def add(self, model: nn.Module, routers: Sequence[Tensor], mask: Tensor, loss_weight: float, last: bool) -> Tensor:
        """Count a slice's tokens. Returns a loss of 0, whose backward brings the slice's part of the gradient."""
        top_k, real = experts_per_token(model), mask.reshape(-1, 1).float()
        counts = probabilities = real.new_zeros(routers[0].shape[-1])
        for logits in routers:
            weights = logits.flatten(0, -2).softmax(-1)  # in the logits' own type, in which transformers breaks ties
            chosen = weights.detach().topk(top_k).indices
            counts = counts.scatter_add(0, chosen.flatten(), real.expand_as(chosen).flatten())
            probabilities = probabilities + (weights.float() * real).sum(0)
        self._sums.append((counts, probabilities.detach(), real.sum() * len(routers)))
        self._loss_weight += loss_weight
        if last:
            self._finish(balance_coefficient(model))
        return surrogate_loss(probabilities, self.gradient)

    def take_finished(self) -> list[tuple[Tensor, float]]:
        """The loss with its weight in the step, for the first call after the last slice's F. Otherwise it is empty."""
        finished, self._finished = self._finished, []
        return finished

    def gradient(self) -> Tensor:
        """The gradient of the step's loss with respect to any slice's summed probabilities."""
        assert self._gradient is not None
        return self._gradient

    def _finish(self, coefficient: float) -> None:
        counts, probabilities, tokens = (torch.stack(column).sum(0) for column in zip(*self._sums, strict=True))
        slope = coefficient * len(counts) * (counts / tokens) / tokens
        self._gradient = slope * self._loss_weight
        self._finished = [((slope * probabilities).sum(), self._loss_weight)]


@dataclass(frozen=True)
class BalancedSlice(Slice):
    """A slice of a micro-batch that has a balance loss."""

    balance: SlicedBalanceLoss
