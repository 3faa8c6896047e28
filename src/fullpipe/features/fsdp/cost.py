"""What it adds to a stage's ops that FSDP gathers and reduces block by block."""

from collections.abc import Sequence
from typing import NamedTuple

from fullpipe.costs.grid import Grid
from fullpipe.costs.profile import Segment, Weight
from fullpipe.planner.partition import Work

_NONE = Weight((), 0, 0, 0, 0)


class Resharded(NamedTuple):
    segments: Sequence[Segment]  # with the whole weights and gradients in their peaks
    waits: Work  # seconds
    sent: float  # bytes, for one micro-batch


def resharded(
    weights: Sequence[Sequence[Weight]],
    segments: Sequence[Segment],
    work: Sequence[Work],
    grid: Grid,
) -> Resharded:
    """`weights` are those of each segment that pass so. One block's traffic hides behind its neighbour's work."""
    own = [index for index, weight in enumerate(weights) if weight]
    if not own:
        return Resharded(segments, Work(0, 0, 0), 0)
    parts, changed = [weights[index] for index in own], list(segments)
    blocks = [_NONE._replace(used=sum(w.used for w in one), trained=sum(w.trained for w in one)) for one in parts]
    # A fused backward has made about half of a block's gradients at its peak, which is in the MLP.
    for index, before, block, after in zip(own, [_NONE, *blocks], blocks, [*blocks[1:], _NONE], strict=False):
        one, backward = segments[index], block.used + before.used
        changed[index] = one._replace(
            forward_peak=one.forward_peak + block.used + after.used,
            backward_peak=one.backward_peak + backward,
            weight_peak=max(one.weight_peak, block.trained - one.held_for_weights) + before.trained,
            fused_peak=max(one.fused_peak + block.trained // 2, block.trained - one.held) + backward + after.trained,
        )
    gathers = [sum(grid.gather(w.used, w) for w in one) for one in parts]
    reductions = [sum(grid.gather(w.trained, w) for w in one if w.trained) for one in parts]

    def wait(traffic: list[float], kind: int) -> float:
        return traffic[0] + max(0.0, sum(traffic[1:]) - sum(work[index][kind] for index in own[1:]))

    waits = Work(wait(gathers, 0), wait(gathers, 1), wait(reductions, 2))
    sent = sum((2 * w.used + w.trained) * (1 - 1 / grid.replicas_of(w)) for one in parts for w in one)
    return Resharded(changed, waits, sent)
