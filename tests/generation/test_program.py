import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.generation.program import DecodeProgram
from fullpipe.schedule import Costs, Program, simulate, verify
from fullpipe.schedule.network import Network


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.integers(1, 5))
def test_any_placement_gives_a_sound_program(placement, in_flight):
    route = DecodeProgram(tuple(placement), 4, in_flight)
    verify(program := route.unrolled(2 * route.result_lag))
    assert program.schedule.microbatches == 2 * route.result_lag
    assert all(
        0 <= beat - turn <= route.depth
        for rank in range(4)
        for beat in [9]
        for turn, _ in route.instructions_at(rank, beat)
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.sets(st.integers(0, 8)))
def test_beats_without_a_turn_deadlock_nothing(placement, started):
    route = DecodeProgram(tuple(placement), 4, 2)
    code = [
        [one for beat in range(9 + route.depth) for turn, one in route.instructions_at(rank, beat) if turn in started]
        for rank in range(4)
    ]
    (network := Network([Program(route.unrolled(1).schedule, tuple(map(tuple, code)))])).run()
    assert network.positions == list(map(len, code))


@pytest.mark.parametrize("placement", [(0, 1, 2), (0, 1, 1, 0), (0, 1, 2, 3, 3, 2, 1, 0), (0, 1, 0, 1)])
def test_every_stage_is_busy_once_the_pipeline_is_full(placement):
    route, costs = DecodeProgram(placement, pp := max(placement) + 1, None), Costs.uniform(placement)
    short, long = (simulate(route.unrolled(turns).schedule, costs).makespan for turns in (10, 20))
    assert route.result_lag <= pp + 1 and long - short == pytest.approx(10)
