"""Run stages that were cut by hand under the schedules of torch.distributed.pipelining."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from fullpipe.schedule.families.placements import looped, v_shaped

# Each one's class, placement and stages per rank. All names but "interleaved-zb" are fullpipe's too.
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, looped, 1),
    "1f1b": (pipelining.Schedule1F1B, looped, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, looped, 2),
    "interleaved-zb": (pipelining.ScheduleInterleavedZeroBubble, looped, 2),
    "zbv": (pipelining.ScheduleZBVZeroBubble, v_shaped, 2),
    "dualpipev": (pipelining.ScheduleDualPipeV, v_shaped, 2),
}


def placement(name: str, ranks: int) -> tuple[int, ...]:
    _, place, chunks = SCHEDULES[name]
    return place(ranks, chunks)


def own_stages(name: str) -> list[int]:
    place = placement(name, torch.distributed.get_world_size())
    return [stage for stage, rank in enumerate(place) if rank == torch.distributed.get_rank()]


def backward_of(
    name: str,
    modules: Mapping[int, nn.Module],
    microbatches: int,
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    device: torch.device,
) -> Callable[[Tensor, Tensor], None]:
    """A function of (inputs, targets) that adds the mean loss's gradients. `modules` are this rank's, by stage."""
    count = len(placement(name, torch.distributed.get_world_size()))
    stages = [pipelining.PipelineStage(module, index, count, device) for index, module in modules.items()]
    # Scaling the loss spares torch a pass over the gradients, which would also divide a tied weight's twice.
    schedule = SCHEDULES[name][0](
        stages if len(stages) > 1 else stages[0],
        microbatches,
        loss_fn=lambda outputs, targets: loss_fn(outputs, targets) / microbatches,
        scale_grads=False,
    )

    def backward(inputs: Tensor, targets: Tensor) -> None:
        given = (inputs,) if 0 in modules else ()
        schedule.step(*given, target=targets if count - 1 in modules else None, return_outputs=False)

    return backward


def sequential_backward(
    name: str, layers: nn.Sequential, microbatches: int, loss_fn: Callable[[Tensor, Tensor], Tensor]
) -> Callable[[Tensor, Tensor], None]:
    """`backward_of` for layers on the CPU that are split evenly."""
    each = len(layers) // len(placement(name, torch.distributed.get_world_size()))
    modules = {stage: layers[stage * each : (stage + 1) * each] for stage in own_stages(name)}
    return backward_of(name, modules, microbatches, loss_fn, torch.device("cpu"))
