"""The part of a stage's cost that follows from its weights alone: their memory, collectives and update."""

import math
from collections.abc import Callable, Sequence

from fullpipe.config import OPTIMIZERS
from fullpipe.costs.cost_model import BUCKET_BYTES, CostModel
from fullpipe.costs.profile import WeightGroup
from fullpipe.features.fsdp.cost import num_shards
from fullpipe.features.offload.cost import host_update_seconds


def weight_costs(
    model: CostModel, weights: Sequence[WeightGroup], resharded: Sequence[WeightGroup], head: int | None
) -> dict[str, float]:
    """Returns the fields of a `StageCost` that follow from the stage's `weights`.

    Those in `resharded` are unsharded only while an op is at their block. `head` is the head's segment, if it is here.
    """
    config = model.config
    fsdp, on_host = config.parallel.fsdp, config.memory.offload_optimizer
    keeps_two_versions = config.schedule.is_pipedream

    def local_bytes(size: Callable[[WeightGroup], float], among: Sequence[WeightGroup] = weights) -> float:
        return sum(size(weight) / num_shards(model, weight) for weight in among)

    def state_and_scratch(weight: WeightGroup) -> tuple[int, int]:
        index = OPTIMIZERS.index(config.training.optimizer)
        return weight.optimizers[index] if weight.optimizers else (2 * weight.grad_bytes, 0)

    resident = [w for w in weights if w not in resharded]
    unsharded = sum(w.compute_bytes for w in resident)
    grads = sum(w.grad_bytes for w in resident)
    head_grads = sum(w.grad_bytes for w in weights if not w.owners or head in w.owners)
    embedding_grads = sum(w.grad_bytes for w in weights if 0 in w.owners and head not in w.owners)
    copies = sum(w.copy_bytes for w in weights)
    local_grads = local_bytes(lambda w: w.grad_bytes)
    local_state = local_bytes(lambda w: state_and_scratch(w)[0])

    # A master weight that is offloaded leaves its working copy, or under FSDP a shard of that.
    offloaded = local_grads / (2 if fsdp else 1) if on_host and copies else 0
    stashed = (grads / 2 if copies else 2 * grads) * keeps_two_versions  # a bf16 working copy is one of the two
    if fsdp:
        reduce_buffer = max((w.grad_bytes / num_shards(model, w) for w in weights), default=0) - unsharded
    else:
        reduce_buffer = min(sum(w.grad_bytes for w in weights if model.num_replicas(w) > 1), BUCKET_BYTES)
    if on_host:
        update, scratch = host_update_seconds(model.cluster, local_grads), 0
    else:
        update = model.update_seconds(local_grads, local_bytes(lambda w: w.copy_bytes))
        scratch = max((state_and_scratch(w)[1] for w in weights), default=0)
    scatter = sum(model.dp_collective_seconds(w.grad_bytes, w) for w in resident if w.grad_bytes)
    sent = (
        ((w.compute_bytes if fsdp else w.grad_bytes) + w.grad_bytes) * (1 - 1 / model.num_replicas(w)) for w in resident
    )
    masters = math.ceil(local_bytes(lambda w: w.master_bytes) - offloaded)
    return {
        "gather": sum(model.dp_collective_seconds(w.compute_bytes, w) for w in resident) * fsdp,
        "reduce": scatter * (1 if fsdp else 2),
        "update": update,
        "dp_bytes": sum(sent),
        "weights": masters + (unsharded if fsdp else copies) + stashed,
        "optimizer": 0 if on_host else math.ceil(local_state),
        "forward_grads": head_grads,
        "backward_grads": embedding_grads,
        "weight_grads": grads - head_grads - embedding_grads + local_bytes(lambda w: w.grad_bytes, resharded),
        "reduce_peak": max(reduce_buffer, scratch),
        "stale_grads": grads * keeps_two_versions,
        "on_host": (2 * local_grads + local_state) * on_host,
    }
