"""List scheduling of a skeleton, in which a rank that would wait takes a later op whose input has come.

An F may overtake only ops at which the skeleton has memory to spare for it. What remains of the skeleton therefore
always fits, and its oldest op can always run: there is no deadlock and no need to backtrack.
"""

import math
from collections import deque
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

from fullpipe.schedule.search.problem import Orders, SearchProblem, SearchResult


class Policy(NamedTuple):
    """The thresholds at which a waiting rank runs another op in place of its next one."""

    overtake: float  # a later op runs if this share of it is done when the next one's input comes
    gap: float  # the same for a W
    weights_first: bool = False  # whether a waiting W goes before a later op


class _Rank:
    def __init__(self, problem: SearchProblem, rank: int, todo: list[int]) -> None:
        self.todo = list(todo)  # an op that has run out of turn is struck out with -1
        self.levels = list(accumulate(map(problem.skeleton_changes.__getitem__, todo)))
        self.places: dict[int, deque[int]] = {stream: deque() for stream in sorted(set(todo))}
        for place, stream in enumerate(todo):
            self.places[stream].append(place)
        self.passes = [(stream, places) for stream, places in self.places.items() if stream < 2 * problem.stages]
        self.head = 0
        self.order: list[int] = []
        self.weights: deque[int] = deque()
        self.clock = self.level = self.wake = 0.0
        self.finish = problem.busy_time[rank]


def squeeze(problem: SearchProblem, skeleton: Orders, policy: Policy) -> SearchResult | None:
    """Closes a skeleton's idle gaps by running later ops and W ops in them. Returns None if the skeleton deadlocks."""
    stages, durations = problem.stages, problem.durations
    changes, rises, ceiling = problem.changes, problem.rises, problem.ceiling
    stream_ranks, hops = problem.ranks, problem.hops
    slices, num_forwarded = problem.slices, 0
    ranks = [_Rank(problem, index, todo) for index, todo in enumerate(skeleton)]
    arrivals: list[deque[float]] = [deque() for _ in stream_ranks]
    arrivals[0].extend([0.0] * problem.microbatches)
    wakeups = [(0.0, index) for index in range(problem.pp)]
    while wakeups:
        now, index = heappop(wakeups)
        rank = ranks[index]
        if now != rank.wake or rank.head == len(rank.todo):
            continue
        stream = rank.todo[rank.head]
        if stream >= 2 * stages:
            _advance(rank, rank.head)
            if not rank.weights:
                heappush(wakeups, (now, index))
                continue
        elif not (arrivals[stream] and arrivals[stream][0] <= now):
            stream, rank.wake = _choose_overtaker(problem, rank, arrivals, now, policy)
            if stream < 0:
                if rank.wake < math.inf:
                    heappush(wakeups, (rank.wake, index))
                continue
        if stream >= 2 * stages or (rank.level + rises[stream] > ceiling and rank.weights):
            stream = rank.weights.popleft()
        rank.finish += now - rank.clock
        rank.order.append(stream)
        rank.level += changes[stream]
        now += durations[stream]
        rank.wake = rank.clock = now
        heappush(wakeups, (now, index))
        if stream >= 2 * stages:
            continue
        arrivals[stream].popleft()
        _mark_started(problem, rank, stream)
        if stream == stages - 1:
            if (num_forwarded := num_forwarded + 1) % slices == 0:
                arrivals[stages].extend([now] * slices)
        elif stream + 1 < 2 * stages:
            arrivals[stream + 1].append(ready := now + hops[stream])
            other = ranks[stream_ranks[stream + 1]]
            if other.wake > ready and other.wake > other.clock:
                other.wake = max(ready, other.clock)  # an R may start before the op that it waits for does
                heappush(wakeups, (other.wake, stream_ranks[stream + 1]))
    if any(rank.head < len(rank.todo) for rank in ranks):
        return None
    return SearchResult(max(rank.finish for rank in ranks), [[*rank.order, *rank.weights] for rank in ranks])


def _choose_overtaker(
    problem: SearchProblem, rank: _Rank, arrivals: list[deque[float]], now: float, policy: Policy
) -> tuple[int, float]:
    """Returns the stream to run while the rank's next op waits for its input, or -1, and the time to look again."""
    durations, head = problem.durations, rank.head
    inputs = arrivals[rank.todo[head]]
    wake = inputs[0] if inputs else math.inf
    wait = wake - now
    weight = rank.weights[0] if rank.weights and wait >= policy.gap * durations[rank.weights[0]] else -1
    if weight >= 0 and policy.weights_first:
        return weight, now
    choice, earliest = weight, len(rank.todo)
    held = rank.levels[head] - problem.skeleton_changes[rank.todo[head]]
    for stream, places in rank.passes:
        if not arrivals[stream] or places[0] > earliest:
            continue
        if (ready := arrivals[stream][0]) > now:
            wake = min(wake, ready)
        elif wait >= policy.overtake * durations[stream]:
            spare = problem.capacity - problem.skeleton_changes[stream]
            if stream >= problem.stages or (held <= spare and max(rank.levels[head : places[0]]) <= spare):
                choice, earliest = stream, places[0]
    return choice, wake


def _mark_started(problem: SearchProblem, rank: _Rank, stream: int) -> None:
    """Takes the stream's next F or B off the rank's skeleton, and updates the memory of the ops that it overtook."""
    head, place = rank.head, rank.places[stream].popleft()
    if stream >= problem.stages:
        rank.weights.append(stream + problem.stages)
    if place > head:
        size = problem.skeleton_changes[stream]
        rank.levels[head:place] = [level + size for level in rank.levels[head:place]]
    _advance(rank, place)


def _advance(rank: _Rank, place: int) -> None:
    """Strikes out the op at index `place` of the rank's skeleton, and moves `head` to the first op that is left."""
    todo, head = rank.todo, rank.head
    todo[place] = -1
    while head < len(todo) and todo[head] < 0:
        head += 1
    rank.head = head
