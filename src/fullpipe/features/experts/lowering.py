"""Pair an F with the B or W beside it, so that each can compute while the other's tokens travel to their experts.

The two then need both their inputs before they start, and send nothing until both have ended. That may hold up other
ranks, so a few ways to pair are timed, and the shortest step wins.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import Dataflow, dataflow
from fullpipe.schedule.instructions import Action, Collective, Instruction, Message, PairedOps, Program
from fullpipe.schedule.ops import Kind, Op, Schedule
from fullpipe.schedule.simulate import simulate
from fullpipe.schedule.timeline import Event, Timeline

_BACKWARD = (Kind.B, Kind.BW, Kind.W)
_ROUNDING = 1e-9


class Pairing(NamedTuple):
    pairs: dict[Op, Op]  # the second op of each, by the first
    events: list[Event]  # in causal order. The ops of a pair start and end together.

    @property
    def makespan(self) -> float:
        return max(event.end for event in self.events)


def find_pairs(schedule: Schedule, costs: Costs, gain: float) -> Pairing:
    """`gain` is the share of their time that two ops save by taking turns."""
    timeline, flow = simulate(schedule, costs), dataflow(schedule)
    free = [two for order in schedule.orders for two in pairwise(order) if _independent(*two, flow)]
    ways = [dict(_in_slack(timeline, flow, costs.comm))]
    ways += [{first: second for first, second in free if (first.kind is Kind.F) == leads} for leads in (True, False)]
    return min((_timed(timeline, flow, costs.comm, way, gain) for way in ways), key=lambda found: found.makespan)


def _in_slack(timeline: Timeline, flow: Dataflow, comm: float) -> Iterator[tuple[Op, Op]]:
    """The pairs that move no other op."""
    made: dict[Message, float] = {}
    needed: dict[Message, float] = {}
    for event in (event for own in timeline.events for event in own):
        made |= dict.fromkeys(flow.outgoing(event.op), event.end + comm)
        needed |= dict.fromkeys(flow.incoming(event.op), event.start)
    slack, taken = _ROUNDING * timeline.makespan, set[Op]()
    for first, second in sorted(
        (two for own in timeline.events for two in pairwise(own)), key=lambda two: two[0].start
    ):
        inputs, outputs = flow.incoming(second.op), flow.outgoing(first.op)
        if (
            _independent(first.op, second.op, flow)
            and first.op not in taken
            and all(made[message] <= first.start + slack for message in inputs)
            and all(second.end + comm <= needed[message] + slack for message in outputs)
        ):
            taken.add(second.op)
            needed |= dict.fromkeys(inputs, first.start)
            made |= dict.fromkeys(outputs, second.end + comm)
            yield first.op, second.op


def _timed(timeline: Timeline, flow: Dataflow, comm: float, pairs: dict[Op, Op], gain: float) -> Pairing:
    """A pair that would deadlock is taken apart."""
    waiting = [list(reversed(own)) for own in timeline.events]
    clocks, arrivals, events = [0.0] * len(waiting), dict[Message, float](), list[Event]()

    def has_inputs(own: Sequence[Event]) -> bool:
        return all(message in arrivals for event in own for message in flow.incoming(event.op))

    while any(waiting):
        before = len(events)
        for rank, rest in enumerate(waiting):
            while rest and has_inputs(own := rest[: -3 if rest[-1].op in pairs else -2 : -1]):
                start = max([clocks[rank], *(arrivals[one] for event in own for one in flow.incoming(event.op))])
                clocks[rank] = end = start + sum(e.end - e.start for e in own) * (1 - gain * (len(own) - 1))
                events += (Event(event.op, start, end) for event in own)
                arrivals |= {message: end + comm for event in own for message in flow.outgoing(event.op)}
                del rest[-len(own) :]
        if len(events) == before:
            del pairs[next(rest[-1].op for rest in waiting if rest and has_inputs(rest[-1:]))]
    return Pairing(pairs, events)


def _independent(first: Op, second: Op, flow: Dataflow) -> bool:
    forward, other = (first, second) if first.kind is Kind.F else (second, first)
    handed_on = not set(flow.messages_of(first)[1]).isdisjoint(flow.messages_of(second)[0])
    return forward.kind is Kind.F and other.kind in _BACKWARD and first[1:] != second[1:] and not handed_on


def join_pairs(program: Program, pairs: dict[Op, Op]) -> Program:
    """The last pass. Where nothing has come between the ops of a pair, they become one instruction."""

    def joined(code: Sequence[Instruction]) -> tuple[Instruction, ...]:
        places = {(one.action, one.op): index for index, one in enumerate(code) if isinstance(one, Collective)}
        result = list(code)
        own = [(places[Action.ENTER, op], op) for op in pairs if (Action.ENTER, op) in places]
        for start, first in sorted(own, reverse=True):
            middle, stop = places[Action.ENTER, pairs[first]], places[Action.LEAVE, pairs[first]] + 1
            strands = tuple(code[start:middle]), tuple(code[middle:stop])
            result[start:stop] = [PairedOps(*strands[:: 1 if first.kind is Kind.F else -1])]
        return tuple(result)

    return Program(program.schedule, tuple(map(joined, program.instructions)))


def adjacent(program: Program, pairs: dict[Op, Op]) -> dict[Op, Op]:
    """Those of the pairs between whose ops no pass has put anything."""
    neighbours = (two for code in program.instructions for two in pairwise(code))
    return {one: other for one, other in neighbours if isinstance(one, Op) and pairs.get(one) == other}
