"""Lower bounds on the makespan of any schedule with a given placement."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, pairwise

from fullpipe.schedule import Costs
from fullpipe.schedule.search.problem import TOLERANCE, SearchProblem


def lower_bound(
    placement: tuple[int, ...],
    microbatches: int,
    costs: Costs,
    memory_limit: float | None = None,
    slices: int = 1,
    even: bool = False,
) -> float:
    """Returns a time that no schedule with this placement can beat, within `memory_limit` if that is given.

    `even` says that all ranks have equal costs, so that only the first and the last need to be looked at.
    """
    costs.check(len(placement))
    if microbatches < 1:
        return 0.0
    costs = replace(costs, weight=tuple(cost - costs.op for cost in costs.weight), op=0.0)  # W may be fused with B
    microbatches *= slices
    limit = math.inf if memory_limit is None else memory_limit
    problem = SearchProblem(tuple(placement), microbatches, costs, limit, slices)
    # When each stream can first start, and then when the first micro-batch can be through its last B.
    starts = [0.0, *accumulate(time + hop for time, hop in zip(problem.durations, problem.hops, strict=False))]
    path = starts[-1] + costs.weight[0]
    bounds = [path + (microbatches - 1) * max(problem.durations[: 2 * problem.stages])]
    bounds.append(path + (slices - 1) * (max(costs.forward) + max(costs.backward)))  # one row, there and back
    for stages in filter(None, problem.rank_stages[:: max(1, problem.pp - 1) if even else 1]):
        bounds += [_work_bound(problem, stages, starts, path), _memory_bound(problem, stages, starts)]
        bounds += [_round_trip_bound(problem, stages[index:], starts, path) for index in range(len(stages))]
    links = Counter(pair for pair in pairwise(problem.ranks) if pair[0] != pair[1])
    return max(*bounds, microbatches * costs.transfer * max(links.values(), default=0))


def _work_bound(problem: SearchProblem, stages: list[int], starts: list[float], path: float) -> float:
    """Returns a rank's work plus the time that it must idle before its first B and after its last F."""
    costs, top = problem.costs, stages[-1]
    f, b, w, memory, deferred = costs.forward, costs.backward, costs.weight, costs.memory, costs.deferred
    early = _most_work(problem, [(f[s], memory[s]) for s in stages])
    others = problem.slices - 1  # of the first row and of the last, which all pass before it turns and after
    warmup = max(starts[stages[0]], starts[problem.backward_stream(top)] + others * max(f) - early)
    held = [(b[s] + w[s], memory[s]) for s in stages] + [(w[s], deferred[s]) for s in stages]
    late = min(_most_work(problem, held), problem.microbatches * sum(b[s] + w[s] for s in stages))
    cooldown = max(0.0, path - starts[top] - f[top] + others * max(b) - late)
    # The two spans are apart only if the rank cannot hold all micro-batches at once.
    apart = problem.microbatches * sum(memory[s] for s in stages) > problem.limit + 2 * TOLERANCE
    idle = warmup + cooldown if apart else max(warmup, starts[stages[0]] + cooldown)
    return problem.busy_time[problem.placement[top]] + idle


def _most_work(problem: SearchProblem, items: Iterable[tuple[float, float]]) -> float:
    """Returns the most work that fits in memory, from M each of these (time, memory): a fractional knapsack."""
    room, total = problem.limit, 0.0
    for time, size in sorted(items, key=lambda item: item[1] / item[0] if item[0] else math.inf):
        count = min(problem.microbatches, room / size) if size else problem.microbatches
        total += count * time
        room = max(0.0, room - count * size)
    return total


def _round_trip_bound(problem: SearchProblem, stages: list[int], starts: list[float], path: float) -> float:
    """Returns the time of all F and B ops of these stages of one rank, plus the way to them and the way back."""
    costs, first = problem.costs, stages[0]
    way_back = path - starts[problem.backward_stream(first)] - costs.backward[first]
    return starts[first] + problem.microbatches * sum(costs.forward[s] + costs.backward[s] for s in stages) + way_back


def _memory_bound(problem: SearchProblem, stages: list[int], starts: list[float]) -> float:
    """Returns the bound of Little's law: a rank holds each activation for a round trip, and only so many at once."""
    costs = problem.costs
    held = sum(costs.memory[s] * (starts[problem.backward_stream(s)] + costs.backward[s] - starts[s]) for s in stages)
    waits = (problem.slices - 1) / 2  # the mean slice's, for the later ones of its row
    held += waits * sum(costs.memory[s] * (max(costs.forward[s:]) + max(costs.backward[s:])) for s in stages)
    return starts[stages[0]] + problem.microbatches * held / problem.limit if problem.limit > 0 else 0.0
