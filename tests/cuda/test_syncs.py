"""A training step makes the host wait only to read the loss, and under `ep` for each layer's split sizes."""

import pytest
import torch
from typer.testing import CliRunner

import fullpipe
from benchmarks.counts.subjects.syncs import BLOCKS, MICROBATCHES, small_mixture, syncs_in_fit
from fullpipe.cli import app
from tests.null_gpu import NullGpus, counted, models
from tests.oracle import make_batch, make_packed_batch, tiny
from tests.training import jobs

EAGER = {"compile": False}


@pytest.mark.parametrize(
    ("card", "options"),
    [
        ("4090", {"schedule": "zb1p"}),
        ("b200", {"recompute": True, "fit": {"post_validation": True}}),
        pytest.param("h100", {"dtype": torch.float32}, marks=pytest.mark.long),
        pytest.param("4090", {"lora_rank": 8}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_mixture_with_its_balance_loss_reads_only_the_loss(card, options):
    def run():
        models.weightless()
        return syncs_in_fit(small_mixture(), 64, **EAGER, **options)

    assert NullGpus(card).run(run) == [0]


@pytest.mark.parametrize(
    ("layout", "per_layer", "experts"), [({"dp": 2, "ep": 2}, 1, 2), ({"tp": 2}, 0, 8)], ids=["ep", "tp"]
)
def test_sharded_experts_read_only_the_split_sizes(layout, per_layer, experts):
    config = small_mixture(num_experts=experts)  # under ep, each rank then has a single expert
    syncs = NullGpus(ranks=2, values=True).run(syncs_in_fit, config, 16, **EAGER, **layout)
    assert syncs == [per_layer * BLOCKS * MICROBATCHES] * 2


def syncs_in_own_loop():
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    model = tiny("glm4_moe", blocks=2, head_dim=64, moe_intermediate_size=32, **sizes)
    pipe = fullpipe.Pipeline(model, microbatches=2, dtype=torch.bfloat16, router_bias_rate=1e-3, **EAGER)
    optimizer, syncs = torch.optim.AdamW(pipe.parameters(), fused=True), []
    for batch in (make_batch(4), make_batch(4, seed=1), make_packed_batch()[0], make_batch(4, padded=False)):
        with counted() as counts:
            pipe.train_step(batch)
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        syncs.append(counts.syncs)
    return syncs[1:]


def test_a_loop_that_does_not_read_the_loss_never_waits():
    assert NullGpus().run(syncs_in_own_loop) == [[0, 0, 0]]


def test_an_objectives_metrics_come_with_the_loss():
    def objective(log_probs, rows):
        return -log_probs.sum(), {"largest": log_probs.max(), "rows": len(log_probs)}

    def run():
        return syncs_in_fit(tiny(blocks=1, head_dim=64, vocab_size=1000), 16, {"objective": objective}, **EAGER)

    assert NullGpus(values=True).run(run) == [0]


def test_each_step_of_the_command_reads_only_the_loss(tmp_path):
    def syncs_in(steps):
        flags = f"--steps={steps} --seq-len={jobs.SEQ_LEN} --no-compile --pp=1"
        with counted() as counts:
            result = CliRunner().invoke(app, ["train", *jobs.arguments(tmp_path, tmp_path / str(steps), flags)])
        assert result.exit_code == 0, result.output
        return counts.syncs

    def run():
        jobs.write_inputs(tmp_path, blocks=1)
        _, few, many = map(syncs_in, (1, 2, 5))
        return many - few

    assert NullGpus(values=True).run(run) == [3]
