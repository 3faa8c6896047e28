"""Decoding in CUDA graphs and through paged kernels gives the unsplit model's tokens."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import fullpipe
from fullpipe.generation.paged import choice
from fullpipe.generation.paged.arguments import AttentionShape
from fullpipe.kernel_guard import VERDICTS
from tests.generation.cases import make_prompts
from tests.gpu.ranks import DEVICE
from tests.oracle import make_batch, reference_step, tiny

pytestmark = pytest.mark.timeout(300)

# All have one shape of attention, so that one trial and one compilation serve them.
MODELS = {
    "dense": ("llama", {}),
    "windowed": (
        "gemma2",
        {
            "sliding_window": 20,
            "attn_logit_softcapping": None,
            "query_pre_attn_scalar": 128,
            "tie_word_embeddings": False,
        },
    ),
    "mixture": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
}
PROMPTS = make_prompts((5, 1, 45))


def build(kind, blocks=2, **options):
    model_type, settings = MODELS[kind]
    model = tiny(model_type, blocks, head_dim=128, **settings)
    options = {"schedule": "1f1b", "dtype": torch.float32, "compile": False} | options
    return fullpipe.Pipeline(copy.deepcopy(model), **options), model


@contextmanager
def replays():
    """Yields a list that gets an entry for each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(1) or replay(graph)):
        yield seen


@torch.no_grad()
def assert_generates_like(pipe, model, new_tokens=6, captured=True, **options):
    """Each token is the model's best, to within rounding. Returns the tokens."""
    pipe.generate([[3]], 1)  # the first call checks the model, which replays graphs too
    with replays() as seen:
        outputs = pipe.generate(PROMPTS, new_tokens, stop_tokens=[], **options)
    assert bool(seen) == (captured and pipe.device.type == "cuda"), VERDICTS._warnings
    for prompt, new in zip(PROMPTS, outputs, strict=True):
        logits = model(torch.tensor([prompt + new]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        behind = logits.max(1).values - logits[range(new_tokens), new]
        assert behind.max() <= 1e-4, behind
    return outputs


def decode(kind, **options):
    assert_generates_like(*build(kind, **options))


def decode_around_a_step(**options):
    pipe, model = build("dense", **options)
    before = assert_generates_like(pipe, model)
    batch, optimizers = make_batch(4), [torch.optim.SGD(each.parameters(), 2.0) for each in (pipe, model)]
    pipe.train_step({name: column.chunk(options.get("dp", 1))[pipe.dp_rank] for name, column in batch.items()})
    reference_step(model, batch)
    for optimizer in optimizers:
        optimizer.step()
    assert assert_generates_like(pipe, model) != before


def try_kernel(shape):
    choice.trial(torch.device("cuda", 0), "FlexAttention", shape)


def test_graphs_follow_the_weights_through_training(on_ranks):
    on_ranks(1, decode_around_a_step)


@pytest.mark.parametrize("kind", ["windowed", "mixture"])
def test_windows_and_experts_are_captured(on_ranks, kind):
    on_ranks(1, decode, kind)


@pytest.mark.skipif(DEVICE != "cuda", reason="a CPU has no paged kernel")
def test_the_paged_kernel_takes_a_soft_cap_and_sinks(on_ranks):
    on_ranks(1, try_kernel, AttentionShape(14, 2, 64, 64, torch.bfloat16, 0.125, 5.0, True))
