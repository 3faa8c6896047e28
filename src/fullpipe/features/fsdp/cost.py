"""What it adds to a stage's ops that FSDP gathers and reduces block by block."""

from collections.abc import Sequence
from typing import NamedTuple

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.partition import PassTimes
from fullpipe.costs.profile import Segment, WeightGroup

_NONE = WeightGroup((), 0, 0, 0, 0)


class Resharded(NamedTuple):
    segments: Sequence[Segment]  # with the whole weights and gradients in their peaks
    waits: PassTimes  # seconds
    sent: float  # bytes, for one micro-batch


def resharded(
    weights: Sequence[Sequence[WeightGroup]],
    segments: Sequence[Segment],
    work: Sequence[PassTimes],
    grid: CostModel,
) -> Resharded:
    """`weights` are those of each segment that pass so. One block's traffic hides behind its neighbour's work."""
    own = [index for index, weight in enumerate(weights) if weight]
    if not own:
        return Resharded(segments, PassTimes(0, 0, 0), 0)
    parts, changed = [weights[index] for index in own], list(segments)
    blocks = [
        _NONE._replace(compute_bytes=sum(w.compute_bytes for w in one), grad_bytes=sum(w.grad_bytes for w in one))
        for one in parts
    ]
    # A fused backward has made about half of a block's gradients at its peak, which is in the MLP.
    for index, before, block, after in zip(own, [_NONE, *blocks], blocks, [*blocks[1:], _NONE], strict=False):
        one, backward = segments[index], block.compute_bytes + before.compute_bytes
        changed[index] = one._replace(
            forward_peak=one.forward_peak + block.compute_bytes + after.compute_bytes,
            backward_peak=one.backward_peak + backward,
            weight_peak=max(one.weight_peak, block.grad_bytes - one.deferred_activations) + before.grad_bytes,
            fused_peak=max(one.fused_peak + block.grad_bytes // 2, block.grad_bytes - one.activations)
            + backward
            + after.grad_bytes,
        )
    gathers = [sum(grid.gather(w.compute_bytes, w) for w in one) for one in parts]
    reductions = [sum(grid.gather(w.grad_bytes, w) for w in one if w.grad_bytes) for one in parts]

    def wait(traffic: list[float], kind: int) -> float:
        return traffic[0] + max(0.0, sum(traffic[1:]) - sum(work[index][kind] for index in own[1:]))

    waits = PassTimes(wait(gathers, 0), wait(gathers, 1), wait(reductions, 2))
    sent = sum((2 * w.compute_bytes + w.grad_bytes) * (1 - 1 / grid.replicas_of(w)) for one in parts for w in one)
    return Resharded(changed, waits, sent)
