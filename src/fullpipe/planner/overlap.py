"""Whether post-validation pays: what it saves of a step, and what its copy of weights and optimizer state costs."""

from typing import NamedTuple

from fullpipe.planner.evaluator import ROLLBACK_COPIES, ScheduleEvaluator
from fullpipe.planner.layout import Layout
from fullpipe.planner.plan import Memory
from fullpipe.planner.steps import steady_step_time
from fullpipe.schedule import simulate

_LEAST_GAIN = 0.03


class StepOverlap(NamedTuple):
    seconds: float  # of the pipeline's part of a step
    copying: float
    memory: tuple[Memory, ...]


def step_overlap(layout: Layout) -> StepOverlap | None:
    """None if the steps had better wait for each other. Under FSDP and ep they must: no collective can be called off.

    With the optimizer on the host, the copy would double what the host holds.
    """
    schedule, costs, prices = layout.schedule, layout.costs, layout.prices
    placement, grid = schedule.placement, prices.grid
    joined = {placement[0], placement[-1]} if prices.tied_bytes and placement[0] != placement[-1] else set()
    if schedule.weight_versions > 1:
        return StepOverlap(steady_step_time(schedule, costs, joined), 0.0, layout.peak_memory())
    if grid.fsdp or grid.ep > 1 or grid.offload_optimizer or schedule.pp == 1:
        return None
    if not any(segment.activations for segment in prices.profile.segments):
        return None  # with activations unknown, so is the room that they leave for the copy
    waiting = simulate(schedule, costs)
    if max(own[-1].end - own[0].start for own in waiting.events) > (1 - _LEAST_GAIN) * waiting.makespan:
        return None
    price = layout.cost_table
    grads = max(float(price.grads[own].sum()) for own in layout.evaluator.stages_of)
    seconds, copying = steady_step_time(schedule, costs, joined), grid.stream(2 * ROLLBACK_COPIES * grads)
    if seconds + copying > (1 - _LEAST_GAIN) * waiting.makespan:
        return None
    memory = ScheduleEvaluator(schedule, costs, prices, validating=True).peak_memory(price)
    return StepOverlap(seconds, copying, memory) if max(map(sum, memory)) <= layout.capacity else None
