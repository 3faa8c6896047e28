import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe import FullpipeError
from fullpipe.lowering import lower_unverified
from fullpipe.schedule import Action, Collective, Costs, Op, Program, StepSpec, verify
from fullpipe.schedule import families as schedules

GATHER, AWAIT_GATHER, REDUCE, AWAIT_REDUCE, ENTER, LEAVE = Action


def program(name="zbv", pp=2, microbatches=4, **options):
    schedule = schedules.build(name, pp, microbatches)
    ties = [(0, pp - 1)] if pp > 1 else []
    options |= {"tied_ranks": ties, "all_gather_weights": True, "reduce_gradients": True}
    return lower_unverified(StepSpec(schedule, Costs.uniform(schedule.placement), **options))


def changed(whole, remove, insert_at=None):
    """Rank 0's instruction is dropped, or moved to where another stands."""
    code = [instruction for instruction in whole.instructions[0] if instruction != remove]
    if insert_at is not None:
        code.insert(code.index(insert_at), remove)
    return Program(whole.schedule, (tuple(code), *whole.instructions[1:]))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(schedules.NAMES), st.integers(1, 4), st.integers(1, 6), st.lists(st.integers(0, 6), max_size=3))
def test_replicas_with_any_numbers_of_microbatches_run_together(name, pp, most, counts):
    verify(*(program(name, pp, most, num_microbatches=count) for count in (None, *counts)))


def test_gathers_are_a_stage_ahead_and_reductions_follow_the_last_op():
    code = [instruction for instruction in program().instructions[0] if isinstance(instruction, Op | Collective)]
    assert code[:4] == [Collective(GATHER, 0), Collective(AWAIT_GATHER, 0), Collective(GATHER, 3), Op("F", 0, 0)]
    for stage in (0, 3):
        last = max(index for index, op in enumerate(code) if isinstance(op, Op) and op.stage == stage)
        assert code[last + 1] == Collective(REDUCE, stage)


@pytest.mark.parametrize(
    ("remove", "insert_at", "cause"),
    [
        (Collective(REDUCE, 3), Op("F", 3, 1), r"F\(stage 3, micro-batch 1\).* comes too late"),
        (Collective(AWAIT_GATHER, 3), Op("F", 3, 1), r"AwaitGather\(stage 3\).* comes too late"),
        (Collective(AWAIT_REDUCE, 0), None, r"never runs AwaitReduce\(stage 0\)"),
        (Collective(GATHER, 3), None, r"never runs Gather\(stage 3\)"),
    ],
)
def test_a_collective_out_of_place(remove, insert_at, cause):
    with pytest.raises(FullpipeError, match=cause):
        verify(changed(program(), remove, insert_at))


def test_replicas_that_order_their_collectives_differently_deadlock():
    swapped = changed(program(), Collective(GATHER, 3), Collective(GATHER, 0))
    verify(swapped)
    with pytest.raises(FullpipeError, match=r"deadlocks.*Gather\(stage 0\).*replica 0.*Gather\(stage 3\).*replica 1"):
        verify(program(), swapped)


@pytest.mark.parametrize(
    ("remove", "cause"),
    [(ENTER, "runs outside its Enter and Leave"), (LEAVE, "breaks the order Enter, the op, Leave")],
)
def test_an_op_that_is_not_entered_or_not_left(remove, cause):
    with pytest.raises(FullpipeError, match=cause):
        verify(changed(program(lockstep=True), Collective(remove, 0, Op("F", 0, 0))))
