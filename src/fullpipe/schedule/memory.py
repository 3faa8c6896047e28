"""A schedule's activation memory, where 1 is one micro-batch's activations on all of a rank's stages.

F allocates the activations, B frees all but the share that W needs, and W frees the rest.
"""

from collections.abc import Iterable, Iterator

from fullpipe.schedule.costs import Costs
from fullpipe.schedule.ops import VOCAB_KINDS, Kind, Op, Schedule
from fullpipe.schedule.timeline import Timeline

# What an op adds to the micro-batches of its stage that wait for their B, and to those that wait for their W.
IN_FLIGHT_CHANGE = {Kind.F: (1, 0), Kind.B: (-1, 1), Kind.W: (0, -1), Kind.BW: (-1, 0)}
IN_FLIGHT_CHANGE |= dict.fromkeys(VOCAB_KINDS, (0, 0))


def memory_changes(costs: Costs) -> dict[Kind, tuple[float, ...]]:
    """Returns, for each kind of op and each stage, the activation memory that it allocates or, if negative, frees."""
    return {
        kind: tuple((for_b + for_w * costs.w_memory) * size for size in costs.memory)
        for kind, (for_b, for_w) in IN_FLIGHT_CHANGE.items()
    }


def peak_memory(schedule: Schedule, costs: Costs) -> tuple[float, ...]:
    """Returns each rank's peak activation memory. It depends on the rank's order alone, not on timing."""
    changes = memory_changes(costs)
    return tuple(max(_levels(order, changes), default=0.0) for order in schedule.orders)


def memory_over_time(timeline: Timeline, costs: Costs) -> tuple[tuple[tuple[float, float], ...], ...]:
    """Returns each rank's (time, memory) after each op. Memory rises as F starts, and falls as B or W ends."""
    changes = memory_changes(costs)
    return tuple(
        tuple(
            (event.start if event.op.kind == Kind.F else event.end, level)
            for event, level in zip(events, _levels((event.op for event in events), changes), strict=True)
        )
        for events in timeline.events
    )


def _levels(order: Iterable[Op], changes: dict[Kind, tuple[float, ...]]) -> Iterator[float]:
    """Yields a rank's activation memory after each of its ops."""
    level = 0.0
    for op in order:
        level += changes[op.kind][op.stage]
        # Rounding keeps float drift from lifting a level over a limit that it only meets.
        yield max(0.0, round(level, 9))
