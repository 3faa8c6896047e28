"""The planner prices what runs: a spread vocabulary, compilation, packing, slow links and recomputation."""

import json
from dataclasses import replace

import pytest

from fullpipe.costs.hardware.cluster import Link
from fullpipe.costs.hardware.devices import preset
from fullpipe.errors import FullpipeError
from fullpipe.planner import plan_file
from fullpipe.planner.plan import Job
from fullpipe.profiling.planning import make_plan

LINE = {"tp": 1, "pp": 4, "dp": 1, "schedule": "1f1b", "microbatches": 16, "recompute": False}


@pytest.fixture
def plan(tmp_path):
    def make(cluster="h100", vocabulary=128_000, data=(), **pins):
        config = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
        (path := tmp_path / f"{vocabulary}.json").write_text(json.dumps(config | {"vocab_size": vocabulary}))
        cluster = preset(cluster) if isinstance(cluster, str) else cluster
        return make_plan(Job.of(str(path), 4, 2048, 16, **dict(data), **LINE | pins), cluster)

    return make


def test_a_large_head_is_spread_and_the_plan_file_keeps_that(plan, tmp_path):
    answer, whole = plan(vocabulary=256_000), plan(vocabulary=256_000, vocab_parallel=False).plans[0]
    spread = answer.plans[0]
    assert spread.parallel.vocab_parallel and spread.step_seconds < 0.8 * whole.step_seconds
    assert max(spread.peak_memory) < max(whole.peak_memory)
    assert "--vocab-parallel" in plan_file.launch_command(spread, answer.cluster, None)
    (path := tmp_path / "plan.json").write_text(plan_file.dumps(answer))
    saved = plan_file.read_plan(path)
    assert saved.pinned["vocab_parallel"] and saved.schedule.orders == spread.schedule.orders


def test_a_small_head_is_not(plan):
    assert not plan(vocabulary=256).plans[0].parallel.vocab_parallel


def test_a_gpu_is_priced_compiled_unless_pinned_and_the_command_runs_what_was_priced(plan):
    answer, eager = plan("a100", 256), plan("a100", 256, compile=False).plans[0]
    compiled = answer.plans[0]
    assert " --compile " in plan_file.launch_command(compiled, answer.cluster, None)
    assert " --no-compile " in plan_file.launch_command(eager, answer.cluster, None)
    assert eager.step_seconds > 1.05 * compiled.step_seconds
    assert eager.memory[0].activations > 1.3 * compiled.memory[0].activations
    on_cores = plan(replace(preset("a100"), gpu=False), 256)
    assert "compile" not in plan_file.launch_command(on_cores.plans[0], on_cores.cluster, None).split(".json")[-1]


def test_a_cluster_files_share_of_traffic_replaces_the_traced_one(plan):
    traced, given = (plan(replace(preset("h100"), unfused=share), 256).plans[0] for share in (1.0, 0.99))
    assert given.step_seconds > 1.05 * traced.step_seconds and given.peak_memory == traced.peak_memory


def test_short_documents_and_few_labels_make_a_shorter_step(plan):
    data = [(), {"document_length": 128}, {"document_length": 128, "labelled_share": 0.3}]
    plain, packed, masked = (plan(data=one, vocab_parallel=False).plans[0].step_seconds for one in data)
    assert plain > packed > masked


def test_no_step_is_shorter_than_its_bytes_take_on_the_link(plan):
    slow = replace(preset("h100"), inside=Link(1e7, 0.0), link_efficiency=1.0)
    found = plan(slow, 256, schedule="gpipe").plans[0]
    assert found.step_seconds > 2 * 16 * found.boundary_bytes / 1e7


def test_a_memory_limit_counts_what_recomputation_saves(plan):
    with pytest.raises(FullpipeError, match="over memory_limit=1"):
        plan(vocabulary=256, memory_limit=1)
    assert plan(vocabulary=256, memory_limit=1, recompute=True).plans[0].schedule.name == "1f1b"
