"""How much the search profiles, and that its shortcuts agree with the long way."""

import pytest
from transformers import Qwen3MoeConfig

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.devices import preset
from fullpipe.planner.plan import Job
from fullpipe.planner.search.searcher import Searcher
from fullpipe.planner.search.shortlist import least_state_bytes
from fullpipe.profiling.planning import ProfiledModel
from fullpipe.profiling.profiler import Profiler

H100 = preset("h100")


@pytest.fixture
def job(tmp_path):
    Qwen3MoeConfig(num_hidden_layers=8, num_experts=64).save_pretrained(tmp_path)
    return Job.of(str(tmp_path / "config.json"), gpus=8, seq_len=256, batch_size=8)


def test_no_profile_is_taken_to_see_that_the_states_do_not_fit(job, monkeypatch):
    monkeypatch.setattr(Profiler, "_measure", None)
    job = Job.of(job.model, gpus=1, seq_len=256, batch_size=8)
    assert not Searcher(job, preset("rtx3090"), ProfiledModel(job, H100)).may_fit()


@pytest.mark.parametrize("pins", [{"tp": 2, "pp": 2, "ep": 2}, {"dp": 8, "fsdp": True, "reshard": True}])
def test_the_floor_of_the_states_is_under_a_plans_peak(job, pins):
    model = ProfiledModel(job, H100)
    plan = Searcher(job.with_options(**pins), H100, model).plans(op_budget=0)[0]
    floor = least_state_bytes(CostModel(H100, plan.config), model.weights(1, plan.parallel.ep))
    assert 0.5 * max(plan.peak_memory) < floor <= max(plan.peak_memory)


def test_a_rough_profile_borrows_what_an_expert_adds_from_another_tp(job):
    model = ProfiledModel(job, H100)
    model.rough_profile(4, 1, 2, False, False)
    rough, exact = (profile(1, 1, 4, False, False) for profile in (model.rough_profile, model.profile))
    assert rough.weights == exact.weights and rough.flops == pytest.approx(exact.flops)
    for ours, theirs in zip(rough.segments[1].passes, exact.segments[1].passes, strict=True):
        assert ours.memory_bytes == pytest.approx(theirs.memory_bytes, rel=0.1)


def test_a_variant_from_few_blocks_is_priced_as_the_whole_model(job):
    adapted = job.with_options(lora_rank=8)
    variant, whole = ProfiledModel(job, H100).variant(adapted, False), ProfiledModel(adapted, H100)
    assert (variant.blocks, variant.weight_bytes) == (whole.blocks, whole.weight_bytes)
    assert variant.profile(1, 1).segments == whole.profile(1, 1).segments
