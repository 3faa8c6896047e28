"""The routers' load-balancing loss for a micro-batch whose tokens pass the last stage in several units.

    loss = coefficient × experts × Σ over experts of (its share of the tokens × its mean probability)

Both factors are means over the whole micro-batch, so no unit can compute a part of the loss alone. But the shares have
no gradient, and a schedule runs the F of all those units before the B of any. So each F only adds to two sums, and its
B takes the gradient of its probabilities from the counts, which are complete by then. A shared token counts once for
each of its rows, in each of their micro-batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.backward.graph import surrogate_loss
from fullpipe.models.balance import balance_coefficient, experts_per_token
from fullpipe.models.devices import upload


@dataclass(eq=False)
class BalanceLoss:
    """One micro-batch's balance loss. The guard shows that it equals the model's own."""

    weight: float  # the micro-batch's labelled tokens
    tokens: int = 0
    units: int = 0  # that hold any of those tokens
    sums: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # of each unit: counts and probabilities
    gradient: Tensor = field(init=False)  # of the step's loss with respect to any unit's summed probabilities


class BalanceTerms:
    """One unit's part in the balance losses of the micro-batches whose tokens it holds."""

    def __init__(self, losses: Sequence[BalanceLoss], row_counts: Any) -> None:
        """`row_counts` is an array [losses, tokens] of how many rows of each micro-batch have each token."""
        self._losses, self._row_counts = losses, torch.from_numpy(row_counts).float()
        self._finished: list[tuple[Tensor, float]] = []
        for loss, counts in zip(losses, row_counts, strict=True):
            loss.tokens += int(counts.sum())
            loss.units += 1

    def add(self, model: nn.Module, routers: Sequence[Tensor], step_weight: float) -> Tensor:
        """Adds the unit's router logits, and returns a loss of 0 whose backward brings their part of the gradient."""
        top_k, row_counts = experts_per_token(model), upload(self._row_counts, routers[0].device)
        hits = probabilities = row_counts.new_zeros(row_counts.shape[1], routers[0].shape[-1])
        for logits in routers:
            weights = logits.flatten(0, -2).softmax(-1)  # in the logits' own dtype, in which transformers breaks ties
            hits = hits.scatter_add(1, weights.detach().topk(top_k).indices, torch.ones_like(hits))
            probabilities = probabilities + weights.float()
        # In float64, which neither autocast nor TF32 rounds.
        hits, probabilities = (
            (row_counts.double() @ per_token.double()).float() for per_token in (hits, probabilities)
        )
        for loss, *sums in zip(self._losses, hits, probabilities.detach(), strict=True):
            loss.sums.append((sums[0], sums[1]))
            if len(loss.sums) == loss.units:
                self._finish(loss, balance_coefficient(model), len(routers), loss.weight / step_weight)
        losses, empty = self._losses, hits  # a unit of nothing but padding has a part in none
        return surrogate_loss(
            probabilities, lambda: torch.stack([loss.gradient for loss in losses]) if losses else empty
        )

    def pop_finished(self) -> list[tuple[Tensor, float]]:
        """Returns, once, the losses that this unit has completed, each with its weight in the step."""
        finished, self._finished = self._finished, []
        return finished

    def _finish(self, loss: BalanceLoss, coefficient: float, routers: int, share: float) -> None:
        counts, probabilities = (torch.stack(sums).sum(0) for sums in zip(*loss.sums, strict=True))
        slope = coefficient * len(counts) * counts / (loss.tokens * routers) ** 2
        loss.gradient = slope * share
        self._finished.append(((slope * probabilities).sum(), share))
