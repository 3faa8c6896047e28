"""The objectives of `fullpipe train`, written as a user would. `rows["share"]` is 1 / the step's number of examples."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fullpipe.training.options import DEFAULT_BETA

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


def dpo(beta: float, log_probs: Tensor, rows: dict[str, Any]) -> LossAndMetrics:
    """Returns a micro-batch's part of the Direct Preference Optimization loss (Rafailov et al., 2023)."""
    return _pairwise_loss(beta * (log_probs.sum(1) - rows["reference"]), rows["share"])


def reward(scores: Tensor, rows: dict[str, Any]) -> LossAndMetrics:
    """Returns a micro-batch's part of a reward model's Bradley-Terry loss."""
    return _pairwise_loss(scores[:, 0], rows["share"])


def kto(beta: float, log_probs: Tensor, rows: dict[str, Any]) -> LossAndMetrics:
    """Returns a micro-batch's part of the Kahneman-Tversky Optimization loss (Ethayarajh et al., 2024)."""
    # A margin is positive where the log-ratio is on the side of the KL term that its label asks for.
    margins = beta * (log_probs.sum(1) - rows["reference"] - rows["kl"]) * torch.where(rows["label"], 1, -1)
    metrics = _margin_metrics(margins, rows["share"]) | {"kl": rows["kl"] * len(margins) * rows["share"]}
    return torch.sigmoid(-margins).sum() * rows["share"], metrics


def objective_arguments(name: str, beta: float | None) -> dict[str, Any]:
    """Returns the `objective` and `group_size` that `train_step`, `eval_step` and `fit` need for --objective `name`."""
    objective = reward if name == "reward" else partial(kto if name == "kto" else dpo, beta or DEFAULT_BETA)
    return {"objective": objective, "group_size": 1 if name == "kto" else 2}


def _pairwise_loss(rewards: Tensor, share: Tensor) -> LossAndMetrics:
    """Returns the logistic loss on rewards that alternate between chosen and rejected."""
    margins = rewards[0::2] - rewards[1::2]
    return -logsigmoid(margins).sum() * share, _margin_metrics(margins, share)


def _margin_metrics(margins: Tensor, share: Tensor) -> dict[str, Tensor]:
    return {"margin": margins.sum() * share, "accuracy": (margins > 0).sum() * share}
