"""The planner's memory against torch's allocator, with the real compiler."""

import pytest

from benchmarks.counts.subjects.memory import CASES, LLAMA, Case, planned_and_allocated
from fullpipe.costs.hardware.devices import preset
from fullpipe.planner.plan import Job
from fullpipe.profiling import local
from fullpipe.profiling.planning import make_plan
from tests.null_gpu import NullGpus
from tests.null_gpu.models import llama_8b


@pytest.mark.parametrize(
    "pins", [{}, {"compile": False}, {"schedule": "zb1p"}, {"recompute": True}, {"recompute": "selective"}], ids=str
)
def test_memory_is_planned_within_2_percent_where_most_of_it_is_activations(pins):
    config = LLAMA | {"num_hidden_layers": 2, "vocab_size": 8192}
    case = Case(config, 1, 32768, {"schedule": "gpipe", "recompute": False} | pins)
    ((planned, allocated),) = planned_and_allocated(case)
    assert planned == pytest.approx(allocated, rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_memory_is_planned_within_5_percent(name):
    planned, allocated = zip(*planned_and_allocated(CASES[name]), strict=True)
    assert planned == pytest.approx(allocated, rel=0.05)


def test_a_plan_for_the_gpus_at_hand_compiles_only_what_passes_its_trial(tmp_path, monkeypatch):
    config = llama_8b(2)
    config.vocab_size = 8192
    config.save_pretrained(tmp_path)
    job = Job.of(str(tmp_path), 1, 4096, 1, recompute=False)

    def plans():
        monkeypatch.setattr(local, "launch", lambda function, ranks: function())
        cluster = local.local_cluster(1)
        compiled = make_plan(job, cluster).plans[0]
        monkeypatch.setattr("fullpipe.kernel_guard.Kernel.is_usable", lambda kernel, device: False)
        return compiled, make_plan(job, cluster).plans[0], make_plan(job, preset("h100"), here=True).plans[0]

    (found,) = NullGpus().run(plans)
    assert [plan.config.model.compile for plan in found] == [True, False, False]
    compiled, eager, _ = found
    assert compiled.memory[0].activations < eager.memory[0].activations and compiled.step_seconds < eager.step_seconds
