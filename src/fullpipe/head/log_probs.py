"""Differentiable log-probabilities of some tokens, computed without the full logits.

Each one's gradient is known only once the objective has seen them all. So the chunks run twice: forward alone for the
values, and in B forward again and backward.
"""

from typing import Any

import torch
from torch import Tensor

from fullpipe.backward.graph import ANCHOR
from fullpipe.head.chunks import ChunkedCrossEntropy, LogitsRecipe, snapshot_rng
from fullpipe.head.labelled import first_labelled
from fullpipe.head.logits import LazyLogits


def log_probs(logits: Tensor, token_indices: Tensor, targets: Tensor) -> Tensor:
    """Returns each target's log-probability, in fp32 at least, under the logits at its flattened token index."""
    source = logits.lazy_source() if isinstance(logits, LazyLogits) else None
    if source is None:
        selected = logits.flatten(0, -2).index_select(0, token_indices)
        selected = selected.to(torch.promote_types(selected.dtype, torch.float32))
        return selected.log_softmax(-1).gather(1, targets[:, None])[:, 0]
    all_hidden, recipe = source[0].flatten(0, -2), source[1]
    hidden = all_hidden.index_select(0, token_indices)
    has_target = torch.ones_like(targets, dtype=torch.bool)
    chunks = ChunkedCrossEntropy(recipe, hidden, targets, has_target, len(all_hidden), mean=False)
    values: Tensor = _LogProbs.apply(ANCHOR if recipe.differentiable else None, hidden, chunks, recipe)
    return values


def counted_cross_entropy(logits: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """Returns the mean cross entropy in which each token with a target, in order, counts as often as `counts` says."""
    targets = targets.flatten()
    labelled = first_labelled(targets >= 0, len(counts))
    return -(log_probs(logits, labelled, targets[labelled]) * counts).sum() / counts.sum()


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, hidden: Tensor, chunks: ChunkedCrossEntropy, recipe: LogitsRecipe
    ) -> Tensor:
        ctx.chunks, ctx.replay_rng = chunks, snapshot_rng(hidden)
        ctx.without_deferral = recipe.without_deferral
        return -chunks.run_per_row(None)[0][:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chunks, ctx.chunks = ctx.chunks, None
        with ctx.replay_rng(), ctx.without_deferral():  # or every chunk's logits would wait for W
            return None, chunks.run_per_row(-grad[:, None])[1], None, None
