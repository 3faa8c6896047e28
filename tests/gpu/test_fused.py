"""The default on a GPU, compiled blocks, against the same pipeline without them."""

import copy
import logging
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

import fullpipe
from fullpipe.checking.parity import full_gradients
from fullpipe.models.tiny import perturb_constant_weights
from tests.gpu.ranks import ON_NULL_GPU
from tests.gpu.test_parity import COMPILER, DEVICE, LENGTH, assert_about, assert_near
from tests.oracle import make_batch, make_packed_batch, tiny

CASES = {
    "qwen3": {"schedule": "zb1p", "recompute": True},
    "llama": {"lora_rank": 4, "quantize": "nf4"},
}


def against_eager(model_type, folder, **options):
    """Compares the loss and every gradient on three shapes, of which only the first may compile anything."""
    model = tiny(model_type, 1, hidden_size=256, intermediate_size=384, head_dim=64, initializer_range=0.05)
    perturb_constant_weights(model, 0)
    source = folder if "quantize" in options else model
    if source is folder:
        model.save_pretrained(folder)
    batches = [make_packed_batch(4, LENGTH)[0], make_packed_batch(2, 64, seed=1)[0], make_batch(3, LENGTH - 3)]
    with mock.patch.object(logging.getLogger("fullpipe"), "warning") as warning:
        fused, eager = (
            fullpipe.Pipeline(copy.deepcopy(source), microbatches=2, dtype=torch.bfloat16, compile=compile, **options)
            for compile in (COMPILER, False)
        )
        assert fused.pipeline_config.model.compile, warning.call_args
        graphs = [counters["stats"]["unique_graphs"]]
        for batch in batches:
            assert_about(fused.train_step(batch).item(), eager.train_step(batch).item(), 2e-3)
            graphs.append(counters["stats"]["unique_graphs"])
            ours, theirs = full_gradients(fused), full_gradients(eager)
            for name in (name for name, grad in theirs.items() if grad is not None):
                assert_near(name, ours[name], theirs[name], 3e-2)
    assert not warning.called, warning.call_args
    assert DEVICE == "cpu" or graphs[1] == graphs[-1], graphs
    return graphs[1] - graphs[0]


@pytest.mark.parametrize("model_type", CASES)
def test_compiled_blocks_match_eager_ones(on_ranks, tmp_path, model_type):
    if "quantize" in CASES[model_type] and not all(map(find_spec, ("peft", "bitsandbytes"))):
        pytest.skip("it needs peft and bitsandbytes")
    on_ranks(1, against_eager, model_type, tmp_path, **CASES[model_type])


def gradients_after(first):
    """Returns a step's gradients in a pipeline that was compiled, with no cache, on the batch `first`."""
    torch.compiler.reset()
    model = tiny(blocks=1, hidden_size=256, intermediate_size=384, head_dim=64)
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        pipe = fullpipe.Pipeline(model, microbatches=1, dtype=torch.bfloat16, compile="inductor")
        pipe.train_step(first)
    for weight in pipe.parameters():
        weight.grad = None
    pipe.train_step(make_batch(40, 24, padded=False))  # short rows, whose attention adds in one order
    return [weight.grad for name, weight in pipe.named_parameters() if "layers" in name]


def same_bits_after_any_first_shape():
    found = [gradients_after(make_batch(rows, length, padded=False)) for rows, length in ((1, 9), (8, 1000))]
    assert all(map(torch.equal, *found))


@pytest.mark.skipif(DEVICE == "cpu" or ON_NULL_GPU, reason="only a GPU runs these kernels")
def test_a_resumed_run_adds_in_the_same_order(on_ranks):
    on_ranks(1, same_bits_after_any_first_shape)
