"""The simulation of several steps that do not wait for each other. Micro-batches count on from step to step."""

from collections.abc import Collection

from fullpipe.features.vocabulary.lowering import add_vocabulary
from fullpipe.schedule import Costs, Event, Kind, Op, Schedule, Timeline, simulate

_STEPS_TO_STEADY = 3


def simulate_steps(schedule: Schedule, costs: Costs, steps: int, tied_ranks: Collection[int] = ()) -> Timeline:
    """Returns the timeline of `steps` steps, each of which a rank starts as it ends the one before.

    The `tied_ranks` share a weight, and so start each step together. A step's gradient norm is there by the time that
    any rank needs it, since each rank has run a forward of the next step by then.
    """
    if steps == 1:
        return simulate(schedule, costs)
    if schedule.weight_versions > 1:
        unflushed = _continuous_1f1b(schedule, steps)
        return simulate(add_vocabulary(unflushed, costs) if schedule.vocab_parallel else unflushed, costs)
    events: list[list[Event]] = [[] for _ in schedule.orders]
    starts, count = [0.0] * schedule.pp, schedule.units
    for step in range(steps):
        for rank_events, new in zip(events, simulate(schedule, costs, starts).events, strict=True):
            for (kind, stage, microbatch), start, end in new:
                rank_events.append(Event(Op(kind, stage, microbatch + step * count), start, end))
        starts = [rank_events[-1].end for rank_events in events]
        for rank in tied_ranks:
            starts[rank] = max(starts[other] for other in tied_ranks)
    return Timeline(schedule.placement, tuple(map(tuple, events)), schedule.slices)


def steady_step_time(schedule: Schedule, costs: Costs, tied_ranks: Collection[int] = ()) -> float:
    """Returns the time that one more step adds to a long run whose steps do not wait for each other."""
    count, is_pipedream = schedule.units, schedule.weight_versions > 1
    steps = _STEPS_TO_STEADY + 2 * is_pipedream  # its last two steps drain
    ends = [0.0] * steps
    for events in simulate_steps(schedule, costs, steps, tied_ranks).events:
        for op, _, end in events:
            ends[op.microbatch // count] = max(ends[op.microbatch // count], end)
    seconds = ends[_STEPS_TO_STEADY - 1] - ends[_STEPS_TO_STEADY - 2]
    if is_pipedream and tied_ranks:  # the later rank waits while the step's last gradient travels to the earlier one
        stages = range(min(tied_ranks), max(tied_ranks))
        seconds += sum(costs.backward[s] + costs.weight[s] + costs.comm for s in stages)
    return seconds


def _continuous_1f1b(schedule: Schedule, steps: int) -> Schedule:
    """Returns a 1F1B over `steps` steps without a flush, in which no forward is over a step ahead of the backward."""
    count, orders = schedule.microbatches, []
    for rank in range(schedule.pp):
        order, forwards, warmup = [], 0, schedule.pp - 1 - rank
        for microbatch in range(steps * count):
            while forwards < min(microbatch + warmup + 1, (microbatch // count + 2) * count, steps * count):
                order.append(Op(Kind.F, rank, forwards))
                forwards += 1
            order.append(Op(Kind.BW, rank, microbatch))
        orders.append(tuple(order))
    return Schedule(schedule.placement, tuple(orders), schedule.name)
