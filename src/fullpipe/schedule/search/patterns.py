"""Regular skeletons (orders of F and B ops) that fit in memory, from which the search starts."""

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
    """Yields regular orders of F and B ops that fit in memory, the most promising first."""
    if problem.placement == looped(problem.pp, problem.stages // problem.pp):
        yield from _looped_skeletons(problem)
        return
    for paces in _PACES:  # all micro-batches repeat one timetable (the "building blocks" of Qi et al., 2024)
        offsets = _stretch(problem, _timetable(problem, paces, (0.5, 0.5), 0))
        yield list(_repeat(problem, offsets, problem.microbatches))


def published_timetable(problem: SearchProblem) -> Orders | None:
    """Returns the first order of ZB-V, V-Half and V-Min that fits in memory, or None for any other placement."""
    pp = problem.pp
    if problem.placement != v_shaped(pp):
        return None
    # A period has six slots, one for each of a rank's streams. The pause keeps two from falling in the same slot.
    for down, up, turn, pause in ((4, 2, 1, 0), (2, 1, 2, 3 * (pp % 2 == 0)), (1, 1, 1, 2 * (pp % 3 == 0))):
        ticks = _timetable(problem, (down, up, down, up), (1, turn), pause)
        if _fits(problem, [tick / 6 for tick in ticks]):
            offsets = [tick / 6 for tick in ticks + _weight_ticks(problem, ticks)]
            return problem.drop_cooldown_weights(list(_repeat(problem, offsets, problem.microbatches)))
    return None


def _weight_ticks(problem: SearchProblem, ticks: list[float]) -> list[float]:
    """Returns each W's tick in a timetable: the first free slot of its rank after its B."""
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
    """Returns the order of F and B ops that needs least memory, with one micro-batch in flight."""
    slices, rows = problem.slices, problem.microbatches // problem.slices
    back = problem.backward_stream
    return [(stages * slices + [back(s) for s in stages[::-1]] * slices) * rows for stages in problem.rank_stages]


def _looped_skeletons(problem: SearchProblem) -> Iterator[Orders]:
    """Yields variants of 1F1B and its interleaved form, over group sizes and warm-up lengths."""
    pp, microbatches = problem.pp, problem.microbatches
    chunks, slices = problem.stages // pp, problem.slices
    fullest = max(sum(problem.costs.memory[s] for s in stages) for stages in problem.rank_stages)
    most = int(min(microbatches, problem.capacity / fullest)) if fullest else microbatches
    seen = []
    for share, slope in _LOOPS:
        size = max(1, min(most // slices, round(share * min(most, pp) / slices))) if chunks > 1 else 1
        groups = [rows * slices for rows in _group_sizes(microbatches // slices, size)]
        steps = [chunk for group in groups for chunk in range(chunks) for _ in range(group)]
        warmups = _warmup_lengths(problem, steps, ((chunks - 1) * size + 1) * slices, slope)
        if warmups and (groups, warmups) not in seen:
            seen.append((groups, warmups))
            yield [_alternate(problem, rank, steps, warmup) for rank, warmup in enumerate(warmups)]


def _group_sizes(microbatches: int, size: int) -> list[int]:
    """Splits the micro-batches into groups: a first of `size`, to fill the pipeline, and even ones for the rest."""
    rest = microbatches - size
    count = -(-rest // size)
    return [size, *((rest + index) // count for index in reversed(range(count)))]


def _warmup_lengths(problem: SearchProblem, steps: list[int], least: int, slope: float | None) -> list[int] | None:
    """Returns how many F ops each rank runs before its first B, or None if even `least` do not fit in memory.

    Each runs `slope` more than the next rank or, without a slope, the counts rise evenly to the memory limit. `steps`
    is the chunk of each F in turn.
    """
    caps = list(accumulate((_longest_warmup(problem, rank, steps, least) for rank in range(problem.pp)), min))
    if caps[-1] < least:
        return None
    if slope is None:
        slope = (caps[0] - least) / max(1, problem.pp - 1)
    slope = min(slope, len(steps))
    return [min(cap, least + math.ceil(slope * (problem.pp - 1 - rank))) for rank, cap in enumerate(caps)]


def _longest_warmup(problem: SearchProblem, rank: int, steps: list[int], least: int) -> int:
    """Returns the most F ops that the rank can run before its first B within the memory limit."""
    sizes = [problem.costs.memory[stage] for stage in problem.rank_stages[rank]]
    if min(sizes) == max(sizes):
        return int(min(len(steps), problem.capacity / sizes[0])) if sizes[0] else len(steps)
    taken = list(accumulate(map(sizes.__getitem__, steps)))
    freed = [0.0, *accumulate(map(sizes[::-1].__getitem__, steps))]
    warmups = range(least, len(steps) + 1)
    return least - 1 + bisect(warmups, problem.capacity, key=lambda warmup: max(map(sub, taken[warmup - 1 :], freed)))


def _alternate(problem: SearchProblem, rank: int, steps: list[int], warmup: int) -> list[int]:
    """Returns a rank's order: `warmup` F ops, then B and F in turn, then the remaining B ops."""
    stages = problem.rank_stages[rank]
    returns = [problem.backward_stream(stage) for stage in reversed(stages)]
    forwards, backwards = [stages[chunk] for chunk in steps], [returns[chunk] for chunk in steps]
    steady = chain.from_iterable(zip(backwards, forwards[warmup:], strict=False))
    return [*forwards[:warmup], *steady, *backwards[len(steps) - warmup :]]


def _timetable(problem: SearchProblem, paces: Sequence[float], turns: Sequence[float], pause: float) -> list[float]:
    """Returns the tick at which one micro-batch runs each of its F and B ops.

    `paces` is the time from one op to the next: for F down and up the ranks, then for B. `turns` is that time for F and
    for B within one rank, and `pause` is added before the first B.
    """
    steps = [
        turns[stream >= problem.stages] if here == there else paces[2 * (stream >= problem.stages) + (there < here)]
        for stream, (here, there) in enumerate(pairwise(problem.ranks))
    ]
    steps[problem.stages - 1] += pause
    return [0.0, *accumulate(steps)]


def _stretch(problem: SearchProblem, ticks: list[float]) -> list[float]:
    """Scales a timetable to the slowest pace that fits in memory, which leaves the most slack to hide delays in."""
    low, high = 0.5 / ticks[-1], 2.0
    for _ in range(10):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if _fits(problem, [tick * middle for tick in ticks]) else (low, middle)
    return [tick * low for tick in ticks]


def _fits(problem: SearchProblem, offsets: list[float]) -> bool:
    """Returns whether a timetable, repeated once a period for every micro-batch, stays within the memory limit."""
    hold = problem.skeleton_changes.__getitem__
    count = min(problem.microbatches, math.ceil(offsets[-1]) + problem.slices)
    return all(max(accumulate(map(hold, order))) <= problem.capacity for order in _repeat(problem, offsets, count))


def _repeat(problem: SearchProblem, offsets: list[float], count: int) -> Iterator[list[int]]:
    """Yields each rank's order when `count` micro-batches follow the timetable `offsets`, one period apart."""
    lag = problem.slices - 1  # of every backward, so that it follows the forward of its row's last slice
    for stages in problem.rank_stages:
        streams = stages + [problem.backward_stream(stage) for stage in stages]
        streams += [stream + problem.stages for stream in streams[len(stages) :] if len(offsets) > len(problem.ranks)]
        slots = sorted(
            (offsets[stream] % 1, stream, int(offsets[stream]) + lag * (stream >= problem.stages)) for stream in streams
        )
        edges = sorted({first + shift for _, _, first in slots for shift in (0, count)})
        order: list[int] = []
        for start, end in pairwise(edges):  # a period repeats until a stream starts or ends
            order += [stream for _, stream, first in slots if first <= start < first + count] * (end - start)
        yield order
