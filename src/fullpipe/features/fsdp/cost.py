"""The cost of FSDP: the size of a shard, and the all-gathers and reduce-scatters of resharding block by block."""

from collections.abc import Sequence

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.partition import PassTimes
from fullpipe.costs.profile import Segment, WeightGroup


def num_shards(model: CostModel, weight: WeightGroup) -> float:
    """Returns the weights' size over that of their largest shard. A shard holds only whole experts."""
    replicas = model.num_replicas(weight) if model.config.parallel.fsdp else 1
    return weight.experts / -(-weight.experts // replicas) if weight.experts else replicas


def reshard_cost(
    model: CostModel, weights: Sequence[Sequence[WeightGroup]], segments: Sequence[Segment], times: Sequence[PassTimes]
) -> tuple[Sequence[Segment], PassTimes, float]:
    """Returns what resharding each segment's `weights` costs one micro-batch.

    That is the segments with higher peaks, the time that a neighbouring block's work does not hide, and the bytes sent.
    """
    indices = [index for index, groups in enumerate(weights) if groups]
    if not indices:
        return segments, PassTimes(0, 0, 0), 0
    blocks, changed = [weights[index] for index in indices], list(segments)
    # Both have a zero at each end, for the first and the last block's missing neighbour.
    unsharded = [0, *(sum(w.compute_bytes for w in block) for block in blocks), 0]
    grads = [0, *(sum(w.grad_bytes for w in block) for block in blocks), 0]
    for at, index in enumerate(indices, start=1):
        segment, in_backward = segments[index], unsharded[at] + unsharded[at - 1]
        # A fused backward has made about half of a block's gradients at its peak, which is in the MLP.
        fused = max(segment.fused_peak + grads[at] // 2, grads[at] - segment.activations)
        changed[index] = segment._replace(
            forward_peak=segment.forward_peak + unsharded[at] + unsharded[at + 1],
            backward_peak=segment.backward_peak + in_backward,
            weight_peak=max(segment.weight_peak, grads[at] - segment.deferred_activations) + grads[at - 1],
            fused_peak=fused + in_backward + grads[at + 1],
        )
    gathers = [sum(model.dp_collective_seconds(w.compute_bytes, w) for w in block) for block in blocks]
    scatters = [sum(model.dp_collective_seconds(w.grad_bytes, w) for w in block if w.grad_bytes) for block in blocks]

    def exposed(collectives: list[float], kind: int) -> float:
        return collectives[0] + max(0.0, sum(collectives[1:]) - sum(times[index][kind] for index in indices[1:]))

    sent = sum((2 * w.compute_bytes + w.grad_bytes) * (1 - 1 / model.num_replicas(w)) for b in blocks for w in b)
    return changed, PassTimes(exposed(gathers, 0), exposed(gathers, 1), exposed(scatters, 2)), sent
