"""The named schedules: fixed orders, and a search for those that follow from costs. Imports no torch."""

from dataclasses import replace
from functools import partial

from fullpipe.errors import FullpipeError, check_count
from fullpipe.limits import MAX_OPS
from fullpipe.schedule import PIPEDREAM_2BW, Costs, Schedule, peak_memory
from fullpipe.schedule.families import auto, limits
from fullpipe.schedule.families.limits import CostFunction, CostsByPlacement
from fullpipe.schedule.families.registry import FAMILIES, SYNCHRONOUS, FixedFamily, SearchedFamily, family_of
from fullpipe.schedule.search.bound import lower_bound
from fullpipe.schedule.search.problem import SearchProblem
from fullpipe.schedule.search.shortest import search
from fullpipe.settings import did_you_mean
from fullpipe.unsupported import check_features

__all__ = ["ALL_NAMES", "MAX_OPS", "NAMES", "CostFunction", "build", "default_limit", "lower_bound", "placement"]

NAMES = (*SYNCHRONOUS, "auto")  # those that give the unsplit model's gradients
ALL_NAMES = (*NAMES, *(name for name in FAMILIES if name not in SYNCHRONOUS))


def build(
    name: str,
    pp: int,
    microbatches: int,
    chunks: int | None = None,
    price: CostFunction | None = None,
    memory_limit: float | None = None,
    slices: int = 1,
) -> Schedule:
    """Builds the schedule `name`, for any number of ranks and micro-batches. The result is deterministic.

    `price` gives the stages' costs under a placement, by default equal ones. Where it gives None, "auto" leaves that
    placement out. In `memory_limit`, 1 is one micro-batch's activations on all of a rank's stages. A fixed order
    that needs more is refused.
    """
    candidates = _costs_by_placement(name, pp, microbatches, chunks, price, slices)
    default = _default_limit(name, pp, microbatches, candidates, slices)
    limit = default if memory_limit is None else memory_limit
    limits.check_memory_limit(limit, candidates, slices, splits=isinstance(FAMILIES.get(name), SearchedFamily))
    if name == "auto":
        return auto.auto(microbatches, candidates, limit, slices)
    ((place, costs),) = candidates.items()
    family = family_of(name)
    if not isinstance(family, FixedFamily):
        limit = min(limit, default) if family.ignores_spare_memory else limit
        problem = SearchProblem(place, microbatches * slices, costs, limit, slices)
        return problem.to_schedule(search(problem).orders, name)
    schedule = replace(family.build(pp, microbatches, len(place) // pp, slices), name=name)
    if memory_limit is not None and (peak := max(peak_memory(schedule, costs))) > memory_limit:
        raise FullpipeError(
            f"{name} holds {peak:.10g} micro-batches, over memory_limit={memory_limit:g}; "
            "raise the limit to that, or use the schedule 'auto'."
        )
    return schedule


def default_limit(
    name: str, pp: int, microbatches: int, price: CostFunction | None = None, chunks: int | None = None, slices: int = 1
) -> float | None:
    """Returns the memory limit that `build` takes when it is given none, or None for a fixed order."""
    priced = _costs_by_placement(name, pp, microbatches, chunks, price, slices)
    return None if isinstance(family_of(name), FixedFamily) else _default_limit(name, pp, microbatches, priced, slices)


def placement(name: str, pp: int, chunks: int | None = None) -> tuple[int, ...]:
    """Returns the rank of each stage under the schedule `name`. `chunks=None` takes the schedule's usual number."""
    count = _min_chunks(name, pp, chunks)
    if name == "auto":
        raise FullpipeError("the placement of 'auto' follows from the costs; read it from the schedule that is built.")
    return family_of(name).place(pp, count)


def _default_limit(name: str, pp: int, microbatches: int, priced: CostsByPlacement, slices: int) -> float:
    if name == "auto":
        return auto.one_f_one_b_peak(pp, microbatches, priced, slices)
    family = family_of(name)
    if isinstance(family, FixedFamily):
        return float("inf")
    return limits.limit_for_in_flight(family.in_flight(pp, family.chunks), priced, slices, splits=True)


def _costs_by_placement(
    name: str, pp: int, microbatches: int, chunks: int | None, price: CostFunction | None, slices: int
) -> CostsByPlacement:
    """Checks the sizes, and returns the placements that the schedule `name` may take, with their costs."""
    count = _min_chunks(name, pp, chunks)
    check_count("microbatches", microbatches)
    check_count("slices", slices)
    check_features({"pipedream-2bw": name == PIPEDREAM_2BW, "slices": slices > 1})
    limits.check_num_ops(pp, microbatches, count, slices)
    units, price = microbatches * slices, price or partial(Costs.uniform, slices=slices)
    places = auto.placements(pp, units, chunks) if name == "auto" else [family_of(name).place(pp, count)]
    priced = {place: costs for place in places if (costs := price(place)) is not None}
    if not priced:
        raise FullpipeError(f"no placement of {name!r} at pp={pp} has costs; give costs for {list(places[0])}.")
    for place, costs in priced.items():
        limits.check_costs(costs, len(place), units)
    return priced


def _min_chunks(name: str, pp: int, chunks: int | None) -> int:
    """Checks the name and `chunks`, and returns the fewest stages for each rank that the schedule may take."""
    if name not in ALL_NAMES:
        hint = did_you_mean(str(name), ALL_NAMES)
        raise FullpipeError(f"unknown schedule {name!r}{hint}; use one of {', '.join(ALL_NAMES)}.")
    family = FAMILIES.get(name)
    check_count("pp", pp)
    if chunks is None:
        return family.chunks if family else 1
    check_count("chunks", chunks)
    if family and chunks != family.chunks and not family.any_chunks:
        raise FullpipeError(
            f"chunks={chunks} does not fit the schedule {name!r}; use chunks={family.chunks}, 'interleaved' or 'auto'."
        )
    return chunks
