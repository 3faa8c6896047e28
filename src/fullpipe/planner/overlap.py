"""Whether post-validation pays: the time that overlapping steps saves, against the cost of the rollback copy."""

from typing import NamedTuple

from fullpipe.planner.evaluator import ROLLBACK_COPIES, ScheduleEvaluator
from fullpipe.planner.layout import Layout
from fullpipe.planner.plan import Memory
from fullpipe.planner.steps import steady_step_time
from fullpipe.schedule import simulate

_LEAST_GAIN = 0.03


class StepOverlap(NamedTuple):
    """The steady-state cost of a step when each one starts before the last has ended."""

    pipeline_seconds: float
    copy_seconds: float  # for the rollback copy of the weights and the optimizer's state
    memory: tuple[Memory, ...]


def step_overlap(layout: Layout) -> StepOverlap | None:
    """Returns the cost of overlapped steps, or None if steps had better wait for each other.

    They must if they have collectives, which cannot be called off. With the optimizer offloaded, the rollback copy
    would double the host's memory.
    """
    schedule, costs, stage_costs = layout.schedule, layout.costs, layout.stage_costs
    config, ends = layout.config, {schedule.placement[0], schedule.placement[-1]}
    tied_ranks = ends if stage_costs.tied_bytes and len(ends) > 1 else set()
    if schedule.weight_versions > 1:
        return StepOverlap(steady_step_time(schedule, costs, tied_ranks), 0.0, layout.peak_memory())
    if config.parallel.has_collectives_within_step or config.memory.offload_optimizer or schedule.pp == 1:
        return None
    if not any(segment.activations for segment in stage_costs.profile.segments):
        return None  # with activations unknown, so is the room that they leave for the copy
    timeline = simulate(schedule, costs)
    target = (1 - _LEAST_GAIN) * timeline.makespan
    if max(events[-1].end - events[0].start for events in timeline.events) > target:
        return None
    table = layout.cost_table
    grads = max(float(table.grads[stages].sum()) for stages in layout.evaluator.stages_of)
    seconds = steady_step_time(schedule, costs, tied_ranks)
    copying = stage_costs.cost_model.memory_seconds(2 * ROLLBACK_COPIES * grads)
    if seconds + copying > target:
        return None
    memory = ScheduleEvaluator(schedule, costs, stage_costs, validating=True).peak_memory(table)
    return StepOverlap(seconds, copying, memory) if max(map(sum, memory)) <= layout.capacity else None
