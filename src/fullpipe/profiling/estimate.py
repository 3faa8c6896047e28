"""The prices by which a `Pipeline` cuts its model. They come from no clock, so all ranks get the same."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.costs.hardware.devices import preset
from fullpipe.costs.profile import PassWork, Profile, Segment
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.formatting import format_bytes
from fullpipe.models.meta_model import MetaModel
from fullpipe.planner.layout import Layout
from fullpipe.planner.prices import StageCosts
from fullpipe.profiling.describe import Profiler, bonds_of
from fullpipe.profiling.partial_model import weight_groups
from fullpipe.schedule import Copy, lower

# Only the ratios between these figures matter to a cut.
_LOOPBACK = Link(1e9, 2e-4)
_CPU = Cluster("cpu", 0, 1e11, 1e11, 1e10, 1, _LOOPBACK, _LOOPBACK, host_bandwidth=1e10)
_FREE = Cluster("free", 0, 1.0, 1.0, math.inf, 1, Link(math.inf, 0.0), Link(math.inf, 0.0))
# Without a shape: rough prices, as shares of one block's forward, that keep the search from cutting too finely.
_HOP = 0.1
_PASS = 0.03  # starting an op
_DECODING = 0.5  # of the time that generating takes. The rest reads prompts, for which the head does not run.


def estimate_stage_costs(
    meta_model: MetaModel,
    plan: ShardingPlan,
    pp: int,
    dp: int = 1,
    fsdp: bool = False,
    shape: object = None,
    stale: bool = False,
    labelled_share: float = 1.0,
    document_length: float | None = None,
    compiled: bool = False,
    slices: int = 1,
    device: str = "h100",
    **memory: Any,
) -> StageCosts:
    """`shape` is a micro-batch's (rows, length). Without it, time follows the weights and activations do not count.

    `device` is the preset to price a GPU by, and `memory` has further fields of `CostModel`.
    """
    bf16 = torch.bfloat16 in meta_model.compute_dtypes.values()
    grid = CostModel(_FREE, plan.tp, pp, dp, fsdp, "bf16" if bf16 else "fp32", stale, compiled=compiled, slices=slices)
    grid = replace(grid, ep=plan.ep, **memory)
    match shape:
        case None:
            return _from_weights(meta_model, plan, grid, labelled_share)
        case (int(rows), int(length)) if min(rows, length) > 0 and not meta_model.sequential:
            gpu = torch.cuda.is_available()
            profile = Profiler(meta_model, plan, gpu).profile_for_data(rows, length, labelled_share, document_length)
            return StageCosts(profile, replace(grid, cluster=preset(device) if gpu else _CPU))
    raise FullpipeError(f"microbatch_shape={shape!r} must be (rows, length) of a language model's input_ids, or None.")


def flops_per_token(meta_model: MetaModel, prices: StageCosts, shape: tuple[int, int] | None) -> float:
    if shape is None:
        return 2 * sum(map(sum, meta_model.structure.work))
    # Tensor-parallel ranks may each repeat some work, so theirs does not add up to the model's.
    profile = prices.profile if prices.grid.tp == 1 else Profiler(meta_model, ShardingPlan(), gpu=True).profile(*shape)
    return profile.flops / math.prod(shape)


def find_overflow(layout: Layout) -> tuple[int, int] | None:
    """The pipeline rank that needs the most memory and its peak in bytes, if that is more than it has."""
    peaks = [sum(memory) for memory in layout.peak_memory()]
    return (peaks.index(max(peaks)), max(peaks)) if max(peaks) > layout.capacity else None


def warn_of_overflow(layout: Layout) -> None:
    if overflow := find_overflow(layout):
        rank, peak = overflow
        profile, optimizer = layout.prices.profile, layout.prices.grid.optimizer.replace("adamw", "AdamW")
        known = "" if profile.boundary_bytes else " before any activations"
        known += f" to train with {optimizer}" if any(weight.grad_bytes for weight in profile.weights) else ""
        warnings.warn(
            f"pipeline rank {rank} will need about {format_bytes(peak)}{known}, "
            f"and has {format_bytes(layout.capacity)}; use more ranks, fsdp, recompute, LoRA or more micro-batches. "
            "`fullpipe plan` finds a layout that fits.",
            stacklevel=4,
        )


def warn_of_idle_offload(layout: Layout) -> None:
    if layout.prices.grid.offload:
        program = lower(layout.schedule, layout.costs)
        if not any(isinstance(one, Copy) for code in program.instructions for one in code):
            warnings.warn(
                f"offload moves nothing: under {layout.schedule.name} at pp={layout.schedule.pp}, no activations wait "
                "long enough to hide their trip to the host. Leave it out, or use recompute.",
                stacklevel=4,
            )


def _from_weights(meta_model: MetaModel, plan: ShardingPlan, grid: CostModel, labelled: float) -> StageCosts:
    *work, head = (w._replace(backward=0.0) if meta_model.frozen else w for w in meta_model.structure.work)
    labelled *= _DECODING if meta_model.frozen else 1
    block = sum(w.forward for w in work[1:]) / len(work[1:])

    def segment(*seconds: float) -> Segment:
        return Segment(*(PassWork(seconds=value) for value in seconds))  # type: ignore[arg-type]

    plain = (
        segment(*work[0]),
        *(segment(*w) for w in work[1:]),
        segment(labelled * sum(head)),
    )
    again = (plain[0], *(segment(f, f + b, w) for f, b, w in work[1:]), plain[-1])
    profile = Profile(plain, again, Segment(), weight_groups(meta_model, plan), 0, bonds_of(meta_model))
    return StageCosts(profile, grid, _HOP * block / grid.slices, _PASS * block / grid.slices)
