"""The objectives of `fullpipe train`, written as a user would. `rows["share"]` is one over the step's examples."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fullpipe.training.options import DEFAULT_BETA

Part = tuple[Tensor, dict[str, Tensor]]


def dpo(beta: float, log_probs: Tensor, rows: dict[str, Any]) -> Part:
    """Direct Preference Optimization (Rafailov et al., 2023)."""
    return _preferring(beta * (log_probs.sum(1) - rows["reference"]), rows["share"])


def reward(scores: Tensor, rows: dict[str, Any]) -> Part:
    """The Bradley-Terry loss."""
    return _preferring(scores[:, 0], rows["share"])


def kto(beta: float, log_probs: Tensor, rows: dict[str, Any]) -> Part:
    """Kahneman-Tversky Optimization (Ethayarajh et al., 2024). A margin is the lead on the right side of KL."""
    margins = beta * (log_probs.sum(1) - rows["reference"] - rows["kl"]) * torch.where(rows["label"], 1, -1)
    metrics = _metrics(margins, rows["share"]) | {"kl": rows["kl"] * len(margins) * rows["share"]}
    return torch.sigmoid(-margins).sum() * rows["share"], metrics


def objective_arguments(name: str, beta: float | None) -> dict[str, Any]:
    """For `train_step` and its like."""
    if name == "reward":
        return {"objective": reward, "group_size": 2}
    return {
        "objective": partial(kto if name == "kto" else dpo, beta or DEFAULT_BETA),
        "group_size": 1 + (name == "dpo"),
    }


def _preferring(rewards: Tensor, share: Tensor) -> Part:
    margins = rewards[0::2] - rewards[1::2]
    return -logsigmoid(margins).sum() * share, _metrics(margins, share)


def _metrics(margins: Tensor, share: Tensor) -> dict[str, Tensor]:
    return {"margin": margins.sum() * share, "accuracy": (margins > 0).sum() * share}
