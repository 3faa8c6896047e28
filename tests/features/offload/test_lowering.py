from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.lowering import lower
from fullpipe.schedule import Copy, CopyPhase, Costs, Kind, Op, Program, StepSpec, simulate, verify
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families.custom import resolve_schedule


def lowered(name, pp, microbatches, trip):
    schedule = resolve_schedule(name, pp, microbatches)
    costs = Costs.uniform(schedule.placement)
    costs = replace(costs, offload=tuple(trip * forward for forward in costs.forward))
    return lower(StepSpec(schedule, costs)), costs


def most_on_device(code):
    changes = {Kind.F: 1, Kind.B: -1, Kind.BW: -1, CopyPhase.AWAIT_OFFLOAD: -1, CopyPhase.RELOAD: 1}
    level = most = 0
    for one in code:
        level += changes.get(getattr(one, "kind", None) or getattr(one, "phase", None), 0)
        most = max(most, level)
    return most


@pytest.mark.parametrize(("pp", "held"), [(4, [2, 2, 2, 1]), (8, [2] * 7 + [1])])
def test_1f1b_keeps_two_micro_batches_on_the_device(pp, held):
    assert list(map(most_on_device, lowered("1f1b", pp, 16, 0.5)[0].instructions)) == held


def test_activations_stay_where_their_wait_is_too_short():
    def travelling(trip):
        return [any(isinstance(one, Copy) for one in code) for code in lowered("1f1b", 4, 8, trip)[0].instructions]

    assert travelling(0.5) == [True, True, True, False]
    assert not any(travelling(20))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([name for name in schedules.NAMES if name not in ("auto", "pipedream-2bw")]),
    st.integers(1, 4),
    st.integers(1, 9),
    st.floats(0.01, 4),
)
def test_copies_on_one_stream_hold_up_no_op(name, pp, microbatches, trip):
    program, costs = lowered(name, pp, microbatches, trip)
    lower(StepSpec(program.schedule, costs, num_microbatches=microbatches // 2 + 1))
    for code, events in zip(program.instructions, simulate(program.schedule, costs).events, strict=True):
        times, ends, now, free = {op: (start, end) for op, start, end in events}, {}, 0.0, 0.0
        for one in code:
            if isinstance(one, Op):
                assert now <= times[one][0] + 1e-6
                now = times[one][1]
            elif isinstance(one, Copy) and one.phase in (CopyPhase.OFFLOAD, CopyPhase.RELOAD):
                free = ends[one.stage, one.microbatch] = max(free, now) + costs.offload[one.stage]
            elif isinstance(one, Copy):
                now = max(now, ends[one.stage, one.microbatch])


def test_a_reload_that_is_never_awaited_is_refused():
    program = lowered("1f1b", 4, 8, 0.5)[0]
    codes = tuple(
        tuple(one for one in code if one != Copy(CopyPhase.AWAIT_RELOAD, 0, 2)) for code in program.instructions
    )
    with pytest.raises(FullpipeError, match="rank 0 runs F, Offload, AwaitOffload, Reload, BW for stage 0"):
        verify(Program(program.schedule, codes))
