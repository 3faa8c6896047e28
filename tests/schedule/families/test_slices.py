import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary.lowering import add_vocabulary
from fullpipe.lowering import lower
from fullpipe.schedule import Costs, StepSpec, peak_memory, simulate
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families import csv
from fullpipe.schedule.families.custom import resolve_schedule

times = st.floats(0.2, 3)


@pytest.mark.sweep
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(schedules.NAMES),
    st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(2, 5)),
    st.tuples(times, times, times, st.sampled_from([0, 0.1])),
)
def test_every_schedule_runs_in_slices_within_its_limit_and_above_the_bound(name, sizes, own):
    pp, microbatches, slices = sizes

    def price(placement):
        return Costs.uniform(placement, *own, slices=slices)

    schedule = schedules.build(name, pp, microbatches, price=price, slices=slices)
    costs, limit = price(schedule.placement), schedules.default_limit(name, pp, microbatches, price, slices=slices)
    assert (schedule.microbatches, schedule.slices) == (microbatches, slices)
    peak = max(peak_memory(schedule, costs))
    assert 1 - 1e-9 <= peak <= (limit or microbatches)
    bound = schedules.lower_bound(schedule.placement, microbatches, costs, peak, slices)
    assert bound <= simulate(schedule, costs).makespan * (1 + 1e-8)
    for order in (schedule, add_vocabulary(schedule, costs))[: 1 + (pp > 1)]:
        step = StepSpec(order, costs, num_microbatches=microbatches - 1, all_gather_weights=True, reduce_gradients=True)
        assert lower(step).schedule.microbatches == microbatches - 1


@pytest.mark.parametrize(("pp", "microbatches", "slices"), [(8, 4, 8), (4, 2, 4), (2, 3, 5)])
def test_1f1b_has_the_bubble_and_the_memory_of_seq1f1b(pp, microbatches, slices):
    schedule = schedules.build("1f1b", pp, microbatches, slices=slices)
    costs = Costs.uniform(schedule.placement, slices=slices)
    assert simulate(schedule, costs).bubble == pytest.approx((pp - 1) / (microbatches * slices + pp - 1))
    assert peak_memory(schedule, costs) == pytest.approx([1 + (pp - 1 - rank) / slices for rank in range(pp)])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0F0,0B0,0F1,0B1", "before the backward of 1; with 2 slices, 0 to 1 are"),
        ("0F0,0F1,0I0,0I1,0W0,0W1", "before the backward of 1"),
        ("0F1,0F0,0B1,0B0", "before the F of 0"),
        ("0F0,0F1,0F2,0B1,0B0", "missing"),
    ],
)
def test_an_order_that_breaks_a_slices_dependencies_is_refused(tmp_path, row, message):
    (path := tmp_path / "own.csv").write_text(row)
    with pytest.raises(FullpipeError, match=message):
        resolve_schedule(path, None, None, slices=2)


def test_a_sliced_order_comes_back_from_its_csv_and_keeps_its_slices(tmp_path):
    schedule = schedules.build("zbv", 2, 2, slices=3)
    (path := tmp_path / "own.csv").write_text(csv.dumps(schedule))
    assert resolve_schedule(path, 2, 2, slices=3).orders == schedule.orders
    with pytest.raises(FullpipeError, match="use slices=3"):
        resolve_schedule(schedule, 2, 2, slices=1)


def test_a_limit_must_hold_a_whole_micro_batch():
    with pytest.raises(FullpipeError, match="use 1 or more"):
        schedules.build("zbv", 2, 2, memory_limit=0.9, slices=4)
