"""Lowering passes that pair an F with the B or W beside it, so that each computes during the other's all-to-all.

The two then need both their inputs before they start, and send nothing until both have ended. That may hold up other
ranks, so a few ways to pair are timed, and the shortest step wins.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from fullpipe.schedule import Costs, Dataflow, Kind, Op, Schedule, dataflow, simulate
from fullpipe.schedule.instructions import Action, Collective, Message, PairedOps
from fullpipe.schedule.program import Code, Program, StepSpec
from fullpipe.schedule.timeline import Event, Timeline, sorted_by_end

_TOLERANCE = 1e-9


def pair_ops(program: Program, step: StepSpec) -> Program:
    """Chooses the pairs, and times the ops again with them, so that `add_messages` keeps each pair together."""
    if step.overlap_gain is None:
        return program
    pairing = find_pairs(program.schedule, step.costs, step.overlap_gain)
    return replace(program, pairs=pairing.pairs, events=sorted_by_end(pairing.events))


def join_pairs(program: Program, step: StepSpec) -> Program:
    """Makes one `PairedOps` instruction of each pair between whose ops no later pass has put a collective."""

    def with_pairs_joined(code: Code) -> Code:
        indices = {(mark.action, mark.op): index for index, mark in enumerate(code) if isinstance(mark, Collective)}
        starts = [(indices[Action.ENTER, op], op) for op in program.pairs if (Action.ENTER, op) in indices]
        joined = list(code)
        for start, first in sorted(starts, reverse=True):
            second = program.pairs[first]
            middle, stop = indices[Action.ENTER, second], indices[Action.LEAVE, second] + 1
            if middle == indices[Action.LEAVE, first] + 1:
                halves = code[start:middle], code[middle:stop]
                joined[start:stop] = [PairedOps(*halves) if first.kind is Kind.F else PairedOps(*reversed(halves))]
        return tuple(joined)

    return program.map_ranks(with_pairs_joined) if program.pairs else program


class Pairing(NamedTuple):
    """A choice of pairs, and the simulated step that it gives."""

    pairs: dict[Op, Op]  # the second op of each, by the first
    events: list[Event]  # in causal order. The ops of a pair start and end together.

    @property
    def makespan(self) -> float:
        return max(event.end for event in self.events)


def find_pairs(schedule: Schedule, costs: Costs, gain: float) -> Pairing:
    """Returns the pairing with the shortest step, if two paired ops save the share `gain` of their time."""
    timeline, flow = simulate(schedule, costs), dataflow(schedule)
    neighbours = [two for order in schedule.orders for two in pairwise(order) if flow.can_pair(*two)]
    candidates = [
        dict(_pairs_within_slack(timeline, flow, costs.comm)),
        {first: second for first, second in neighbours if first.kind is Kind.F},
        {first: second for first, second in neighbours if first.kind is not Kind.F},
    ]
    pairings = (_simulate_pairs(timeline, flow, costs.comm, pairs, gain) for pairs in candidates)
    return min(pairings, key=lambda pairing: pairing.makespan)


def _pairs_within_slack(timeline: Timeline, flow: Dataflow, comm: float) -> Iterator[tuple[Op, Op]]:
    """Yields the pairs that delay no other op."""
    arrives_at: dict[Message, float] = {}
    needed_at: dict[Message, float] = {}
    for event in (event for events in timeline.events for event in events):
        arrives_at |= dict.fromkeys(flow.outgoing(event.op), event.end + comm)
        needed_at |= dict.fromkeys(flow.incoming(event.op), event.start)
    tolerance, paired = _TOLERANCE * timeline.makespan, set[Op]()
    neighbours = (two for events in timeline.events for two in pairwise(events))
    for first, second in sorted(neighbours, key=lambda two: two[0].start):
        inputs, outputs = flow.incoming(second.op), flow.outgoing(first.op)
        if (
            flow.can_pair(first.op, second.op)
            and first.op not in paired
            and all(arrives_at[message] <= first.start + tolerance for message in inputs)
            and all(second.end + comm <= needed_at[message] + tolerance for message in outputs)
        ):
            paired.add(second.op)
            needed_at |= dict.fromkeys(inputs, first.start)
            arrives_at |= dict.fromkeys(outputs, second.end + comm)
            yield first.op, second.op


def _simulate_pairs(timeline: Timeline, flow: Dataflow, comm: float, pairs: dict[Op, Op], gain: float) -> Pairing:
    """Times the step with these pairs, and removes from `pairs` any that would deadlock."""
    stacks = [list(reversed(events)) for events in timeline.events]  # each rank's next op is the last
    clocks = [0.0] * len(stacks)
    arrivals: dict[Message, float] = {}
    events: list[Event] = []

    def has_inputs(group: Sequence[Event]) -> bool:
        return all(message in arrivals for event in group for message in flow.incoming(event.op))

    while any(stacks):
        num_timed = len(events)
        for rank, stack in enumerate(stacks):
            while stack:
                group = [stack[-1], stack[-2]] if stack[-1].op in pairs else [stack[-1]]
                if not has_inputs(group):
                    break
                start = max([clocks[rank], *(arrivals[needed] for op, _, _ in group for needed in flow.incoming(op))])
                duration = sum(event.end - event.start for event in group) * (1 - gain * (len(group) - 1))
                clocks[rank] = end = start + duration
                events += (Event(event.op, start, end) for event in group)
                arrivals |= {message: end + comm for event in group for message in flow.outgoing(event.op)}
                del stack[-len(group) :]
        if len(events) == num_timed:
            del pairs[next(stack[-1].op for stack in stacks if stack and has_inputs(stack[-1:]))]
    return Pairing(pairs, events)
