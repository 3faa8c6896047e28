from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary.lowering import add_vocabulary
from fullpipe.lowering import lower
from fullpipe.schedule import VOCAB_KINDS, Costs, Kind, StepSpec, peak_memory, simulate
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families import csv, custom

times = st.floats(0.01, 3)


def spread(name, pp, microbatches, passes=(0.05, 1.0, 0.05, 0.5, 0.05), comm=0.0, limit=None):
    plain = schedules.build(name, pp, microbatches)
    costs = replace(Costs.uniform(plain.placement, comm=comm), vocabulary=passes)
    return plain, add_vocabulary(plain, costs, limit), costs


@pytest.mark.sweep
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(schedules.NAMES), st.integers(2, 4), st.integers(1, 6), st.tuples(*[times] * 5), times)
def test_any_schedule_takes_the_passes_and_still_verifies(name, pp, microbatches, passes, comm):
    plain, schedule, costs = spread(name, pp, microbatches, passes, comm / 4)
    for before, after in zip(plain.orders, schedule.orders, strict=True):
        assert sorted(before) == sorted(op for op in after if op.kind not in VOCAB_KINDS)
    assert schedule.ops == plain.ops + microbatches * (4 * pp + 1)
    for before, after in zip(peak_memory(plain, costs), peak_memory(schedule, costs), strict=True):
        assert after <= before + 1 + 1e-9
    lower(StepSpec(schedule, costs))
    lower(StepSpec(schedule, costs, post_validation=True))
    lower(StepSpec(schedule, costs, forward_only=True))
    lower(StepSpec(schedule.truncated(1), costs))


@pytest.mark.parametrize("name", ["1f1b", "zbv"])
def test_spreading_a_large_head_shortens_the_step(name):
    plain, schedule, costs = spread(name, 4, 16)
    on_one_rank = replace(costs, forward=(*costs.forward[:-1], costs.forward[-1] + 4 * 1.5))
    assert simulate(schedule, costs).makespan < 0.65 * simulate(plain, on_one_rank).makespan


def test_a_memory_limit_holds():
    _, schedule, costs = spread("1f1b", 4, 8, limit=4)
    assert max(peak_memory(schedule, costs)) <= 4


def test_the_passes_survive_a_csv(tmp_path):
    _, schedule, _ = spread("zbv", 2, 3)
    (path := tmp_path / "order.csv").write_text(csv.dumps(schedule))
    assert custom.resolve_schedule(path, None, None).orders == schedule.orders


@pytest.mark.parametrize("kind", VOCAB_KINDS)
def test_a_missing_pass_is_named(kind):
    _, schedule, costs = spread("1f1b", 2, 2)
    gone = next(op for op in schedule.orders[1] if op.kind is kind)
    broken = replace(schedule, orders=(schedule.orders[0], tuple(op for op in schedule.orders[1] if op != gone)))
    with pytest.raises(FullpipeError, match=rf"{kind}\(stage 1, micro-batch 0\)"):
        simulate(broken, costs)


def test_messages_queue_on_a_slow_link():
    schedule = schedules.build("gpipe", 2, 8)
    latency = Costs.uniform(schedule.placement, comm=5.0)
    assert simulate(schedule, latency).makespan == 9 * 3 + 2 * 5
    # Each way, all eight messages cross one after another, with one op before the first and one after the last.
    assert simulate(schedule, replace(latency, transfer=5.0)).makespan == (1 + 8 * 5 + 1) + (2 + 8 * 5 + 2)


def test_a_fused_backward_pays_the_host_once():
    costs = Costs.uniform((0,), op=0.25).durations()
    assert (costs[Kind.B][0] + costs[Kind.W][0], costs[Kind.BW][0]) == (2.5, 2.25)


def test_auto_takes_fewer_chunks_where_ops_cost_the_host():
    free, priced = (schedules.build("auto", 4, 8, price=lambda p, op=op: Costs.uniform(p, op=op)) for op in (0, 0.1))
    assert priced.chunks < free.chunks
