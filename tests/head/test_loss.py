"""Head and loss in chunks change no gradient, whatever the model does with its logits and its loss."""

import copy
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import fullpipe
from benchmarks.head_memory import peak
from fullpipe.checking.compare import StepResult, compare
from fullpipe.checking.parity import unsplit_step
from fullpipe.features.tensor.plan import plan_tensor_parallel
from fullpipe.head import chunks
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import perturb_constant_weights
from fullpipe.profiling.profiler import Profiler
from tests.oracle import VOCABULARY, gather, make_batch, reference_step, tiny, whole

MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # its head has a bias
}


def entropy(logits, labels, **options):
    shifted = logits[..., :-1, :].contiguous().view(-1, VOCABULARY)
    return nn.functional.cross_entropy(shifted, labels[:, 1:].flatten(), **options)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def dropped(logits, labels):
    entropy(logits, labels)
    return logits.square().mean()


def peeked(logits, labels):
    with torch.no_grad():
        logits.float().argmax(-1)
    return entropy(logits, labels)


def changed_in_place(logits, labels):
    earlier, view = logits * 2, logits[:, :]
    logits.mul_(0.5)
    return entropy(earlier, labels) + entropy(view, labels)


def hooked(logits, labels):
    loss = entropy(logits, labels)
    if loss.requires_grad:
        loss.register_hook(lambda grad: grad.mul_(2))
    return loss


def twice(logits, labels):
    loss = entropy(logits, labels)
    return loss + loss


LOSSES = {
    "hooked": hooked,
    "twice": twice,
    "more targets": lambda logits, labels: entropy(logits, labels.clamp(min=0)),
    "fewer targets": lambda logits, labels: entropy(logits, labels.masked_fill(labels % 3 == 0, -100)),
    "second with more": lambda logits, labels: entropy(logits, labels) + entropy(logits, labels.clamp(min=0)),
    "larger": lambda logits, labels: entropy(logits, labels).mul_(3),
    "smaller": lambda logits, labels: entropy(logits, labels) * 0.05,
    "squared": lambda logits, labels: entropy(logits, labels) ** 2,
    "sum": lambda logits, labels: entropy(logits, labels, reduction="sum") / 7,
    "tanh last": lambda logits, labels: entropy(logits.tanh(), labels),
    "z-loss": lambda logits, labels: entropy(logits, labels) + logits.logsumexp(-1).square().mean(),
    "function": lambda logits, labels: Squares.apply(logits * 2),
    "dropped": dropped,
    "peeked": peeked,
    "in place": changed_in_place,
}


def build(model_type="llama", loss=None, lora=None):
    model = tiny(model_type, 1, **MODELS[model_type])
    if loss:
        model.loss_function = lambda logits, labels, **_: LOSSES[loss](logits, labels)
    if lora is not None:
        config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", target_modules=["lm_head"], lora_dropout=lora)
        model = peft.get_peft_model(model, config)
    perturb_constant_weights(model, 0)
    return model


def step(model, **options):
    """The labelled rows of two micro-batches, in chunks of at most 6."""
    pipe = fullpipe.Pipeline(copy.deepcopy(model), pp=1, microbatches=2, **options)
    with mock.patch.object(chunks, "_SMALL", 5 * VOCABULARY):
        loss, evaluated = pipe.train_step(make_batch()).item(), pipe.eval_step(make_batch()).item()
    return StepResult(loss, {name: whole(weight.grad) for name, weight in pipe.named_parameters()}), evaluated


def by_microbatch(model):
    """For a loss that is no mean over tokens."""
    halves = [{key: value[rows] for key, value in make_batch().items()} for rows in (slice(4), slice(4, 8))]
    loss = reference_step(model, halves).item()
    return StepResult(loss, {name: weight.grad for name, weight in model.named_parameters()})


def matches(dtype=torch.float32, tp=1, **make):
    model = build(**make)
    outcome, evaluated = step(model, dtype=dtype, tp=tp)
    expected = by_microbatch(model) if "loss" in make else unsplit_step(model, make_batch(), 2, dtype)
    comparison = compare(gather(outcome), expected, dtype)
    assert not comparison.mismatched, comparison.worst
    assert evaluated == pytest.approx(expected.loss, rel=comparison.tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [*({"model_type": name} for name in MODELS), {"lora": 0.0}], ids=str)
def test_gradients_are_the_unsplit_models_from_one_pass(make, dtype):
    with mock.patch.object(
        chunks.ChunkedCrossEntropy, "run", autospec=True, side_effect=chunks.ChunkedCrossEntropy.run
    ) as run:
        matches(dtype, **make)
    assert [call.args[1] is not None for call in run.call_args_list] == [True, True, False, False]


@pytest.mark.parametrize("loss", LOSSES)
def test_other_uses_of_logits_and_loss(loss):
    matches(loss=loss)


@pytest.mark.sweep
@pytest.mark.parametrize("make", [{"model_type": "gemma2"}, {"lora": 0.0}, {"loss": "larger"}, {"loss": "z-loss"}])
def test_under_tensor_parallelism(ranks, make):
    ranks(2).run(matches, tp=2, **make)


def test_a_correction_draws_the_same_dropout():
    with mock.patch.dict(LOSSES, plain=entropy):
        (plain, _), (larger, _) = (step(build(loss=loss, lora=0.5)) for loss in ("plain", "larger"))
    trained = [name for name, grad in plain[1].items() if grad is not None]
    assert len(trained) == 2
    for name in trained:
        torch.testing.assert_close(larger[1][name], 3 * plain[1][name])


@pytest.mark.parametrize("cap", [None, 30.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_peak_is_under_a_quarter_of_the_logits(dtype, cap):
    assert peak(True, dtype, cap, tokens=4096, vocabulary=128_256) <= 0.25


def test_the_planner_sees_one_pass_in_chunks():
    meta_model = MetaModel(tiny(blocks=1, vocab_size=128_256).config, None)
    head = Profiler(meta_model, plan_tensor_parallel(meta_model.model, 1), gpu=None).profile(4, 1024).segments[-1]
    assert head.forward.flops == pytest.approx(3 * 2 * 4096 * 32 * 128_256, rel=1e-3)
    assert head.forward_peak <= 4096 * 128_256
