import copy

import pytest
import torch
from torch import nn

import fullpipe
from fullpipe.schedule import families as schedules
from tests.oracle import assert_same_gradients, make_batch, tiny, world_size


class Apply(nn.Module):
    def __init__(self, function, weights=True):
        super().__init__()
        self.function, self.linear = function, nn.Linear(6, 6) if weights else None

    def forward(self, value):
        return self.function(self.linear, value)


def mlp():
    shared = nn.Linear(6, 6)
    return [nn.Linear(6, 6), nn.ReLU(inplace=True), shared, nn.Tanh(), nn.Linear(6, 6), shared]


def strides():
    """A transposed tensor goes forward, and a gradient of stride 0 comes back."""
    return [Apply(lambda f, x: f(x).t()), Apply(lambda _, x: x.sum(0)[:, None].expand(-1, 6), False), nn.Linear(6, 6)]


def tuples():
    def spread(f, x):
        return f(x), (x > 0).float(), x.argmax(1), x[:0], f(x) ** 2, None, [f(x)[x > 0]]

    def carry(f, value):
        hidden, mask, ids, empty, unused, none, ragged = value
        assert (mask.requires_grad, ids.dtype, empty.shape, none, type(ragged)) == (
            False,
            torch.long,
            (0, 6),
            None,
            list,
        )
        return f(hidden) * mask, mask, ids, empty, unused, none, ragged

    return [Apply(spread), Apply(carry), Apply(carry), Apply(lambda f, value: f(value[0]) + value[2][:, None])]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, weight):
        ctx.save_for_backward(input)
        ctx.weight = weight
        return input * weight

    @staticmethod
    def backward(ctx, grad):
        (input,) = ctx.saved_tensors
        fullpipe.defer_weight_gradient(ctx.weight, lambda: (input * grad).sum(0))
        return grad * ctx.weight, None


def deferring():
    return [nn.Linear(6, 6), Apply(lambda f, x: Scale.apply(f(x), f.bias)), nn.Linear(6, 6)]


def matches(layers, loss_fn=nn.functional.mse_loss, classes=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*layers())
    reference = copy.deepcopy(model)
    pipe = fullpipe.Pipeline(model, pp=world_size(), microbatches=3, loss_fn=loss_fn, **options)
    for rows in (8, 2):
        inputs, targets = torch.randn(rows, 6), torch.randint(6, (rows,)) if classes else torch.randn(rows, 6)
        if classes:
            targets[0] = -100
        loss = loss_fn(reference(inputs), targets)
        loss.backward()
        torch.testing.assert_close(pipe.eval_step([inputs, targets]), loss)
        torch.testing.assert_close(pipe.train_step((inputs, targets)), loss)
        assert_same_gradients(pipe, reference)


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_every_schedule(ranks, schedule):
    ranks(3).run(matches, mlp, schedule=schedule)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("layers", "partition"), [(mlp, [1, 3, 2]), (strides, [1, 1, 1]), (tuples, [1, 2, 1]), (deferring, [1, 1, 1])]
)
def test_what_crosses_a_boundary(ranks, layers, partition, recompute):
    ranks(3).run(matches, layers, schedule="zb1p", partition=partition, recompute=recompute)


@pytest.mark.parametrize("weight", [None, torch.arange(1.0, 7.0)])
def test_ignored_targets_and_class_weights_share_one_denominator(ranks, weight):
    ranks(2).run(matches, mlp, nn.CrossEntropyLoss(weight), classes=True)


def test_bf16():
    torch.manual_seed(0)
    model, inputs, targets = nn.Sequential(*mlp()), torch.randn(8, 6), torch.randn(8, 6)
    pipe = fullpipe.Pipeline(model, loss_fn=nn.MSELoss(), dtype=torch.bfloat16, schedule="zbv")
    expected = nn.functional.mse_loss(copy.deepcopy(model).bfloat16()(inputs.bfloat16()).float(), targets)
    torch.testing.assert_close(pipe.train_step((inputs, targets)), expected)
    assert {weight.grad.dtype for weight in pipe.parameters()} == {torch.float32}


OUTSIDER = nn.Parameter(torch.ones(6))


@pytest.mark.parametrize(
    ("layer", "loss_fn", "cause"),
    [
        (nn.Tanh(), None, "loss_fn=None"),
        (nn.Tanh(), nn.MSELoss(reduction="sum"), "must give a mean"),
        (nn.Tanh(), lambda outputs, targets: outputs - targets, "holds one number"),
        (nn.BatchNorm1d(6), nn.MSELoss(), "layer 0 normalises by its batch"),
        (Apply(lambda f, x: x * OUTSIDER), nn.MSELoss(), "none of them holds"),
        (Apply(lambda f, x: {"x": x}), nn.MSELoss(), "a dict cannot cross"),
    ],
)
def test_refusals(layer, loss_fn, cause):
    with pytest.raises(fullpipe.FullpipeError, match=cause):
        pipe = fullpipe.Pipeline(nn.Sequential(layer, nn.Linear(6, 6)), loss_fn=loss_fn, partition=[1, 1])
        pipe.train_step((torch.ones(4, 6), torch.ones(4, 6)))


def smoothed(logits, labels):
    return nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.2)


def language_model():
    model, batch = tiny("gemma2", final_logit_softcapping=2.0), make_batch()
    reference = copy.deepcopy(model)
    pipe = fullpipe.Pipeline(model, pp=2, schedule="zbv", microbatches=3, loss_fn=smoothed)
    loss = smoothed(reference(batch["input_ids"], attention_mask=batch["attention_mask"]).logits, batch["labels"])
    loss.backward()
    torch.testing.assert_close(pipe.train_step(batch), loss)
    assert_same_gradients(pipe, reference)


def test_a_loss_function_for_a_language_model(ranks):
    ranks(2).run(language_model)
