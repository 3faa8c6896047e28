"""The log-probabilities of some tokens, with a gradient, and without whole logits.

Each one's gradient is known only once the objective has seen them all. So the chunks run twice: forward alone for the
values, and in B forward again and backward.
"""

from typing import Any

import torch
from torch import Tensor

from fullpipe.backward.deferred import deferring
from fullpipe.head.chunks import ANCHOR, ChunkedCrossEntropy, choose_chunking, snapshot_rng
from fullpipe.head.logits import LazyLogits


def log_probs(logits: Tensor, places: Tensor, targets: Tensor) -> Tensor:
    """Of each target, under the logits at its place among all rows' tokens. In fp32 at least."""
    if not (lazy := isinstance(logits, LazyLogits) and logits.lazy_source()):
        picked = logits.flatten(0, -2).index_select(0, places)
        exact = picked.to(torch.promote_types(picked.dtype, torch.float32))
        return exact.log_softmax(-1).gather(1, targets[:, None])[:, 0]
    hidden, recipe = lazy[0].flatten(0, -2), lazy[1]
    chunking, hidden = choose_chunking(recipe, hidden), hidden.index_select(0, places)
    chunks = ChunkedCrossEntropy(recipe, hidden, targets, torch.ones_like(targets, dtype=torch.bool), False, chunking)
    values: Tensor = _LogProbs.apply(ANCHOR if recipe.differentiable else None, hidden, chunks)
    return values


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, hidden: Tensor, chunks: ChunkedCrossEntropy) -> Tensor:
        ctx.chunks, ctx.replay = chunks, snapshot_rng(hidden)
        return -chunks.run_per_row(None)[0][:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chunks, ctx.chunks = ctx.chunks, None
        with ctx.replay(), deferring(None):  # or every chunk's logits would wait for W
            return None, chunks.by_row(-grad[:, None])[1], None
