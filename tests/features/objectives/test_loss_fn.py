import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fullpipe
from tests.oracle import make_batch, tiny


def token_mean(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.1)


def row_mean(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()


def noisy(logits, labels):
    return token_mean(logits, labels) + torch.rand(()) + random.random() + np.random.rand()


def particular(logits, labels):
    return token_mean(logits.view(-1, 9, logits.shape[-1]), labels.view(-1, 9))


def refusals(step):
    try:
        step()
    except fullpipe.FullpipeError as error:
        assert "loss_fn is not a mean" in str(error)
        return 1
    return 0


def summed(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")


def particular_sum(logits, labels):
    return summed(logits.view(-1, 9, logits.shape[-1]), labels.view(-1, 9))


def noisy_sum(logits, labels):
    return summed(F.dropout(logits), labels)


@pytest.mark.parametrize(
    ("loss_fn", "count"),
    [(row_mean, 1), (summed, 1), (particular_sum, 1), (noisy_sum, 1), (token_mean, 0), (noisy, 0), (particular, 0)],
)
def test_a_language_models_loss_that_is_no_mean_over_tokens_is_refused(loss_fn, count):
    assert refusals(lambda: fullpipe.Pipeline(tiny(blocks=1), loss_fn=loss_fn).train_step(make_batch(2))) == count


def test_a_mean_over_rows_is_right_where_all_rows_have_equally_many_labels():
    model, batch = tiny(blocks=1), make_batch(3, padded=False)
    loss = fullpipe.Pipeline(model, loss_fn=row_mean, microbatches=2).train_step(batch)
    torch.testing.assert_close(loss, row_mean(model(batch["input_ids"]).logits, batch["labels"]))
    assert refusals(lambda: fullpipe.Pipeline(model, loss_fn=summed, microbatches=2).train_step(batch))


def test_any_loss_is_right_on_a_batch_that_is_not_split():
    model, batch = tiny(blocks=1), make_batch(2, padded=False)
    loss = fullpipe.Pipeline(model, loss_fn=summed, microbatches=1).train_step(batch)
    torch.testing.assert_close(loss, summed(model(batch["input_ids"]).logits, batch["labels"]))


def mean_of_rows(outputs, targets):
    losses = F.cross_entropy(outputs, targets, reduction="none")
    return (losses.sum(1) / (targets != -100).sum(1)).mean()


EVEN = torch.arange(20).view(4, 5) % 3
UNEVEN = EVEN.masked_fill(torch.ones(4, 5).triu(2).bool(), -100)


@pytest.mark.parametrize(
    ("loss_fn", "targets", "count"),
    [
        (mean_of_rows, UNEVEN, 1),
        (lambda outputs, targets: F.cross_entropy(outputs, targets, ignore_index=0), EVEN, 1),
        (lambda outputs, targets: (outputs - targets).square().sum(), torch.ones(4, 3, 5), 1),
        (lambda outputs, targets: (outputs - targets[0]).square().sum(), (torch.ones(4, 3, 5),), 1),
        (lambda *pair: F.cross_entropy(*pair, ignore_index=255), UNEVEN.where(UNEVEN >= 0, 255), 1),
        (nn.CrossEntropyLoss(ignore_index=255), UNEVEN.where(UNEVEN >= 0, 255), 0),
        (mean_of_rows, EVEN, 0),
        (F.cross_entropy, UNEVEN, 0),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), ignore_index=0), EVEN, 0),
        (F.mse_loss, torch.ones(4, 3, 5), 0),
        (lambda outputs, targets: F.mse_loss(outputs, targets[0]), (torch.ones(4, 3, 5),), 0),
    ],
)
def test_a_sequentials_loss_is_tried_once_on_its_own_targets(loss_fn, targets, count):
    pipe = fullpipe.Pipeline(nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)), loss_fn=loss_fn, microbatches=2)
    assert refusals(lambda: [pipe.train_step((torch.ones(4, 3, 5), targets)) for _ in range(2)]) == count


def test_a_mean_over_rows_is_refused_once_rows_differ():
    pipe = fullpipe.Pipeline(nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)), loss_fn=mean_of_rows, microbatches=2)
    assert [refusals(lambda t=t: pipe.train_step((torch.ones(4, 3, 5), t))) for t in (EVEN, UNEVEN)] == [0, 1]


def test_a_function_that_keeps_state_sees_only_the_real_calls():
    shapes, calls = [], 0

    def loss_fn(logits, labels):
        nonlocal calls
        calls += 1
        shapes.append(labels.shape)
        return token_mean(logits, labels)

    fullpipe.Pipeline(tiny(blocks=1), loss_fn=loss_fn, microbatches=2).train_step(make_batch(4))
    assert (shapes, calls) == ([(2, 9)] * 2, 2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, outputs, targets):
        self.calls += 1
        return F.mse_loss(outputs, targets) + torch.rand(()) + random.random() + np.random.rand()


def test_trying_a_loss_leaves_no_trace():
    pipe = fullpipe.Pipeline(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), loss_fn=(loss_fn := Counting()), microbatches=1)
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    expected = torch.rand(()), [random.random() for _ in range(2)][1], np.random.rand(2)[1]
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    pipe.train_step((torch.ones(4, 2), torch.ones(4, 2)))
    assert (torch.rand(()), random.random(), np.random.rand()) == expected and loss_fn.calls == 1


def fixed_length(loss_fn):
    """Takes no made-up rows, like a function that holds a tensor on the GPU."""
    return lambda logits, labels: loss_fn(logits.view(-1, 9, logits.shape[-1]), labels.view(-1, 9))


def next_token(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], **options)


@pytest.mark.parametrize(
    ("loss_fn", "padding", "count"),
    [
        (partial(next_token, ignore_index=0), 0, 1),
        (lambda logits, labels: next_token(logits, labels.masked_fill(labels == 50, -100)), 50, 1),
        (fixed_length(row_mean), -100, 1),
        (fixed_length(partial(next_token, weight=torch.arange(97.0) ** 3)), 0, 1),
        (next_token, 0, 0),
        (fixed_length(next_token), 0, 0),
    ],
)
def test_a_loss_that_counts_tokens_in_its_own_way_is_refused(loss_fn, padding, count):
    batch = make_batch(4)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, padding)
    assert refusals(lambda: fullpipe.Pipeline(tiny(blocks=1), loss_fn=loss_fn).train_step(batch)) == count


class Meter:
    __module__ = "tests.oracle"  # another file of the user's
    total = 0


def test_neither_the_trial_nor_the_profile_touches_a_losss_state():
    model, batch = tiny(blocks=1), make_batch(4)
    meter, numbers, generator = Meter(), (number for number in range(1, 99)), random.Random(0)
    scale = nn.Parameter(torch.ones(()))

    def loss_fn(logits, labels):
        meter.total += 1
        generator.random()
        return token_mean(logits * scale, labels) + 0 * next(numbers)

    (expected,) = torch.autograd.grad(token_mean(model(**batch).logits * scale, batch["labels"]), scale)
    fullpipe.Pipeline(model, loss_fn=loss_fn, microbatches=2, microbatch_shape=(2, 9)).train_step(batch)
    twin = random.Random(0)
    assert (meter.total, next(numbers), generator.random()) == (2, 3, [twin.random() for _ in range(3)][2])
    torch.testing.assert_close(scale.grad, expected)


def refused_on_all_ranks():
    def reducing(logits, labels):
        torch.distributed.all_reduce(torch.ones(()))
        return token_mean(logits, labels)

    for loss_fn, cause in (
        (reducing, "loss_fn calls all_reduce"),
        (partial(next_token, reduction="none"), "one number"),
    ):
        pipe = fullpipe.Pipeline(tiny(blocks=2), pp=2, schedule="1f1b", microbatches=2, loss_fn=loss_fn)
        with pytest.raises(fullpipe.FullpipeError, match=cause):
            pipe.train_step(make_batch(4))


def test_a_loss_that_would_leave_the_other_ranks_waiting_is_refused_on_all(ranks):
    ranks(2).run(refused_on_all_ranks)
