"""Regular skeletons that fit in memory, from which the search starts."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from operator import sub

from fullpipe.schedule.families.placements import looped, v_shaped
from fullpipe.schedule.search.problem import Orders, SearchProblem

# The size of a group as a share of P, and how many more F a rank runs ahead than the next.
_LOOPS = [
    (0.875, None), (0.75, 1.0), (0.875, 1.0), (0.625, 1.0), (2.0, 2.0), (1.0, 1.0), (1.25, None), (0.875, 2.0),
    (0.75, None), (1.0, 1.5), (1.5, 3.0), (1.0, math.inf),
]  # fmt: skip
_PACES = [(2, 1, 2, 1), (3, 1, 3, 1), (1, 1, 1, 1), (1, 2, 1, 2), (1, 1, 2, 2), (2, 2, 1, 1)]


def patterns(problem: SearchProblem) -> Iterator[Orders]:
    """The likeliest first."""
    if problem.placement == looped(problem.pp, problem.stages // problem.pp):
        yield from _looped_skeletons(problem)
    else:
        yield from _timetable_skeletons(problem)


def published_timetable(problem: SearchProblem) -> Orders | None:
    """For a V of two chunks, the first that fits of the timetables of ZB-V, V-Half and V-Min, W included."""
    pp = problem.pp
    if problem.placement != v_shaped(pp):
        return None
    # A period has six slots, one for each of a rank's streams. The pause keeps two from falling in the same slot.
    for down, up, turn, pause in ((4, 2, 1, 0), (2, 1, 2, 3 * (pp % 2 == 0)), (1, 1, 1, 2 * (pp % 3 == 0))):
        ticks = _timetable(problem, (down, up, down, up), (1, turn), pause)
        if _fits(problem, [tick / 6 for tick in ticks]):
            return problem.drop_cooldown_weights(
                _repeat(problem, [tick / 6 for tick in ticks + _weight_ticks(problem, ticks)])
            )
    return None


def _weight_ticks(problem: SearchProblem, ticks: list[float]) -> list[float]:
    """Each W takes the first free slot after its B."""
    weights = ticks[problem.stages :]
    for stages in problem.rank_stages:
        returns = [problem.backward_stream(stage) for stage in stages]
        taken = {ticks[stream] % 6 for stream in stages + returns}
        for stream in returns:
            tick = next(ticks[stream] + delay for delay in range(1, 7) if (ticks[stream] + delay) % 6 not in taken)
            taken.add(tick % 6)
            weights[stream - problem.stages] = tick
    return weights


def one_at_a_time(problem: SearchProblem) -> Orders:
    """The skeleton that holds least."""
    slices = problem.slices
    return [
        (stages * slices + [problem.backward_stream(s) for s in stages[::-1]] * slices)
        * (problem.microbatches // slices)
        for stages in problem.rank_stages
    ]


def _looped_skeletons(problem: SearchProblem) -> Iterator[Orders]:
    """1F1B and its interleaved form, over the size of a group and how far each rank's F runs ahead of its B."""
    pp, microbatches, costs = problem.pp, problem.microbatches, problem.costs
    chunks, slices = problem.stages // pp, problem.slices
    fullest = max(sum(costs.memory[s] for s in stages) for stages in problem.rank_stages)
    most = int(min(microbatches, problem.capacity / fullest)) if fullest else microbatches
    seen = []
    for share, slope in _LOOPS:
        size = max(1, min(most // slices, round(share * min(most, pp) / slices))) if chunks > 1 else 1
        groups = [rows * slices for rows in _group_sizes(microbatches // slices, size)]
        steps = [chunk for group in groups for chunk in range(chunks) for _ in range(group)]
        leads = _warmup_lengths(problem, steps, ((chunks - 1) * size + 1) * slices, slope)
        if leads and (groups, leads) not in seen:
            seen.append((groups, leads))
            yield [_alternate(problem, rank, steps, lead) for rank, lead in enumerate(leads)]


def _group_sizes(microbatches: int, size: int) -> list[int]:
    """The first group is full, to fill the pipeline, and the others share the rest evenly."""
    rest = microbatches - size
    count = -(-rest // size)
    return [size, *((rest + index) // count for index in reversed(range(count)))]


def _warmup_lengths(problem: SearchProblem, steps: list[int], least: int, slope: float | None) -> list[int] | None:
    """The F that each rank runs before its first B: `slope` more than the next rank, or rising evenly to the limit."""
    caps = list(accumulate((_longest_warmup(problem, rank, steps, least) for rank in range(problem.pp)), min))
    if caps[-1] < least:
        return None
    if slope is None:
        slope = (caps[0] - least) / max(1, problem.pp - 1)
    slope = min(slope, len(steps))
    return [min(cap, least + math.ceil(slope * (problem.pp - 1 - rank))) for rank, cap in enumerate(caps)]


def _longest_warmup(problem: SearchProblem, rank: int, steps: list[int], least: int) -> int:
    sizes = [problem.costs.memory[stage] for stage in problem.rank_stages[rank]]
    if min(sizes) == max(sizes):
        return int(min(len(steps), problem.capacity / sizes[0])) if sizes[0] else len(steps)
    taken = list(accumulate(map(sizes.__getitem__, steps)))
    freed = [0.0, *accumulate(map(sizes[::-1].__getitem__, steps))]
    leads = range(least, len(steps) + 1)
    return least - 1 + bisect(leads, problem.capacity, key=lambda lead: max(map(sub, taken[lead - 1 :], freed)))


def _alternate(problem: SearchProblem, rank: int, steps: list[int], lead: int) -> list[int]:
    stages = problem.rank_stages[rank]
    returns = [problem.backward_stream(stage) for stage in reversed(stages)]
    forwards, backwards = [stages[chunk] for chunk in steps], [returns[chunk] for chunk in steps]
    steady = chain.from_iterable(zip(backwards, forwards[lead:], strict=False))
    return [*forwards[:lead], *steady, *backwards[len(steps) - lead :]]


def _timetable_skeletons(problem: SearchProblem) -> Iterator[Orders]:
    """Every micro-batch follows one timetable, a period after the one before (Qi et al., 2024, "building blocks")."""
    for paces in _PACES:
        yield _repeat(problem, _stretch(problem, _timetable(problem, paces, (0.5, 0.5), 0)))


def _timetable(problem: SearchProblem, paces: Sequence[float], turns: Sequence[float], pause: float) -> list[float]:
    """When each stream runs. `paces` is the time from one to the next: for F down and up the ranks, then for B."""
    steps = [
        turns[stream >= problem.stages] if here == there else paces[2 * (stream >= problem.stages) + (there < here)]
        for stream, (here, there) in enumerate(pairwise(problem.ranks))
    ]
    steps[problem.stages - 1] += pause
    return [0.0, *accumulate(steps)]


def _stretch(problem: SearchProblem, ticks: list[float]) -> list[float]:
    """The slowest pace that fits: the longer an activation may stay, the more slack there is to hide delays in."""
    low, high = 0.5 / ticks[-1], 2.0
    for _ in range(10):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if _fits(problem, [tick * middle for tick in ticks]) else (low, middle)
    return [tick * low for tick in ticks]


def _fits(problem: SearchProblem, offsets: list[float]) -> bool:
    hold, count = (
        problem.skeleton_changes.__getitem__,
        min(problem.microbatches, math.ceil(offsets[-1]) + problem.slices),
    )
    return all(max(accumulate(map(hold, order))) <= problem.capacity for order in _orders(problem, offsets, count))


def _repeat(problem: SearchProblem, offsets: list[float]) -> Orders:
    return list(_orders(problem, offsets, problem.microbatches))


def _orders(problem: SearchProblem, offsets: list[float], count: int) -> Iterator[list[int]]:
    """Each rank's ops by time. Between the start of one stream and the end of another, a period just repeats."""
    lag = problem.slices - 1  # of every backward, so that it follows the forward of its row's last slice
    for stages in problem.rank_stages:
        streams = stages + [problem.backward_stream(stage) for stage in stages]
        streams += [stream + problem.stages for stream in streams[len(stages) :] if len(offsets) > len(problem.ranks)]
        slots = sorted(
            (offsets[stream] % 1, stream, int(offsets[stream]) + lag * (stream >= problem.stages)) for stream in streams
        )
        edges = sorted({first + shift for _, _, first in slots for shift in (0, count)})
        order: list[int] = []
        for start, end in pairwise(edges):
            order += [stream for _, stream, first in slots if first <= start < first + count] * (end - start)
        yield order
