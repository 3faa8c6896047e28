"""The partitioner against brute force, where each partition is simulated on its own."""

import math
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.config import PipelineConfig
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.costs.profile import PassWork, Profile, Segment, WeightGroup
from fullpipe.planner import partitioner as cuts
from fullpipe.planner.layout import Layout
from fullpipe.planner.stage_costs import StageCosts
from fullpipe.schedule import simulate

FREE = Link(math.inf, 0.0)
CLUSTER = Cluster("test", 0, 1.0, 1.0, math.inf, 8, FREE, FREE)


def prices(blocks, head, pp, bonds=()):
    """A block of cost c holds 10c bytes, or 1 if recomputed. The embedding and the head weigh as much as two."""

    def block(cost, again):
        passes = (PassWork(seconds=seconds) for seconds in (cost, cost * (1 + again), cost))
        held = 1 if again else 10 * cost
        return Segment(*passes, held, 5 * cost, held, 10 * cost * again, 0, 10 * cost * again)

    ends = Segment(), Segment(PassWork(seconds=3 * head), forward_peak=20 * head)
    plain, again = ((ends[0], *(block(cost, again) for cost in blocks), ends[1]) for again in (0, 1))
    weights = tuple(WeightGroup((owner,), size, size, 0, size) for owner, size in enumerate([8, *[4] * len(blocks), 8]))
    return StageCosts(
        Profile(plain, again, Segment(), weights, 0, bonds), CostModel(CLUSTER, PipelineConfig.of(pp=pp)), 0.5
    )


def layout_of(priced, schedule, microbatches, partition=None, recompute=False, **search):
    options = {"schedule": schedule, "microbatches": microbatches, "partition": partition, "recompute": recompute}
    return Layout(priced.override(**options), **search)


def outcome(layout):
    return max(map(sum, layout.peak_memory())), simulate(layout.schedule, layout.costs).makespan


def every_outcome(priced, layout):
    stages, blocks = len(layout.partition), priced.blocks
    partitions = (p for p in product(range(blocks + 1), repeat=stages) if sum(p) == blocks)
    return [outcome(layout_of(priced, layout.schedule, None, partition=p)) for p in partitions]


CASES = given(
    st.lists(st.integers(1, 4), min_size=2, max_size=6),
    st.integers(0, 6),
    st.sampled_from([("1f1b", 3), ("gpipe", 3), ("interleaved", 2), ("dualpipev", 2)]),
    st.floats(0, 1),
)


@settings(derandomize=True, deadline=None, max_examples=25)
@CASES
def test_the_fastest_partition_that_fits_and_the_lowest_peak_are_those_of_brute_force(blocks, head, kind, tightness):
    priced = prices(blocks, head, kind[1])
    lowest = layout_of(priced, kind[0], 4, goal="memory")
    every = every_outcome(priced, lowest)
    assert outcome(lowest)[0] == min(every)[0]
    capacity = min(every)[0] + tightness * (max(every)[0] - min(every)[0])
    peak, seconds = outcome(layout_of(priced, kind[0], 4, capacity=capacity))
    assert peak <= capacity
    assert seconds == pytest.approx(min(seconds for peak, seconds in every if peak <= capacity))


@settings(derandomize=True, deadline=None, max_examples=25)
@CASES
def test_moving_blocks_comes_close_to_brute_force(blocks, head, kind, _):
    priced = prices(blocks * 2, head, kind[1])
    best = outcome(layout_of(priced, kind[0], 4))[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuts, "_ALL_UP_TO", 0)
        assert best <= outcome(layout_of(priced, kind[0], 4))[1] <= 1.05 * best


def test_a_heavy_head_gets_a_stage_of_its_own():
    assert layout_of(prices([1] * 6, 3, 3), "1f1b", 16).partition == (3, 3, 0)


def test_bonded_segments_stay_together():
    assert layout_of(prices([1] * 6, 0, 2, bonds=((2, 3),)), "1f1b", 8, goal="memory").partition == (3, 3)
    assert layout_of(prices([1] * 6, 0, 2), "1f1b", 8, goal="memory").partition == (2, 4)


@pytest.mark.parametrize(("lacking", "expected"), [(0, (0, 0)), (50, ("selective", 0)), (100, (3, "selective"))])
def test_each_stage_gets_the_quickest_recomputation_that_fits(lacking, expected):
    priced = prices([2] * 8, 0, 2)
    partly = Segment(*(PassWork(seconds=seconds) for seconds in (2, 2.2, 2)), 10, 10, 10, 10, 0, 10)
    profile = replace(priced.profile, selective=(Segment(), *[partly] * 8, priced.profile.segments[-1]))
    priced = StageCosts(profile, priced.cost_model, 0.5)
    capacity = outcome(layout_of(priced, "1f1b", 4, partition=(4, 4)))[0] - lacking
    layout = layout_of(priced, "1f1b", 4, partition=(4, 4), choose_recompute=True, capacity=capacity)
    assert layout.recompute == expected and outcome(layout)[0] <= capacity


def test_as_few_blocks_are_recomputed_as_fit():
    priced = prices([2] * 8, 0, 2)
    roomy = outcome(layout_of(priced, "1f1b", 4, partition=(4, 4)))[0]
    layout = layout_of(priced, "1f1b", 4, partition=(4, 4), choose_recompute=True, capacity=roomy - 50)
    assert layout.recompute == (2, 0) and outcome(layout)[0] <= roomy - 50
    assert outcome(layout_of(priced, "1f1b", 4, partition=(4, 4), recompute=(1, 0)))[0] > roomy - 50
