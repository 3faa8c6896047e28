"""What the planner works out for many partitions at once, or guesses, against the simulator."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.planner.plan import Job
from fullpipe.planner.search.shortlist import Candidate, estimates
from fullpipe.planner.stage_costs import StageCosts
from fullpipe.planner.steps import steady_step_time
from fullpipe.schedule import peak_memory, simulate
from fullpipe.schedule.families.registry import FAMILIES
from tests.planner.test_partitioner import layout_of, prices

SEEDED = settings(derandomize=True, deadline=None, max_examples=60)
NAMES = st.sampled_from(list(FAMILIES))


@SEEDED
@given(NAMES, st.integers(1, 3), st.integers(1, 5), st.lists(st.integers(1, 4), min_size=2, max_size=8), st.data())
def test_each_partition_of_a_batch_takes_what_it_takes_when_simulated_alone(name, pp, microbatches, blocks, data):
    priced = prices(blocks, 2, pp)
    layout = layout_of(priced, name, microbatches)
    schedule, stages = layout.schedule, layout.schedule.stages
    homes = st.lists(st.integers(0, stages - 1), min_size=len(blocks), max_size=len(blocks))
    partitions = [tuple(map(data.draw(homes).count, range(stages))) for _ in range(3)]
    together = layout.evaluator.step_time(layout.evaluator.cost_table(partitions, [layout.recompute] * 3)).pipeline
    alone = [
        simulate(schedule, priced.simulator_costs(one, schedule.placement, layout.recompute)).makespan
        for one in partitions
    ]
    assert list(together) == pytest.approx(alone)


@SEEDED
@given(NAMES, st.integers(1, 3), st.integers(1, 5), st.lists(st.integers(1, 4), min_size=2, max_size=8))
def test_the_bytes_of_activations_are_the_simulators_micro_batches(name, pp, microbatches, blocks):
    priced = prices(blocks, 0, pp)
    layout = layout_of(
        StageCosts(replace(priced.profile, weights=()), priced.cost_model, priced.p2p_seconds), name, microbatches
    )
    expected = [held * 10 * sum(blocks) / pp for held in peak_memory(layout.schedule, layout.costs)]
    assert [rank.activations for rank in layout.peak_memory()] == pytest.approx(expected)


@SEEDED
@given(NAMES, st.integers(2, 4), st.integers(1, 12), st.integers(1, 3))
def test_on_even_ranks_the_guess_is_a_close_lower_bound(name, pp, microbatches, depth):
    chunks = FAMILIES[name].chunks
    partition, priced = (depth,) * pp * chunks, prices([2] * depth * pp * chunks, 0, pp)
    layout = layout_of(priced, name, microbatches, partition=partition)
    schedule, costs, peak = layout.schedule, layout.costs, max(map(sum, layout.peak_memory()))
    seconds = steady_step_time(schedule, costs) if schedule.weight_versions > 1 else simulate(schedule, costs).makespan
    job = Job.of("model", pp, 1, microbatches, schedule=name, partition=partition, recompute=False)
    (guess,) = estimates(layout.stage_costs, Candidate(1, pp, 1, False, 1, microbatches), job, capacity=0)
    assert 0.6 * seconds <= guess.seconds <= seconds * (1 + 1e-9)
    assert 0.8 * peak <= guess.overflow <= 1.4 * peak  # it takes all gradients to be there from the start
