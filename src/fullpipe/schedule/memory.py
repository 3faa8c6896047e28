"""A schedule's activation memory, where 1 is one micro-batch's activations on all of a rank's stages.

F allocates the activations, B frees all but the share that W needs, and W frees the rest. The block that is running is
not counted, so recomputation adds only what a B leaves to W.
"""

from collections.abc import Iterable, Iterator

from fullpipe.schedule.costs import Costs
from fullpipe.schedule.ops import VOCAB_KINDS, Kind, Op, Schedule

# What an op adds to the micro-batches of its stage that wait for their B, and to those that wait for their W.
IN_FLIGHT_CHANGE = {Kind.F: (1, 0), Kind.B: (-1, 1), Kind.W: (0, -1), Kind.BW: (-1, 0)}
IN_FLIGHT_CHANGE |= dict.fromkeys((Kind.R, *VOCAB_KINDS), (0, 0))


def memory_changes(costs: Costs) -> dict[Kind, tuple[float, ...]]:
    """Returns, for each kind of op and each stage, the activation memory that it allocates or, if negative, frees."""
    sizes = list(zip(costs.memory, costs.deferred, strict=True))
    return {
        kind: tuple(for_b * held + for_w * deferred for held, deferred in sizes)
        for kind, (for_b, for_w) in IN_FLIGHT_CHANGE.items()
    }


def peak_memory(schedule: Schedule, costs: Costs) -> tuple[float, ...]:
    """Returns each rank's peak activation memory. It depends on the rank's order alone, not on timing."""
    return tuple(max((peak for _, peak in levels_and_peaks(order, costs)), default=0.0) for order in schedule.orders)


def levels_and_peaks(order: Iterable[Op], costs: Costs) -> Iterator[tuple[float, float]]:
    """Yields a rank's activation memory after each of its ops, and its peak during that op."""
    changes, level = memory_changes(costs), 0.0
    rises = {Kind.F: costs.memory, Kind.B: costs.split_peaks, Kind.BW: (0.0,) * len(costs.memory)}
    for kind, stage, _ in order:
        # Rounding keeps float drift from lifting a level over a limit that it only meets.
        peak = round(level + rises[kind][stage], 9) if kind in rises else 0.0
        level += changes[kind][stage]
        yield max(0.0, round(level, 9)), peak
