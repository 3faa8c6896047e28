"""The loss on data that is not trained on."""

import math

from fullpipe.data.corpus import Corpus
from fullpipe.distributed.mesh import Mesh
from fullpipe.runtime.formats import IGNORE_INDEX
from fullpipe.training.data.microbatches import MicrobatchBuilder

_LARGEST_EXPONENT = 700


def evaluate(steps: MicrobatchBuilder, mesh: Mesh, corpus: Corpus, batch_size: int) -> dict[str, float]:
    """Means over all labelled tokens, with no balance loss, so they depend on neither the batch size nor the layout."""
    pipe, sums, counts = steps.pipe, [], []
    for batch in steps.steps(corpus, batch_size, None, 0, len(corpus)):
        pipe.eval_step(batch)
        sums.append(pipe._engine.loss_sums.tolist())
        counts.append(sum(int((part["labels"] != IGNORE_INDEX).sum()) for part in batch))
    replicas = dict(mesh.all_gather_object((pipe.dp_rank, counts)))
    weights = [sum(column) for column in zip(*replicas.values(), strict=True)]
    total, hits, covered = (
        sum(value * weight for value, weight in zip(column, weights, strict=True) if weight)
        for column in zip(*sums, strict=True)
    )
    loss = total / sum(weights) if any(weights) else math.nan
    found = {"eval_loss": loss, "eval_perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}
    return found | ({"eval_token_accuracy": hits / covered} if covered else {})
