"""The routers' load-balancing loss for a micro-batch that passes the last stage in slices.

    loss = coefficient × experts × Σ over experts of (its share of the tokens × its mean probability)

Both factors are means over the whole micro-batch, so no slice can compute a part of the loss alone. But the shares have
no gradient, and a schedule runs a micro-batch's last F before its first B. So each slice's F only adds to two sums, and
its B takes the gradient of its probabilities from the counts, which are complete by then.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fullpipe.backward.graph import surrogate_loss
from fullpipe.models.balance import balance_coefficient, experts_per_token


class SlicedBalanceLoss:
    """The balance loss that one micro-batch's slices share. The guard shows that it equals the model's own."""

    _gradient: Tensor  # of the step's loss with respect to any slice's summed probabilities, after the last F

    def __init__(self) -> None:
        self._sums: list[tuple[Tensor, Tensor, Tensor]] = []  # of each slice: counts, probabilities and tokens
        self._loss_weight = 0.0  # of the micro-batch in its step
        self._finished: list[tuple[Tensor, float]] = []

    def add(self, model: nn.Module, routers: Sequence[Tensor], mask: Tensor, loss_weight: float, last: bool) -> Tensor:
        """Adds a slice's router logits, and returns a loss of 0 whose backward brings their part of the gradient."""
        top_k, is_token = experts_per_token(model), mask.reshape(-1, 1).float()
        counts = probabilities = is_token.new_zeros(routers[0].shape[-1])
        for logits in routers:
            weights = logits.flatten(0, -2).softmax(-1)  # in the logits' own dtype, in which transformers breaks ties
            experts = weights.detach().topk(top_k).indices
            counts = counts.scatter_add(0, experts.flatten(), is_token.expand_as(experts).flatten())
            probabilities = probabilities + (weights.float() * is_token).sum(0)
        self._sums.append((counts, probabilities.detach(), is_token.sum() * len(routers)))
        self._loss_weight += loss_weight
        if last:
            counts, probability_sums, tokens = (torch.stack(sums).sum(0) for sums in zip(*self._sums, strict=True))
            slope = balance_coefficient(model) * len(counts) * (counts / tokens) / tokens
            self._gradient = slope * self._loss_weight
            self._finished = [((slope * probability_sums).sum(), self._loss_weight)]
        return surrogate_loss(probabilities, lambda: self._gradient)

    def pop_finished(self) -> list[tuple[Tensor, float]]:
        """Returns the loss with its weight in the step, once, after the last slice's F. Otherwise the list is empty."""
        finished, self._finished = self._finished, []
        return finished
