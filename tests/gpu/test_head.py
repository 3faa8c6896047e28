"""The fused cross entropy against the unsplit model, on vocabularies wide enough for a GPU to take it."""

from unittest import mock

import pytest
import torch

from fullpipe.checking.parity import full_gradients
from fullpipe.head import fused, lazy
from fullpipe.kernel_guard import VERDICTS
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.tiny import perturb_constant_weights
from tests.gpu.test_parity import DEVICE, assert_about, assert_near, build, label, moved, size
from tests.oracle import make_batch, reference_log_probs, reference_step, tiny

CAPPED = {"model_type": "gemma2", "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}
# Both sharded layouts have shards of one width, so they share a trial.
CASES = [
    ({"model_type": "llama", "vocab_size": 50_257}, {}),
    ({"model_type": "granite", "vocab_size": 50_257, "logits_scaling": 3.0}, {"lora": True}),
    (CAPPED | {"vocab_size": 8320}, {"tp": 2}),
    (CAPPED | {"vocab_size": 8320}, {"pp": 2, "vocab_parallel": True}),
]
IDS = [f"{config['model_type']}-{label(layout)}" for config, layout in CASES]


def head_verdicts():
    return [verdict for verdict in VERDICTS.known.values() if "cross entropy" in verdict.kernel.name]


def wide_vocabulary(config, lora=False, vocab_parallel=False, **options):
    """Compares the loss, all gradients and the log-probabilities, in several chunks."""
    model = tiny(blocks=2, **config)
    if lora:
        perturb_constant_weights(model := add_adapter(model, 2, seed=0), 0)
    pipe, reference = build(model, dtype=torch.bfloat16, compile=False, vocab_parallel=vocab_parallel, **options)
    batch = make_batch(length=24, vocabulary=config["vocab_size"])
    with (
        mock.patch.object(lazy, "max_chunk_rows", return_value=13),
        mock.patch.object(fused, "overwrite_with_gradient", wraps=fused.overwrite_with_gradient) as fused_pass,
    ):
        loss, log_probs = pipe.train_step(batch), pipe.log_probs(batch)
    if DEVICE == "cuda":
        assert fused_pass.call_count >= 4
        assert {verdict.failure for verdict in head_verdicts()} == {None}, head_verdicts()
    batch = moved(batch, pipe.device)
    assert_about(loss.item(), reference_step(reference, batch).item(), 1e-3)
    for name, grad in full_gradients(pipe).items():
        if (weight := reference.get_parameter(name)).requires_grad:
            assert_near(name, grad, weight.grad, 0.1)
    assert_near("log-probabilities", log_probs, reference_log_probs(reference, batch).detach(), 1e-2)


def same_bits_in_any_chunk():
    logits = torch.randn(3000, 50_257, dtype=torch.bfloat16, device=DEVICE)
    column = torch.randint(50_257, (3000, 1), device=DEVICE)
    few, all_rows = (fused.softmax_statistics(logits[:rows], column[:rows], 1.0, None) for rows in (3, 3000))
    assert torch.equal(few, all_rows[:, :3])


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU compiles these kernels")
def test_a_rows_sums_do_not_depend_on_the_chunk(on_ranks):
    on_ranks(1, same_bits_in_any_chunk)


@pytest.mark.parametrize(("config", "layout"), CASES, ids=IDS)
def test_a_wide_vocabulary(on_ranks, config, layout):
    if "lora" in layout:
        pytest.importorskip("peft")
    on_ranks(size(layout), wide_vocabulary, config, **layout)
