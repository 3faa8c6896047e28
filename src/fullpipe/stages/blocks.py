"""Runs one block of a stage, under the activation checkpointing that the stage has for it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fullpipe.models.op_context import OpContext
from fullpipe.stages.global_state import seed_dropout
from fullpipe.stages.recompute import Checkpoint
from fullpipe.stages.selective import SelectiveCheckpoint
from fullpipe.stages.stage import StageSpec


def run_block(
    block: Callable[[Any], Any], input: Any, context: OpContext, stage: StageSpec, seed: int, index: int
) -> Any:
    """Returns `block(input)`, with dropout seeded by `seed` and `index`, and checkpointed if the stage says so."""
    seed_dropout(stage.device, seed, index)
    if not (index in stage.recomputed and torch.is_grad_enabled()):
        return block(input)
    checkpoint = (SelectiveCheckpoint if stage.selective else Checkpoint)(block, context, stage.device, seed, index)
    if context.recomputations is not None:
        context.recomputations.append(weakref.WeakMethod(checkpoint.recompute))
    return checkpoint.run(input)
