from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.lowering import lower, lower_unverified
from fullpipe.planner.steps import simulate_steps, steady_step_time
from fullpipe.schedule import PIPEDREAM_2BW, CommitUpdate, Costs, Kind, Op, StepSpec, Window, simulate, verify
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families.one_f_one_b import one_f_one_b

QUICK = settings(derandomize=True, deadline=None, max_examples=60)


def validating(name, pp, microbatches, comm=0.1, post_validation=True, **options):
    schedule = schedules.build(name, pp, microbatches)
    costs = Costs.uniform(schedule.placement, comm=comm)
    return lower_unverified(
        StepSpec(schedule, costs, reduce_gradients=True, post_validation=post_validation, **options)
    )


def window(pp, count, next_count, is_warmed_up):
    schedule = one_f_one_b(pp, count + min(next_count, pp - 1))
    return lower(StepSpec(schedule, Costs.uniform(schedule.placement), window=Window(count, is_warmed_up)))


@QUICK
@given(st.sampled_from(schedules.NAMES[:-1]), st.integers(1, 4), st.integers(1, 6), st.integers(0, 6), st.floats(0, 2))
def test_any_program_can_be_rolled_back(name, pp, most, count, comm):
    fullest = validating(name, pp, most, comm)
    verify(validating(name, pp, most, comm, num_microbatches=count), fullest)
    plain = validating(name, pp, most, comm, post_validation=False)
    for code, expected in zip(fullest.instructions, plain.instructions, strict=True):
        assert tuple(one for one in code if not isinstance(one, CommitUpdate)) == expected


def test_zb2p_runs_its_warm_up_before_it_commits():
    first = validating("zb2p", 4, 12).instructions[0]
    assert sum(isinstance(one, Op) for one in first[: list(map(type, first)).index(CommitUpdate)]) >= 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda code: [CommitUpdate(()) if isinstance(one, CommitUpdate) else one for one in code], "in flight"),
        (
            lambda code: sorted(code, key=lambda one: isinstance(one, CommitUpdate)),
            "before the previous update is committed",
        ),
        (
            lambda code: [one for one in code if not isinstance(one, CommitUpdate)],
            "commits the previous update 0 times",
        ),
    ],
)
def test_verify_rejects_a_wrong_commit(change, words):
    program = validating("zb2p", 3, 6)
    with pytest.raises(FullpipeError, match=words):
        verify(replace(program, instructions=(tuple(change(program.instructions[0])), *program.instructions[1:])))


@QUICK
@given(st.integers(1, 5), st.lists(st.integers(0, 7), min_size=1, max_size=4))
def test_windows_run_every_op_once_and_commit_before_they_run_ahead(pp, counts):
    ran, done = [[] for _ in range(pp)], 0
    for step, (own, following) in enumerate(zip(counts, [*counts[1:], 0], strict=True)):
        for rank, code in enumerate(window(pp, own, following, step > 0).instructions):
            ran[rank] += [(op.kind, done + op.microbatch) for op in code if isinstance(op, Op)]
            assert all(op.microbatch < own for op in code[: code.index(CommitUpdate(None))] if isinstance(op, Op))
        done += own
    for ops in ran:
        for kind in (Kind.F, Kind.BW):
            assert [microbatch for own, microbatch in ops if own == kind] == list(range(done))


def test_no_instruction_of_a_window_can_be_dropped():
    program = window(3, 4, 4, is_warmed_up=True)
    for rank, code in enumerate(program.instructions):
        for index in range(len(code)):
            codes = list(program.instructions)
            codes[rank] = code[:index] + code[index + 1 :]
            with pytest.raises(FullpipeError, match="rank"):
                verify(replace(program, instructions=tuple(codes)))


def test_steady_steps():
    costs = Costs.uniform(range(4))
    plain, zb2p, stale = (schedules.build(name, 4, 12) for name in ("1f1b", "zb2p", PIPEDREAM_2BW))
    assert steady_step_time(plain, costs) == simulate(plain, costs).makespan == 3 * (12 + 3)
    assert steady_step_time(zb2p, costs) == steady_step_time(stale, costs) == 3 * 12
    assert steady_step_time(zb2p, costs, tied_ranks={0, 3}) == simulate(zb2p, costs).makespan
    assert simulate_steps(stale, costs, 3).makespan == 3 * (36 + 3)
