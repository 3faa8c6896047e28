"""The schedule simulator, in which each op starts once its rank is free and its inputs have arrived."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from fullpipe.errors import FullpipeError
from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import dataflow
from fullpipe.schedule.instructions import Message
from fullpipe.schedule.ops import Kind, Op, Schedule
from fullpipe.schedule.recompute import blocks_ahead
from fullpipe.schedule.timeline import Event, Timeline
from fullpipe.schedule.validate import validate


def simulate(schedule: Schedule, costs: Costs, starts: Sequence[float] = ()) -> Timeline:
    """Returns the timeline of one step, in time linear in its ops. Raises FullpipeError for a faulty schedule.

    A message between two ranks takes `comm`, once its link is free. A fused BW sends at its end. `starts` says when
    each rank is free, if not at 0.
    """
    events: list[list[Event]] = [[] for _ in schedule.orders]
    timed, ahead = causal_events(schedule, costs, starts), _time_ahead(schedule, costs)
    for event in timed:
        rank_events, (op, start, end) = events[schedule.placement[event.op.stage]], event
        if op in ahead:
            rank_events += Event(op._replace(kind=Kind.R), start, start + ahead[op]), Event(op, start + ahead[op], end)
        else:
            rank_events.append(event)
    return Timeline(schedule.placement, tuple(map(tuple, events)), schedule.slices)


def causal_events(schedule: Schedule, costs: Costs, starts: Sequence[float] = ()) -> Iterator[Event]:
    """Validates the schedule, and yields the timed ops of all ranks, each after every op that it waits for.

    A B's event includes its R, which runs as late as it can.
    """
    validate(schedule)
    costs.check(schedule.stages)
    return time_ops(schedule, costs, {stage: starts[rank] for stage, rank in enumerate(schedule.placement) if starts})


def time_ops(
    schedule: Schedule, costs: Costs, ready: dict[int, Any], maximum: Callable[[Any, Any], Any] = max
) -> Iterator[Event]:
    """Yields a valid schedule's timed ops in causal order. `ready[s]` is when stage s can first run, if not at 0.

    No branch depends on a time. So with `maximum=numpy.maximum` each cost may be an array, to time many cases at once.
    """
    flow, unstarted, ahead = dataflow(schedule), dict(ready), _time_ahead(schedule, costs)
    # A message is known by a number: its place among those of one micro-batch, and so on through the micro-batches.
    numbers = {message: number for number, message in enumerate(flow.producers)}
    by_slice = [costs.for_slice(index).durations() for index in range(schedule.slices if costs.skew else 1)]
    # For each message: its number, its link unless it stays on one rank, and how long it occupies that link.
    routes = {
        m: (number, (m.source, m.target) if m.source != m.target else None, costs.transfer * flow.relative_size(m))
        for m, number in numbers.items()
    }
    op_table = {}
    for kind, stage in product(schedule.kinds, range(schedule.stages)):
        times = [durations[kind][stage] for durations in by_slice]
        inputs = [numbers[message] for message in flow.inputs[kind, stage]]
        op_table[kind, stage] = times, inputs, [routes[message] for message in flow.outputs[kind, stage]]
    clocks, positions = [0.0] * schedule.pp, [0] * schedule.pp
    latency = costs.comm - costs.transfer
    link_free_at: dict[tuple[int, int], Any] = {}
    arrivals: dict[int, float] = {}
    waiting: dict[int, int] = {}  # the rank that waits for each message
    runnable = list(range(schedule.pp))
    while runnable:
        rank = runnable.pop()
        order = schedule.orders[rank]
        while positions[rank] < len(order):
            op = order[positions[rank]]
            times, inputs, outputs = op_table[op[:2]]
            offset, start = op.microbatch * len(numbers), clocks[rank]
            if absent := [number for number in inputs if offset + number not in arrivals]:
                waiting[offset + absent[0]] = rank
                break
            for number in inputs:
                arrival = arrivals.pop(offset + number)
                start = maximum(start, arrival - ahead[op] if op in ahead else arrival)
            if op.stage in unstarted:
                start = maximum(start, unstarted.pop(op.stage))
            clocks[rank] = end = start + times[op.microbatch % len(times)]
            positions[rank] += 1
            yield Event(op, start, end)
            for number, link, transfer in outputs:
                sent = end
                if link and transfer:
                    link_free_at[link] = sent = maximum(end, link_free_at.get(link, 0.0)) + transfer
                arrivals[offset + number] = sent + latency if link else end
                if offset + number in waiting:
                    runnable.append(waiting.pop(offset + number))
    if waiting:
        stuck = {rank: schedule.orders[rank][positions[rank]] for rank in waiting.values()}
        awaited = {rank: list(numbers)[key % len(numbers)] for key, rank in waiting.items()}
        raise FullpipeError(_describe_cycle(schedule, stuck, awaited))


def _time_ahead(schedule: Schedule, costs: Costs) -> dict[Op, Any]:
    """Returns the time of the R that runs ahead of each B that has one."""
    blocks = blocks_ahead(schedule, costs)
    by_slice = [costs.for_slice(index) for index in range(schedule.slices if blocks else 0)]
    return {op: by_slice[op.microbatch % schedule.slices].recompute_time(op.stage, n) for op, n in blocks.items()}


def _describe_cycle(schedule: Schedule, stuck: dict[int, Op], awaited: dict[int, Message]) -> str:
    """Describes a deadlock, by following each stuck rank to the rank that it waits for until one comes up again."""
    links: dict[int, str] = {}
    rank = min(stuck)
    while rank not in links:
        op, source = stuck[rank], awaited[rank].source
        producer = Op(*dataflow(schedule).producers[awaited[rank]], op.microbatch)
        if producer not in schedule.orders[source]:
            producer = producer._replace(kind=Kind.BW)
        links[rank] = f"{op} on rank {rank} needs {producer}"
        if producer != stuck[source]:
            links[rank] += f", which rank {source} runs after {stuck[source]}"
        rank = source
    cycle = list(links.values())[list(links).index(rank) :]
    return f"the schedule deadlocks in a cycle: {'; '.join(cycle)}."
