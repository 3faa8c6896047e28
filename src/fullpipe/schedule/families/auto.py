"""The schedule "auto": the shortest step within a memory limit, over placements, chunks and orders."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from fullpipe.limits import MAX_OPS
from fullpipe.schedule import Schedule, peak_memory, simulate
from fullpipe.schedule.families.limits import CostsByPlacement, limit_for_in_flight
from fullpipe.schedule.families.placements import looped, v_shaped
from fullpipe.schedule.families.registry import SYNCHRONOUS, FixedFamily, SearchedFamily
from fullpipe.schedule.search.bound import lower_bound
from fullpipe.schedule.search.problem import TOLERANCE, Orders, SearchProblem, SearchResult
from fullpipe.schedule.search.shortest import Search, search, search_budget

MAX_CHUNKS = 4
_PROBE = 0.2  # the share of a full search that ranks a placement


class _Candidate(NamedTuple):
    makespan: float
    problem: SearchProblem
    order: Schedule | Orders


def placements(pp: int, microbatches: int, chunks: int | None) -> list[tuple[int, ...]]:
    """Returns the placements that "auto" chooses from, fewest chunks first."""
    counts = [chunks] if chunks else [v for v in range(1, MAX_CHUNKS + 1) if 3 * pp * v * microbatches <= MAX_OPS]
    return list(dict.fromkeys(place(pp, count) for count in counts for place in (v_shaped, looped)))


def one_f_one_b_peak(pp: int, microbatches: int, priced: CostsByPlacement, slices: int = 1) -> float:
    """Returns 1F1B's peak memory or, if its placement has no costs, that of as many micro-batches on another."""
    if costs := priced.get(looped(pp)):
        held = (min(microbatches * slices, pp - rank + slices - 1) for rank in range(pp))
        return round(max(count * size for count, size in zip(held, costs.memory, strict=True)), 9)
    return limit_for_in_flight(min(pp, (microbatches - 1) * slices + 1), priced, slices)


def auto(microbatches: int, priced: CostsByPlacement, limit: float, slices: int = 1) -> Schedule:
    """Returns the fastest schedule that the search finds within the memory `limit`. Ties go to fewer chunks.

    The placements that fit are tried, the most promising first, until no other can do better. Under recomputation
    each is also tried with a fused backward.
    """
    problems = [SearchProblem(place, microbatches * slices, costs, limit, slices) for place, costs in priced.items()]
    problems += [problem.fused for problem in problems if problem.costs.rebuilds]
    fitting = (p for p in problems if limit_for_in_flight(1, {p.placement: p.costs}, slices, splits=True) <= limit)
    searches = list(map(Search, fitting))
    candidates = _search_placements([searcher for searcher in searches if not _has_searched_family(searcher.problem)])
    for searcher in sorted(searches, key=lambda searcher: searcher.bound):
        if searcher.bound <= _tie_threshold(candidates):
            candidates += _named_candidates(searcher.problem, searcher.bound, _tie_threshold(candidates))
    shortest = _tie_threshold(candidates)
    _, problem, order = min((candidate for candidate in candidates if candidate.makespan <= shortest), key=_complexity)
    return replace(order, name="auto") if isinstance(order, Schedule) else problem.to_schedule(order, "auto")


def _search_placements(searches: list[Search]) -> list[_Candidate]:
    """Runs a short search on each placement that might win, and then a full one on the leader."""
    started: dict[Search, _Candidate] = {}
    for searcher in sorted(searches, key=lambda searcher: searcher.bound):
        if all(searcher.bound <= candidate.makespan * (1 + TOLERANCE) for candidate in started.values()):
            started[searcher] = _candidate(searcher.problem, searcher.run(_PROBE * search_budget(searcher.problem)))
    if started:
        leader = min(started, key=lambda searcher: started[searcher].makespan)
        started[leader] = _candidate(leader.problem, leader.run(search_budget(leader.problem)))
    return list(started.values())


def _candidate(problem: SearchProblem, found: SearchResult) -> _Candidate:
    """Times a search result. The search takes links to be free, slices alike and each R to be short."""
    makespan, orders = found
    if problem.costs.transfer or problem.costs.skew or problem.costs.rebuilds:
        makespan = simulate(problem.to_schedule(orders, ""), problem.costs).makespan
    return _Candidate(makespan, problem, orders)


def _named_candidates(problem: SearchProblem, bound: float, shortest: float) -> Iterator[_Candidate]:
    """Yields each named schedule on this placement that fits and might beat `shortest`, as `build` would give it."""
    place, costs = problem.placement, problem.costs
    pp, slices = problem.pp, problem.slices
    microbatches = problem.microbatches // slices
    limits = [problem.limit] if _has_searched_family(problem) else []
    for family in _families(problem):
        if isinstance(family, SearchedFamily):
            limits.append(limit_for_in_flight(family.in_flight(pp, family.chunks), {place: costs}, slices, splits=True))
    for limit in dict.fromkeys(limits):
        if shortest >= bound and lower_bound(place, microbatches, costs, min(limit, problem.limit), slices) <= shortest:
            found = search(replace(problem, limit=limit))
            if limit <= problem.limit or problem.fits(found.orders):
                candidate = _candidate(problem, found)
                yield candidate
                shortest = min(shortest, candidate.makespan * (1 - 2 * TOLERANCE))
    for family in reversed(_families(problem)):
        if isinstance(family, FixedFamily) and (shortest > bound or pp == 1):
            if costs.rebuilds and family.splits_backward == problem.is_fused:
                continue  # it belongs to this problem's twin
            schedule = family.build(pp, microbatches, problem.stages // pp, slices)
            if max(peak_memory(schedule, costs)) <= problem.limit:
                yield _Candidate(simulate(schedule, costs).makespan, problem, schedule)


def _families(problem: SearchProblem) -> list[FixedFamily | SearchedFamily]:
    """Returns the synchronous schedule families that use the problem's placement."""
    chunks = problem.stages // problem.pp
    possible = (family for family in SYNCHRONOUS.values() if family.any_chunks or family.chunks == chunks)
    return [family for family in possible if family.place(problem.pp, chunks) == problem.placement]


def _has_searched_family(problem: SearchProblem) -> bool:
    return any(isinstance(family, SearchedFamily) for family in _families(problem))


def _tie_threshold(candidates: list[_Candidate]) -> float:
    """Returns the longest makespan that still ties with the best candidate."""
    return min((candidate.makespan for candidate in candidates), default=math.inf) * (1 + TOLERANCE)


def _complexity(candidate: _Candidate) -> tuple[int, int, bool]:
    """Returns the key that breaks ties: fewer chunks, then fewer messages, then a fixed order."""
    ranks = candidate.problem.placement
    return len(ranks), sum(here != there for here, there in pairwise(ranks)), not isinstance(candidate.order, Schedule)
