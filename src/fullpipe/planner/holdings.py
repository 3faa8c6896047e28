"""What a stage's weights cost a rank in memory and between the replicas, whatever its micro-batches are."""

import math
from collections.abc import Sequence
from typing import Any

from fullpipe.config import OPTIMIZERS
from fullpipe.costs.cost_model import BUCKET_BYTES, CostModel
from fullpipe.costs.profile import WeightGroup


def holdings(
    grid: CostModel, weights: Sequence[WeightGroup], by_block: Sequence[WeightGroup], head: int | None
) -> dict[str, Any]:
    """Those fields of a `Price`. `by_block` are whole only while an op is at their block. `head` is its segment."""
    whole = [weight for weight in weights if weight not in by_block]
    used, trained = sum(w.compute_bytes for w in whole), sum(w.grad_bytes for w in whole)
    of_head = sum(w.grad_bytes for w in weights if not w.owners or head in w.owners)
    of_embedding = sum(w.grad_bytes for w in weights if 0 in w.owners and head not in w.owners)
    copied = sum(w.copy_bytes for w in weights)

    def own(sizes: Sequence[float], among: Sequence[WeightGroup] = weights) -> float:
        return sum(size / grid.shards_of(weight) for size, weight in zip(sizes, among, strict=True))

    states, scratches = ([_optimizer(w, grid.optimizer)[part] for w in weights] for part in (0, 1))
    own_trained, on_device = own([w.grad_bytes for w in weights]), not grid.offload_optimizer
    # A master that has gone to the host leaves its working copy, or under FSDP a shard of that.
    gone = 0 if on_device or not copied else own_trained / (2 if grid.fsdp else 1)
    stashed = (trained / 2 if copied else 2 * trained) * grid.stale  # a bf16 working copy is one of the two
    shared = sum(w.grad_bytes for w in weights if grid.replicas_of(w) > 1)
    reducing = max((w.grad_bytes / grid.shards_of(w) for w in weights), default=0) - used
    sent = [(w.compute_bytes if grid.fsdp else w.grad_bytes) + w.grad_bytes for w in whole]
    return {
        "gather": sum(grid.gather(w.compute_bytes, w) for w in whole) * grid.fsdp,
        "reduce": sum(grid.gather(w.grad_bytes, w) for w in whole if w.grad_bytes) * (1 if grid.fsdp else 2),
        "update": grid.update(own_trained, own([w.copy_bytes for w in weights])),
        "dp_bytes": sum(size * (1 - 1 / grid.replicas_of(w)) for size, w in zip(sent, whole, strict=True)),
        "weights": math.ceil(own([w.master_bytes for w in weights]) - gone) + (used if grid.fsdp else copied) + stashed,
        "optimizer": math.ceil(own(states)) * on_device,
        "forward_grads": of_head,
        "backward_grads": of_embedding,
        "weight_grads": trained - of_head - of_embedding + own([w.grad_bytes for w in by_block], by_block),
        "reduce_peak": max(reducing if grid.fsdp else min(shared, BUCKET_BYTES), max(scratches, default=0) * on_device),
        "stale_grads": trained * grid.stale,
        "on_host": (2 * own_trained + own(states)) * grid.offload_optimizer,
    }


def _optimizer(weight: WeightGroup, name: str) -> tuple[int, int]:
    return weight.optimizers[OPTIMIZERS.index(name)] if weight.optimizers else (2 * weight.grad_bytes, 0)
