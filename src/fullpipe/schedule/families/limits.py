"""Checks of the sizes, costs and memory limits that a schedule is asked for."""

import math
from collections.abc import Callable, Mapping

from fullpipe.errors import FullpipeError
from fullpipe.limits import MAX_OPS, MIN_SLICE_TOKENS
from fullpipe.schedule import Costs
from fullpipe.schedule.families.placements import sum_by_rank

CostFunction = Callable[[tuple[int, ...]], Costs | None]  # the stages' costs under a placement; None rules it out
CostsByPlacement = Mapping[tuple[int, ...], Costs]


def check_num_ops(pp: int, microbatches: int, chunks: int, slices: int = 1, steps: int = 1) -> None:
    if (ops := 3 * pp * chunks * microbatches * slices * steps) > MAX_OPS:
        others = f", slices={slices}" * (slices > 1) + f", steps={steps}" * (steps > 1)
        raise FullpipeError(
            f"pp={pp}, chunks={chunks}{others} and microbatches={microbatches} make {ops:,} ops, and the most is "
            f"{MAX_OPS:,}; keep their product at {MAX_OPS // 3:,} or less."
        )


def check_slices(slices: int, seq_len: int, typed: str) -> None:
    """Raises FullpipeError if a row is too short for so many slices. `typed` is the option as the user gave it."""
    if slices > (most := max(1, seq_len // MIN_SLICE_TOKENS)):
        raise FullpipeError(f"{typed} is more than a row of {seq_len} tokens has; use {most} or less.")


def check_costs(costs: Costs, stages: int, microbatches: int) -> None:
    """Raises FullpipeError if the costs are invalid, all zero, or so large that a step's sum would overflow."""
    costs.check(stages)
    total = sum(costs.forward) + sum(costs.backward) + sum(costs.weight)
    if not total:
        raise FullpipeError("the forward, backward and weight costs are all 0; make at least one of them positive.")
    if math.isinf(4 * microbatches * (total + stages * costs.comm + sum(costs.memory))):
        raise FullpipeError("the costs are too large to add up; give them in a larger unit.")


def check_memory_limit(limit: float, priced: CostsByPlacement, slices: int = 1, splits: bool = False) -> None:
    """Raises FullpipeError if `limit` cannot hold one micro-batch under any of the placements."""
    least = limit_for_in_flight(1, priced, slices, splits)
    if not limit >= least:
        enough = math.ceil(round(least * 1e4, 5)) / 1e4
        raise FullpipeError(f"memory_limit={limit:.10g} cannot hold one micro-batch; use {enough:.10g} or more.")


def min_unit_memory(priced: CostsByPlacement) -> float:
    """Returns the memory of one micro-batch or slice on the fullest rank, under the placement where it is least."""
    return min(max(sum_by_rank(placement, costs.memory)) for placement, costs in priced.items())


def limit_for_in_flight(count: float, priced: CostsByPlacement, slices: int = 1, splits: bool = False) -> float:
    """Returns the memory limit for `count` micro-batches in flight, or with slices for one and `count` - 1 slices.

    With `splits` there is also room for what a B of recomputed blocks leaves to its W.
    """
    room = min(max(costs.split_peaks) for costs in priced.values()) * splits
    return round((count + slices - 1) * min_unit_memory(priced) + room, 9)
