from dataclasses import replace

import pytest

from fullpipe.config import PipelineConfig
from fullpipe.costs.profile import Segment
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.models.meta_model import MetaModel
from fullpipe.planner.overlap import step_overlap
from fullpipe.planner.stage_costs import StageCosts
from fullpipe.profiling.estimate import estimate_stage_costs
from fullpipe.schedule import simulate
from tests.oracle import tiny
from tests.planner.test_partitioner import layout_of, prices


def layout(schedule, **options):
    return layout_of(prices([4] * 8, 0, 4), schedule, 12, partition=[2] * 4, **options)


def test_post_validation_is_used_where_it_gains_and_its_copy_is_counted():
    assert step_overlap(layout("1f1b")) is None
    zb2p = layout("zb2p")
    found = step_overlap(zb2p)
    assert found.pipeline_seconds == pytest.approx(12 * 24, rel=0.01)
    assert found.pipeline_seconds < 0.95 * simulate(zb2p.schedule, zb2p.costs).makespan
    assert all(sum(new) >= sum(old) for new, old in zip(found.memory, zb2p.peak_memory(), strict=True))
    assert any(rank.optimizer == 5 * rank.weights for rank in found.memory)


def test_it_is_not_used_if_its_copy_does_not_fit():
    assert step_overlap(layout("zb2p", capacity=max(map(sum, step_overlap(layout("zb2p")).memory)) - 1)) is None


def test_it_is_not_used_unasked_where_activations_are_not_known():
    meta_model = MetaModel(tiny(blocks=8).config, None)
    unknown = layout_of(
        estimate_stage_costs(meta_model, ShardingPlan(), PipelineConfig.of(pp=4)), "zb2p", 12, capacity=1 << 30
    )
    assert not any(rank.activations for rank in unknown.peak_memory())
    assert step_overlap(unknown) is None


def test_its_copy_is_counted_beside_the_scratch_of_the_forwards_that_run_meanwhile():
    def first_rank(scratch):
        priced = prices([4] * 8, 0, 4)
        profile = replace(priced.profile, prelude=Segment(forward_peak=scratch))
        return step_overlap(
            layout_of(StageCosts(profile, priced.cost_model, priced.p2p_seconds), "zb2p", 12, partition=[2] * 4)
        ).memory[0]

    assert sum(first_rank(1000)) == sum(first_rank(0)) + 1000
