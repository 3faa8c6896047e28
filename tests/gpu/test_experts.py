"""Mixtures and recurrent layers against the unsplit model, on the kernels that this card gets."""

import copy

import pytest
import torch

import fullpipe
from fullpipe.kernel_guard import VERDICTS
from tests.oracle import assert_same_gradients, make_batch, reference_step, tiny

EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "output_router_logits": True}
LINEAR = {
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
MODELS = {
    "mixture": ("qwen3_moe", EXPERTS),
    "linear_attention": ("qwen3_5_text", LINEAR | {"layer_types": ["linear_attention", "full_attention"]}),
    "mamba": ("mamba", {}),
}


def matches_the_cpu(kind, length, **options):
    """The reference runs on the CPU, where it has none of the kernels under test."""
    model_type, settings = MODELS[kind]
    model = tiny(model_type, blocks=2, head_dim=64, **settings)
    if kind == "linear_attention":
        # As initialised it forgets within a token. No state would cross chunks, and in fp32 transformers' own gradient
        # of the decay would be 5e-4 from the true one.
        torch.nn.init.constant_(model.model.layers[0].linear_attn.A_log, -4.0)
    reference, batch = copy.deepcopy(model), make_batch(1, length, padded=False)
    pipe = fullpipe.Pipeline(model, microbatches=1, schedule="zb1p", compile=False, **options)
    for _ in range(2):  # the second adds to gradients that exist
        loss, expected = pipe.train_step(batch), reference_step(reference, batch)
    torch.testing.assert_close(loss.cpu(), expected, rtol=1e-3, atol=0)
    assert_same_gradients(pipe, reference.to(pipe.device), 1e-2 if torch.backends.cudnn.enabled else 1e-4)
    assert [verdict.failure for verdict in VERDICTS.known.values() if "grouped" in verdict.kernel.name] in ([], [None])


def idle_experts_get_zeros():
    model = tiny("qwen3_moe", blocks=1, head_dim=64, **EXPERTS)
    pipe = fullpipe.Pipeline(model, microbatches=1, dtype=torch.bfloat16, compile=False)
    for seed in range(3):  # later steps get memory that holds earlier gradients
        pipe.train_step(make_batch(1, 3, seed, padded=False))
        for name, weight in pipe.named_parameters():
            if weight.ndim == 3:
                assert 0 < int(weight.grad.flatten(1).ne(0).any(1).sum()) <= 3 * 2, name
            weight.grad = None


@pytest.mark.parametrize(("kind", "length"), [("mixture", 7), ("linear_attention", 150), ("mamba", 21)])
def test_gradients(on_ranks, kind, length):
    on_ranks(1, matches_the_cpu, kind, length)


def test_an_expert_without_a_token_has_no_gradient(on_ranks):
    on_ranks(1, idle_experts_get_zeros)
