from dataclasses import replace

import pytest

from fullpipe.errors import FullpipeError
from fullpipe.schedule import Costs, Kind, Op, Schedule, memory_over_time, peak_memory, simulate
from fullpipe.schedule.families import build
from fullpipe.schedule.validate import validate


def parse(placement, *orders):
    """Ops are written as stage, kind, micro-batch: 1BW0."""
    ops = (tuple(Op(Kind(op[1:-1]), int(op[0]), int(op[-1])) for op in order.split()) for order in orders)
    return Schedule(placement, tuple(ops))


def times(schedule, costs):
    return [[(event.start, event.end) for event in events] for events in simulate(schedule, costs).events]


def test_latency_is_paid_between_ranks_only_and_a_fused_backward_sends_at_its_end():
    schedule = parse((0, 1, 1), "0F0 0B0 0W0", "1F0 2F0 2B0 1BW0 2W0")
    costs = Costs((1, 1, 1), (2, 2, 2), (3, 3, 3), (1, 1, 1), comm=10)
    assert times(schedule, costs) == [[(0, 1), (30, 32), (32, 35)], [(11, 12), (12, 13), (13, 15), (15, 20), (20, 23)]]


def test_forward_only_and_empty_schedules():
    schedule, costs = build("1f1b", 3, 4), Costs.uniform((0, 1, 2))
    assert simulate(schedule.forward_only(), costs).makespan == 6
    empty = simulate(schedule.truncated(0), costs)
    assert (empty.makespan, empty.bubble) == (0, 0)
    assert peak_memory(schedule.truncated(0), costs) == (0, 0, 0)


def test_memory_is_taken_by_f_lowered_by_b_and_freed_by_w():
    schedule, costs = parse((0,), "0F0 0B0 0F1 0W0 0BW1"), Costs.uniform((0,), w_memory=0.25)
    steps = ((0, 1), (2, 0.25), (2, 1.25), (4, 1), (6, 0))
    assert memory_over_time(simulate(schedule, costs), costs) == (steps,)
    assert peak_memory(schedule, costs) == (1.25,)


def test_a_cycle_is_named_without_the_ranks_that_only_wait_on_it():
    schedule = parse((0, 1, 2), "0F0 0F1 0BW0 0BW1", "1F0 1BW0 1F1 1BW1", "2F0 2F1 2BW0 2BW1")
    with pytest.raises(FullpipeError, match="cycle") as error:
        simulate(schedule, Costs.uniform(schedule.placement))
    for op in Op(Kind.BW, 1, 0), Op(Kind.BW, 2, 0), Op(Kind.F, 2, 1), Op(Kind.F, 1, 1):
        assert str(op) in str(error.value)
    assert "stage 0" not in str(error.value)


def test_a_cycle_within_one_rank():
    with pytest.raises(FullpipeError, match=r"cycle: F\(stage 1.* needs F\(stage 0"):
        simulate(parse((0, 0), "1F0 0F0"), Costs.uniform((0, 0)))


@pytest.mark.parametrize("change", [{"comm": -1}, {"weight": (1, float("nan"))}, {"forward": (1,)}])
def test_impossible_costs_are_refused(change):
    with pytest.raises(FullpipeError, match=next(iter(change))):
        simulate(build("1f1b", 2, 2), replace(Costs.uniform((0, 1)), **change))


@pytest.mark.parametrize(
    ("placement", "orders", "message"),
    [
        ((0,), ["0F0 0F0 0BW0"], r"F\(stage 0, micro-batch 0\) twice"),
        ((0,), ["0B0 0F0 0W0"], r"B\(.*\) before F\("),
        ((0,), ["0F0 0W0 0B0"], r"W\(.*\) before B\("),
        ((0,), ["0F0 0BW0 0W0"], r"W\(.*\) as well as BW\("),
        ((0,), ["0F0 0B0 0BW0"], r"BW\(.*\) as well as B\("),
        ((0,), ["0BW0"], r"BW\(.*\) without F\("),
        ((0,), ["0F0 0B0"], r"missing W\(stage 0, micro-batch 0\)"),
        ((0,), ["0F0 0F1 0BW0"], r"missing BW\(stage 0, micro-batch 1\)"),
        ((0,), ["0F1"], r"missing F\(stage 0, micro-batch 0\)"),
        ((0,), ["0F0 1F0"], r"F\(stage 1, micro-batch 0\), which does not exist"),
        ((0, 1), ["0F0 1F0", ""], r"rank 0 runs F\(stage 1.* placed on rank 1"),
        ((0, 2), ["0F0", "1F0"], "stage 1 is placed on rank 2"),
        ((), [], "no ranks"),
    ],
)
def test_validate_names_the_faulty_op(placement, orders, message):
    with pytest.raises(FullpipeError, match=message):
        validate(parse(placement, *orders))
