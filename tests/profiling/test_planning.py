"""Whole answers, for real configs."""

import warnings
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
from transformers import AutoConfig, MambaConfig

import fullpipe
from benchmarks import published
from fullpipe.costs.decoding import GPU_SAMPLED_LOGITS, SAMPLING_BYTES_PER_LOGIT
from fullpipe.costs.hardware.devices import preset
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan import Job
from fullpipe.planner.search.answer import search
from fullpipe.profiling import local
from fullpipe.profiling.planning import ProfiledModel, make_plan
from tests.oracle import gather, tiny
from tests.planned import peak_bytes

H100 = preset("h100")
CORES = replace(H100, gpu=False)  # for plans that are run on CPU ranks


@cache
def llama_8b():
    return ProfiledModel(Job.of("llama3-8b", 8, 4096, 32), H100)


def answer(gpus, cluster=H100, **pins):
    return search(Job.of("llama3-8b", gpus, 4096, 32, **pins), cluster, llama_8b())


def test_plans_fit_are_ranked_and_keep_to_their_pins():
    plans = answer(16, tp=1).plans
    assert len(plans) > 1 and all(
        plan.fits and plan.parallel.tp * plan.parallel.pp * plan.parallel.dp == 16 for plan in plans
    )
    assert [plan.step_seconds for plan in plans] == sorted(plan.step_seconds for plan in plans)
    pinned = answer(16, tp=1, pp=4, schedule="1f1b", microbatches=8, partition=(8, 8, 9, 7)).plans[0]
    assert (pinned.parallel.dp, pinned.schedule.name, pinned.partition) == (4, "1f1b", (8, 8, 9, 7))
    assert pinned.step_seconds >= plans[0].step_seconds and pinned.boundary_bytes == 4096 * 4096 * 2


def test_tensor_parallelism_pays_for_the_link_that_it_crosses():
    inside, across = (answer(4, replace(H100, gpus_per_node=n), tp=4, microbatches=32).plans[0] for n in (4, 2))
    assert across.time["tensor-parallel traffic"] > 5 * inside.time["tensor-parallel traffic"]
    assert across.time["compute"] == pytest.approx(inside.time["compute"])


@pytest.mark.sweep
def test_when_nothing_fits_the_fewest_gpus_that_do_are_named():
    pins = {"tp": 1, "offload": False, "offload_optimizer": False, "reshard": False}
    found = answer(1, **pins)
    assert not found.plans[0].fits and found.fewest.fits
    assert not answer(found.fewest.job.gpus - 1, **pins).plans[0].fits


@pytest.mark.parametrize(
    ("pins", "words"),
    [({"tp": 3}, "does not divide"), ({"partition": (9, 9)}, "adds up to 18"), ({"schedule": "zbw"}, "did you mean")],
)
def test_refusals(pins, words):
    with pytest.raises(FullpipeError, match=words):
        answer(6, **pins)


@pytest.mark.sweep
def test_an_even_split_of_llama_70b_overflows_at_its_ends():
    pins = {"tp": 1, "pp": 4, "schedule": "1f1b", "microbatches": 8, "recompute": True, "quantize": "none"}
    job = Job.of("llama3-70b", 4, 1024, 8, lora_rank=8, balance="memory", offload=False, **pins)
    found = make_plan(job, replace(H100, memory=37 * 10**9), [(18, 22, 22, 18)])
    plan = found.other_partitions.get("even", found.plans[0])
    even, weights = plan.peak_memory, [rank.weights for rank in plan.memory]
    assert [peak > plan.capacity for peak in even] == [True, False, False, True]
    assert [weights[0] - weights[1], weights[3] - weights[2]] == pytest.approx([2.1e9, 2.1e9], rel=0.01)
    assert max(found.plans[0].peak_memory) <= min(max(even), max(found.other_partitions["18,22,22,18"].peak_memory))


@pytest.mark.parametrize("name", ["GPT 3.6B", pytest.param("all", marks=pytest.mark.sweep)])
def test_published_runs_are_predicted_within_15_percent(name, tmp_path):
    for run in published.runs(tmp_path):
        if name in ("all", run.name):
            assert published.predict(run) == pytest.approx(run.seconds, rel=0.15), run.name


@pytest.mark.sweep
def test_a_published_run_of_a_mixture_is_predicted_within_15_percent():
    run = published.qwen("Qwen3-235B, EP 32, PP 8")
    assert published.predict(run) == pytest.approx(run.seconds, rel=0.15)


@pytest.mark.sweep
def test_experts_are_spread_where_their_weights_outweigh_their_tokens(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_local_experts": 16}
    AutoConfig.for_model("mixtral", num_hidden_layers=2, vocab_size=1000, **sizes).save_pretrained(tmp_path)
    job = Job.of(str(tmp_path), 4, 256, 8, tp=1, pp=1, fsdp=False, schedule="1f1b", microbatches=2)
    spread, whole = (make_plan(job.with_options(ep=ep), H100).plans[0] for ep in (None, 1))
    assert (
        spread.parallel.ep == 4
        and spread.time["expert-parallel traffic"] > 0
        and spread.traffic["dp"] < whole.traffic["dp"] / 20
    )
    assert spread.memory[0].optimizer == pytest.approx(whole.memory[0].optimizer / 4, rel=0.1)
    with pytest.raises(FullpipeError, match="--ep 3 does not divide"):
        make_plan(job.with_options(ep=3), H100)


def peaks(plan):
    return gather(peak_bytes(plan))


def test_predicted_memory_counts_the_bucket_in_which_replicas_sum(ranks, tmp_path):
    tiny(blocks=2, hidden_size=128, intermediate_size=512).config.save_pretrained(tmp_path)
    plan = make_plan(Job.of(str(tmp_path), 2, 8, 2, dtype="fp32", tp=1, pp=1, fsdp=False), CORES).plans[0]
    assert plan.peak_memory * 2 == pytest.approx(ranks(2).run(peaks, plan)[0], rel=0.05)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "dtype", "pins"),
    [
        ("llama", "fp32", {"tp": 1, "pp": 2, "schedule": "gpipe"}),
        ("llama", "bf16", {"tp": 1, "pp": 2, "schedule": "zbv"}),
        ("gpt2", "fp32", {"tp": 1, "pp": 2, "schedule": "1f1b", "recompute": True}),
        ("llama", "fp32", {"tp": 2, "pp": 1}),
        ("llama", "bf16", {"tp": 2, "pp": 1, "sequence_parallel": True}),
        ("llama", "fp32", {"tp": 1, "pp": 1, "fsdp": True}),
        ("llama", "bf16", {"tp": 1, "pp": 1, "reshard": True}),
        ("llama", "bf16", {"tp": 1, "pp": 2, "schedule": "gpipe", "offload": True, "offload_optimizer": True}),
    ],
)
def test_predicted_memory_is_what_real_ranks_hold(ranks, tmp_path, model_type, dtype, pins):
    tiny(model_type, blocks=4, hidden_size=64, vocab_size=500).config.save_pretrained(tmp_path)
    plan = make_plan(Job.of(str(tmp_path), 2, 64, 8, dtype=dtype, microbatches=4, **pins), CORES).plans[0]
    assert plan.peak_memory * (2 // plan.parallel.pp) == pytest.approx(ranks(2).run(peaks, plan)[0], rel=0.05)


def peaks_one_op_at_a_time(plan):
    with mock.patch("fullpipe.planner.layout.Layout.overlap_gain", None):  # bytes are counted on one thread
        return peaks(plan)


@pytest.mark.sweep
@pytest.mark.parametrize("pins", [{"tp": 2, "pp": 1}, {"tp": 1, "pp": 1, "fsdp": False, "ep": 2}], ids=["tp", "ep"])
def test_predicted_memory_of_split_experts_is_the_mean_ranks(ranks, tmp_path, pins):
    tiny("mixtral", blocks=4, hidden_size=64, vocab_size=500).config.save_pretrained(tmp_path)
    job = Job.of(str(tmp_path), 2, 64, 8, dtype="fp32", microbatches=4, schedule="gpipe", **pins)
    plan = make_plan(job, CORES).plans[0]
    assert plan.peak_memory[0] == pytest.approx(sum(ranks(2).run(peaks_one_op_at_a_time, plan)[0]) / 2, rel=0.03)


@pytest.mark.sweep
def test_local_figures_are_measured_once(tmp_path, monkeypatch):
    launches = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(local, "launch", lambda function, ranks: launches.append(ranks) or function())
    tiny(blocks=2).config.save_pretrained(tmp_path)

    def seconds():
        return make_plan(Job.of(str(tmp_path), 1, 16, 2, dtype="fp32"), local.local_cluster(1)).plans[0].step_seconds

    assert seconds() == seconds() > 0 and len(launches) == 2
    next(tmp_path.rglob("machine.json")).write_text('{"version": 1, "numb')
    assert seconds() > 0 and len(launches) == 3


def test_a_pipeline_warns_before_loading_if_a_rank_will_not_fit(monkeypatch):
    model = tiny()
    monkeypatch.setattr(
        "fullpipe.building.memory_per_rank", lambda ranks: 5 * sum(p.nbytes for p in model.parameters())
    )
    with warnings.catch_warnings(action="error"):
        fullpipe.Pipeline(model.config)
        monkeypatch.setattr("fullpipe.models.meta_model.MetaModel.read_weights", None)
        with pytest.raises(UserWarning, match="rank 0 will need about"):
            fullpipe.Pipeline(model.config, microbatch_shape=(64, 64))


def test_inference_counts_weights_and_cache():
    found = make_plan(Job.of("llama3-8b", 2, 8192, 16, inference=True, tp=1, pp=2), H100)
    plan = found.plans[0]
    weights, gradients, optimizer, cache, _, _ = map(sum, zip(*plan.memory, strict=True))
    assert (weights, gradients, optimizer) == (2 * found.parameters, 0, 0)
    assert cache == pytest.approx(16 * 8192 * 32 * 2 * 8 * 128 * 2, rel=0.02)
    assert sum(plan.memory[-1][4:]) >= GPU_SAMPLED_LOGITS * SAMPLING_BYTES_PER_LOGIT
    assert plan.tokens_per_second == 16 / plan.step_seconds and plan.bubble < 0.1


def test_pipedream_is_faster_and_holds_a_second_version_and_gradient():
    roomy, pins = replace(H100, memory=10**12), {"tp": 1, "pp": 8, "microbatches": 16, "partition": (4,) * 8}
    plain, stale = (answer(8, roomy, schedule=name, **pins).plans[0] for name in ("1f1b", "pipedream-2bw"))
    assert stale.step_seconds < 0.85 * plain.step_seconds
    assert stale.memory[1].weights == pytest.approx(plain.memory[1].weights * 8 / 6)
    assert stale.memory[1].gradients == 2 * plain.memory[1].gradients


@pytest.mark.sweep
def test_inference_counts_a_recurrent_state_for_each_sequence(tmp_path):
    MambaConfig(hidden_size=64, num_hidden_layers=4, vocab_size=100).save_pretrained(tmp_path)

    def cache(length, rows):
        plan = make_plan(Job.of(str(tmp_path), 2, length, rows, inference=True, tp=1, pp=2), H100).plans[0]
        return sum(held.activations for held in plan.memory)

    assert 0 < 2 * cache(1024, 8) == pytest.approx(cache(4096, 16), rel=0.05)
