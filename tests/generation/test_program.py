import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.generation.program import DecodeProgram
from fullpipe.schedule import Costs, Program, simulate, verify
from fullpipe.schedule.network import Network


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.integers(1, 5))
def test_any_placement_gives_a_sound_program(placement, in_flight):
    decoding = DecodeProgram(tuple(placement), 4, in_flight)
    verify(program := decoding.unrolled(2 * decoding.result_lag))
    assert program.schedule.microbatches == 2 * decoding.result_lag
    assert all(
        0 <= tick - batch <= decoding.depth
        for rank in range(4)
        for tick in [9]
        for batch, _ in decoding.instructions_at(rank, tick)
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.sets(st.integers(0, 8)))
def test_ticks_without_a_batch_deadlock_nothing(placement, started):
    decoding = DecodeProgram(tuple(placement), 4, 2)
    code = [
        [
            one
            for tick in range(9 + decoding.depth)
            for batch, one in decoding.instructions_at(rank, tick)
            if batch in started
        ]
        for rank in range(4)
    ]
    (network := Network([Program(decoding.unrolled(1).schedule, tuple(map(tuple, code)))])).run()
    assert network.positions == list(map(len, code))


@pytest.mark.parametrize("placement", [(0, 1, 2), (0, 1, 1, 0), (0, 1, 2, 3, 3, 2, 1, 0), (0, 1, 0, 1)])
def test_every_stage_is_busy_once_the_pipeline_is_full(placement):
    decoding, costs = DecodeProgram(placement, pp := max(placement) + 1, None), Costs.uniform(placement)
    short, long = (simulate(decoding.unrolled(batches).schedule, costs).makespan for batches in (10, 20))
    assert decoding.result_lag <= pp + 1 and long - short == pytest.approx(10)
