from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.lowering import lower_unverified
from fullpipe.schedule import (
    AllReduceTied,
    AwaitReceive,
    Costs,
    FreeSend,
    Kind,
    Op,
    Receive,
    Schedule,
    Send,
    StepSpec,
    dataflow,
    simulate,
    verify,
)
from fullpipe.schedule.families import NAMES, build

quick = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def lowered(schedule, costs, **options):
    return lower_unverified(StepSpec(schedule, costs, **options))


@st.composite
def custom_schedules(draw):
    """Any placement, with the micro-batches' chains of ops merged in any order."""
    pp = draw(st.integers(1, 4))
    placement = tuple(draw(st.lists(st.integers(0, pp - 1), min_size=1, max_size=6)))
    chains = []
    for m in range(draw(st.integers(1, 4))):
        backward = [Op(draw(st.sampled_from([Kind.B, Kind.BW])), s, m) for s in reversed(range(len(placement)))]
        weights = [op._replace(kind=Kind.W) for op in backward if op.kind == Kind.B]
        chains.append([Op(Kind.F, s, m) for s in range(len(placement))] + backward + weights)
    turns = draw(st.permutations([m for m, chain in enumerate(chains) for _ in chain]))
    ops = [chains[m].pop(0) for m in turns]
    return Schedule(placement, tuple(tuple(op for op in ops if placement[op.stage] == r) for r in range(pp)))


@st.composite
def cases(draw):
    named = st.builds(build, st.sampled_from(NAMES), st.integers(1, 5), st.integers(1, 9))
    schedule = draw(named | custom_schedules())
    cost = st.sampled_from([0, 1, 0.1, 2, 25])
    per_stage = st.tuples(*[cost] * schedule.stages)
    return schedule, Costs(draw(per_stage), draw(per_stage), draw(per_stage), (1,) * schedule.stages, draw(cost))


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "chunks"), [*((name, None) for name in NAMES), ("interleaved", 1), ("interleaved", 3)]
)
def test_every_schedule_verifies(name, chunks):
    for pp, microbatches, costs in product(
        range(1, 6), (1, 2, 3, 4, 7, 11), [(1, 1, 1, 0), (0, 0, 0, 0), (3, 5, 1, 4)]
    ):
        schedule = build(name, pp, microbatches, chunks)
        verify(lowered(schedule, Costs.uniform(schedule.placement, *costs)))


@quick
@given(cases())
def test_any_schedule_verifies_under_any_costs(case):
    schedule, costs = case
    ties = [(rank, (rank + 1) % schedule.pp) for rank in range(schedule.pp)]
    verify(lowered(schedule, costs, tied_ranks=ties))
    verify(lowered(schedule, costs, forward_only=True))
    verify(lowered(schedule.truncated(0), costs, tied_ranks=ties))


@quick
@given(cases())
def test_communication_stands_where_it_overlaps_compute(case):
    schedule, costs = case
    timeline = simulate(schedule, costs)
    events = [event for events in timeline.events for event in events]
    flow = dataflow(schedule)
    leaves = {message: event.end for event in events for message in flow.outgoing(event.op)}
    consumed = {message: event.start for event in events for message in flow.incoming(event.op)}
    for code, own in zip(lowered(schedule, costs).instructions, timeline.events, strict=True):
        ran, due_at = 0, {}
        for index, instruction in enumerate(code):
            match instruction:
                case Op():
                    assert sum(due <= ran for due in due_at.values()) <= 1  # at most one send is kept past its time
                    ran += 1
                case Send(message):
                    assert flow.outgoing(code[index - 1]) == [message]
                    later = range(ran + 1, len(own))
                    due_at[message] = next((i for i in later if own[i].start >= consumed[message]), len(own))
                case AwaitReceive(message):
                    assert flow.incoming(code[index + 1]) == [message]
                case Receive(message):
                    assert (own[ran - 1].end if ran else 0) <= leaves[message] <= own[ran].end
                case FreeSend(message):
                    assert ran >= due_at.pop(message)


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zb1p", "zb2p", "zbv"])
def test_buffers_do_not_grow_with_the_number_of_microbatches(name):
    def most_buffers(microbatches):
        schedule = build(name, 4, microbatches)
        most = live = 0
        for code in lowered(schedule, Costs.uniform(schedule.placement)).instructions:
            for instruction in code:
                live += isinstance(instruction, Send | Receive) - isinstance(instruction, FreeSend | AwaitReceive)
                most = max(most, live)
        return most

    assert most_buffers(128) <= most_buffers(16) + 1  # a searched order may differ with M


def test_stages_on_one_rank_exchange_no_messages():
    schedule = build("zbv", 1, 3)
    assert lowered(schedule, Costs.uniform(schedule.placement)).instructions == schedule.orders


def test_tied_sums_come_last_in_one_order():
    schedule, costs = build("1f1b", 3, 2), Costs.uniform((0, 1, 2))
    code = lowered(schedule, costs, tied_ranks=[(2, 0), (0, 1), (0, 2)]).instructions
    assert code[0][-2:] == (AllReduceTied((0, 1)), AllReduceTied((0, 2)))
    assert (code[1][-1], code[2][-1]) == code[0][-2:]
    with pytest.raises(FullpipeError, match="ranks are 0 to 2"):
        lowered(schedule, costs, tied_ranks=[(0, 3)])


def test_no_rank_waits_to_free_a_send_when_the_costs_were_wrong():
    """Replays the program with a first stage that is faster than it was thought to be."""
    schedule = build("zbv", 8, 24)
    real = Costs.uniform(schedule.placement)
    slow = (1.0, *real.forward[1:])
    codes = [list(code) for code in lowered(schedule, Costs(slow, slow, slow, real.memory, 0.05)).instructions]
    clocks, posts = [0.0] * 8, {}
    while any(codes):
        for rank, code in enumerate(codes):
            while code:
                if isinstance(code[0], Send | Receive):
                    posts.setdefault(code[0].message, []).append(clocks[rank])
                elif isinstance(code[0], AwaitReceive | FreeSend):
                    if len(posts[code[0].message]) < 2:
                        break
                    clocks[rank] = max(clocks[rank], *posts[code[0].message])
                else:
                    clocks[rank] += 0.5
                del code[0]
    assert max(clocks) <= 1.02 * simulate(schedule, real).makespan
