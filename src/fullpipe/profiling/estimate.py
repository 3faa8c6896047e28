"""The costs by which a `Pipeline` cuts its model. They come from no clock, so all ranks get the same."""

import math
import warnings
from dataclasses import replace

import torch

from fullpipe.config import PipelineConfig
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.costs.hardware.devices import DEFAULT_DEVICE, preset
from fullpipe.costs.profile import ROUGH_SELECTIVE_TIME, PassWork, Profile, Segment
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.formatting import format_bytes
from fullpipe.lowering import lower_unverified
from fullpipe.models.meta_model import MetaModel
from fullpipe.planner.layout import Layout
from fullpipe.planner.stage_costs import StageCosts
from fullpipe.profiling.gpu import Gpu
from fullpipe.profiling.partial_model import weight_groups
from fullpipe.profiling.profiler import Profiler, bonds_of
from fullpipe.schedule import Copy, StepSpec

# Only the ratios between these figures matter to a cut.
_LOOPBACK = Link(1e9, 2e-4)
_CPU = Cluster("cpu", 0, 1e11, 1e11, 1e10, 1, _LOOPBACK, _LOOPBACK, host_bandwidth=1e10, gpu=False)
_FREE = Cluster("free", 0, 1.0, 1.0, math.inf, 1, Link(math.inf, 0.0), Link(math.inf, 0.0))
# Without a shape: rough costs, as shares of one block's forward, that keep the search from cutting too finely.
_P2P_SHARE = 0.1
_LAUNCH_SHARE = 0.03
_DECODE_SHARE = 0.5  # of the time that generating takes. The rest is prefill, for which the head does not run.


def estimate_stage_costs(
    meta_model: MetaModel,
    plan: ShardingPlan,
    config: PipelineConfig,
    device_name: str = DEFAULT_DEVICE,
    capacity: int | None = None,
) -> StageCosts:
    """Returns the model's costs under a normalized config. On a GPU they are those of the preset `device_name`,
    with `capacity` bytes of memory and, if the config says so, compiled blocks.

    Without the config's `microbatch_shape`, time follows the weights' sizes and activations do not count.
    """
    data = config.data
    match data.microbatch_shape:
        case None:
            return _costs_from_weights(meta_model, plan, _cost_model(_FREE, meta_model, config))
        case (int(rows), int(length)) if min(rows, length) > 0 and not meta_model.sequential:
            cluster = preset(device_name) if torch.cuda.is_available() else _CPU
            gpu = Gpu(capacity or cluster.memory, bool(config.model.compile)) if cluster.gpu else None
            profile = Profiler(meta_model, plan, gpu).profile_for_data(rows, length, data, config.memory.is_selective)
            return StageCosts(profile, _cost_model(cluster, meta_model, config))
    raise FullpipeError(
        f"microbatch_shape={data.microbatch_shape!r} must be (rows, length) of a language model's input_ids, or None."
    )


def _cost_model(cluster: Cluster, meta_model: MetaModel, config: PipelineConfig) -> CostModel:
    """Returns a cost model with the peak rate for the weights' dtypes, which the config may leave open."""
    peak = cluster.peak_flops("bf16" if torch.bfloat16 in meta_model.compute_dtypes.values() else "fp32")
    return CostModel(replace(cluster, flops=peak, fp32_flops=peak), config)


def flops_per_token(meta_model: MetaModel, stage_costs: StageCosts, labelled_share: float) -> float:
    """Returns the unsplit model's arithmetic for training on one token. Attention counts only with a known shape."""
    data, profile = stage_costs.config.data, stage_costs.profile
    shape = data.microbatch_shape
    if shape is None:
        return 2 * sum(map(sum, meta_model.structure.work))
    if stage_costs.config.parallel.tp > 1:  # its ranks may each repeat some work, so theirs does not add up
        whole = Profiler(meta_model, ShardingPlan(), gpu=None).profile(*shape)
        return whole.flops * (1 - data.prefix_share) / math.prod(shape)
    head = sum(work.flops for work in profile.segments[-1].passes)
    return (
        profile.flops + head * (replace(data, labelled_share=labelled_share).head_share / data.head_share - 1)
    ) / math.prod(shape)


def find_overflow(layout: Layout) -> tuple[int, int] | None:
    """Returns the pipeline rank that needs the most memory and its peak in bytes, if that is more than it has."""
    peaks = [sum(memory) for memory in layout.peak_memory()]
    return (peaks.index(max(peaks)), max(peaks)) if max(peaks) > layout.capacity else None


def warn_of_overflow(layout: Layout) -> None:
    if overflow := find_overflow(layout):
        rank, peak = overflow
        profile, optimizer = layout.stage_costs.profile, layout.config.training.optimizer.replace("adamw", "AdamW")
        known = "" if profile.boundary_bytes else " before any activations"
        known += f" to train with {optimizer}" if any(weight.grad_bytes for weight in profile.weights) else ""
        warnings.warn(
            f"pipeline rank {rank} will need about {format_bytes(peak)}{known}, "
            f"and has {format_bytes(layout.capacity)}; use more ranks, fsdp, recompute, LoRA or more micro-batches. "
            "`fullpipe plan` finds a layout that fits.",
            stacklevel=4,
        )


def warn_of_idle_offload(layout: Layout) -> None:
    """Warns if `offload` is on, but the lowered program copies no activations to the host."""
    if layout.config.memory.offload:
        program = lower_unverified(StepSpec(layout.schedule, layout.costs))
        if not any(isinstance(instruction, Copy) for code in program.instructions for instruction in code):
            warnings.warn(
                f"offload moves nothing: under {layout.schedule.name} at pp={layout.schedule.pp}, no activations wait "
                "long enough to hide their copy to the host. Leave it out, or use recompute.",
                stacklevel=4,
            )


def _costs_from_weights(meta_model: MetaModel, plan: ShardingPlan, model: CostModel) -> StageCosts:
    """Returns costs in which each segment's time is proportional to the size of its weights."""
    embedding, *blocks, head = (w._replace(backward=0.0) if meta_model.frozen else w for w in meta_model.structure.work)
    data = model.config.data
    labelled = data.head_share / (1 - data.prefix_share) * (_DECODE_SHARE if meta_model.frozen else 1)
    block = sum(times.forward for times in blocks) / len(blocks)

    def segment(*seconds: float) -> Segment:
        return Segment(*(PassWork(seconds=value) for value in seconds))  # type: ignore[arg-type]

    first, last = segment(*embedding), segment(labelled * sum(head))
    plain = (first, *(segment(*times) for times in blocks), last)
    recomputed = (first, *(segment(f, f + b, w) for f, b, w in blocks), last)
    selective = (first, *(segment(f, ROUGH_SELECTIVE_TIME * f + b, w) for f, b, w in blocks), last)
    weights, bonds = weight_groups(meta_model, plan), bonds_of(meta_model)
    profile = Profile(plain, recomputed, Segment(), weights, 0, bonds, selective=selective)
    return StageCosts(profile, model, _P2P_SHARE * block, _LAUNCH_SHARE * block)
