import copy

import pytest
import torch

import fullpipe
from fullpipe.models.precision import choose_dtype
from tests.oracle import assert_matches, assert_same_gradients, make_batch, reference_step, tiny


def mixed(schedule):
    model, seen = tiny(tie_word_embeddings=True), set()
    rounded = copy.deepcopy(model)
    for block in model.model.layers:
        block.register_forward_hook(lambda _, args, output: seen.add(output.dtype))
    pipe = fullpipe.Pipeline(model, pp=2, schedule=schedule, microbatches=4, dtype=torch.bfloat16)
    # The oracle is the unsplit model with bf16 weights, run on each micro-batch, with gradients added up in fp32.
    reference, batch = copy.deepcopy(rounded), make_batch(padded=False)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    for ids in batch["input_ids"].chunk(4):
        grads = torch.autograd.grad(rounded(ids, labels=ids, use_cache=False).loss / 4, list(rounded.parameters()))
        for weight, grad in zip(reference.parameters(), grads, strict=True):
            weight.grad = grad.float() + (0 if weight.grad is None else weight.grad)
    before = pipe.train_step(batch)
    assert seen == {torch.bfloat16}
    assert {(weight.dtype, weight.grad.dtype) for weight in pipe.parameters()} == {(torch.float32, torch.float32)}
    assert_same_gradients(pipe, reference, tolerance=torch.finfo(torch.bfloat16).eps)
    torch.optim.SGD(pipe.parameters(), lr=0.5).step()
    assert pipe.eval_step(batch) < before - 0.05  # the working copies follow their masters


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_bf16_compute_over_fp32_masters(ranks, schedule):
    ranks(2).run(mixed, schedule)


@pytest.mark.sweep
def test_gradients_add_up_in_fp32():
    """In bf16, a sum of 300 equal terms stops growing at 256."""
    pipes = [fullpipe.Pipeline(tiny(blocks=1), schedule="zb1p", dtype=torch.bfloat16) for _ in range(2)]
    part = make_batch(1, 3, padded=False)
    pipes[0].train_step(part)
    for _ in range(300):
        pipes[1].train_step(part)
    for once, summed in zip(*(pipe.parameters() for pipe in pipes), strict=True):
        torch.testing.assert_close(summed.grad, 300 * once.grad, rtol=1e-4, atol=0)


def test_none_keeps_a_model_objects_weights():
    pipe, _ = assert_matches(tiny().double(), [], schedule="zbv")
    reference = tiny().double()
    pipe.train_step(make_batch())
    reference_step(reference, make_batch())
    assert {weight.dtype for weight in pipe.parameters()} == {torch.float64}
    assert_same_gradients(pipe, reference)


def test_other_types_are_refused():
    with pytest.raises(fullpipe.FullpipeError, match=r"torch\.float16 is not supported"):
        fullpipe.Pipeline(tiny(), dtype=torch.float16)
    with pytest.raises(fullpipe.FullpipeError, match="fp32 or bf16"):
        choose_dtype("fp8")


@pytest.mark.parametrize(("gpu", "expected"), [(False, torch.float32), (True, torch.bfloat16)])
def test_the_default(monkeypatch, gpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert choose_dtype(None) == expected
