"""Which part of a model a stage runs, and how."""

from dataclasses import dataclass

import torch

from fullpipe.models.meta_model import LossFunction


@dataclass(frozen=True)
class StageSpec:
    blocks: range
    first: bool  # it holds the embedding
    last: bool  # it holds the head and the loss
    device: torch.device
    recomputed: frozenset[int]
    loss_fn: LossFunction | None
