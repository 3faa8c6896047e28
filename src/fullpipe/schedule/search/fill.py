"""The filling of a skeleton, an order of F and B ops, with W ops wherever a rank would idle or run out of memory."""

from collections import deque

from fullpipe.schedule.search.problem import Orders, SearchProblem, SearchResult


def fill_weight_ops(problem: SearchProblem, skeleton: Orders, target: float, cutoff: float) -> SearchResult | None:
    """Adds the W ops to an order of F and B ops that fits in memory, and times the result.

    A W runs in any wait that it fits. It runs in a shorter one too, and holds up the next op, if the rank would
    otherwise idle too long to end by `target`. Where the skeleton has a W, the oldest one runs. Returns None if the
    skeleton deadlocks or cannot end before `cutoff`.
    """
    stages, durations = problem.stages, problem.durations
    changes, rises, ceiling = problem.changes, problem.rises, problem.ceiling
    ranks, hops = (*problem.ranks, 0), problem.hops
    arrivals: list[deque[float]] = [deque() for _ in ranks]
    arrivals[0].extend([0.0] * problem.microbatches)
    slices, last_forward = problem.slices, stages - 1
    num_forwarded = 0  # the slices that have passed the last stage
    awaited = [False] * len(ranks)
    orders: Orders = [[] for _ in skeleton]
    weights: list[deque[int]] = [deque() for _ in skeleton]
    # Per rank: its place in the skeleton, its clock, its memory, and when it would end if it never idled again.
    states = [(0, 0.0, 0.0, work) for work in problem.busy_time]
    runnable = deque(range(problem.pp))
    while runnable:
        rank = runnable.popleft()
        todo, order, pending = skeleton[rank], orders[rank], weights[rank]
        first, clock, memory, finish = states[rank]
        for position in range(first, len(todo)):
            stream = todo[position]
            if stream >= 2 * stages:
                if pending:
                    order.append(weight := pending.popleft())
                    clock += durations[weight]
                    memory += changes[weight]
                continue
            if not arrivals[stream]:
                awaited[stream] = True
                break
            ready = arrivals[stream].popleft()
            while pending and (
                memory + rises[stream] > ceiling
                or (wait := ready - clock) >= durations[pending[0]]
                or (wait > 0 and finish + wait > target)
            ):
                order.append(weight := pending.popleft())
                clock += durations[weight]
                memory += changes[weight]
            if ready > clock:
                finish += ready - clock
                clock = ready
                if finish >= cutoff:
                    return None
            clock += durations[stream]
            memory += changes[stream]
            order.append(stream)
            if stream >= stages:
                pending.append(stream + stages)
            if stream != last_forward:
                arrivals[stream + 1].append(clock + hops[stream])
            elif (num_forwarded := num_forwarded + 1) % slices:
                continue
            else:
                arrivals[stages].extend([clock] * slices)
            if awaited[stream + 1]:
                awaited[stream + 1] = False
                runnable.append(ranks[stream + 1])
        else:
            position = len(todo)
        states[rank] = position, clock, memory, finish
    if any(awaited):
        return None
    return SearchResult(max(state[3] for state in states), [[*o, *w] for o, w in zip(orders, weights, strict=True)])
