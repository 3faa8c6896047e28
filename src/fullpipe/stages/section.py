"""The description of one pipeline stage."""

from dataclasses import dataclass

import torch

from fullpipe.models.meta_model import LossFunction


@dataclass(frozen=True)
class StageSpec:
    """Which part of a model a stage runs, and how."""

    blocks: range
    first: bool  # it holds the embedding
    last: bool  # it holds the head and the loss
    device: torch.device
    recomputed: frozenset[int] = frozenset()  # the blocks under activation checkpointing
    loss_fn: LossFunction | None = None
