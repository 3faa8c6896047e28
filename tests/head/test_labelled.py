"""The head multiplies labelled tokens only, and reads nothing back from the device to do so."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fullpipe
from benchmarks.head_memory import Head
from fullpipe.head import chunks, labelled, lazy
from fullpipe.models.op_context import op_context
from tests.head.test_loss import LOSSES, build, entropy
from tests.oracle import make_batch


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket in (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)
        return func(*args, **kwargs or {})


def rows_multiplied(tp=1, **make):
    pipe, batch, found = fullpipe.Pipeline(build(**make), pp=1, tp=tp, microbatches=2), make_batch(), []
    for run in (pipe.train_step, pipe.eval_step):
        with mock.patch.object(
            chunks.LogitsRecipe, "local_logits", autospec=True, side_effect=chunks.LogitsRecipe.local_logits
        ) as local:
            run(batch)
        found.append(sum(len(call.args[1]) for call in local.call_args_list))
    assert found == [(batch["labels"][:, 1:] != -100).sum()] * 2


@pytest.mark.parametrize("make", [{"model_type": "llama"}, {"model_type": "gemma2"}, {"lora": 0.1}], ids=str)
def test_only_labelled_rows_reach_the_head(make):
    rows_multiplied(**make)


def test_under_tensor_parallelism(ranks):
    ranks(2).run(rows_multiplied, tp=2)


def backward(head, states, targets, count, finish=lambda loss: loss):
    state = chunks.LossState(0.3, labelled.expect_labels({"input_ids": targets[None]}, count))
    with op_context(head).override(loss=state):
        loss = state.finalize(finish(head(states, targets)))
    loss.backward(torch.full_like(loss, 0.3))
    return loss


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.booleans(), min_size=1, max_size=12).filter(any), st.integers(1, 12), st.integers(1, 40))
def test_any_count_gives_the_same_gradients(has_label, count, small):
    torch.manual_seed(0)
    head = Head(4, 7, cap=2.0)
    plain, states = copy.deepcopy(head), torch.randn(len(has_label), 4)
    lazy.install(head)
    targets = torch.randint(7, (len(has_label),)).masked_fill(~torch.tensor(has_label), -100)
    results = []
    for model in (head, plain):
        own = states.clone().requires_grad_()
        with mock.patch.object(chunks, "_SMALL", small):
            results.append([backward(model, own, targets, count), own.grad, model.layer.weight.grad])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("finish", "reads"),
    [(lambda loss: loss, 0), (lambda loss: loss.add_(torch.zeros(())), 0), (lambda loss: loss * 2, 2)],
    ids=["plain", "with another loss", "rescaled"],
)
def test_only_a_rescaled_loss_is_read_back(finish, reads):
    head, states, targets = Head(4, 7), torch.randn(6, 4, requires_grad=True), torch.tensor([1, -100, -100] * 2)
    lazy.install(head)
    backward(head, states, targets, 2, finish)
    with Reads() as seen:
        backward(head, states, targets, 2, finish)
    assert seen.count == reads


def test_a_sum_is_not_read_back():
    head, states, targets = Head(4, 7), torch.randn(6, 4), torch.arange(6)
    lazy.install(head)
    with Reads() as seen, op_context(head).override(loss=chunks.LossState(1.0)):
        (nn.functional.cross_entropy(head.layer(states), targets, reduction="sum") / 5).backward()
    assert seen.count == 0
    assert head.layer.weight.grad.any()


def test_a_model_that_later_makes_more_targets_is_stopped():
    with mock.patch.dict(LOSSES, changing=entropy):
        pipe = fullpipe.Pipeline(build(loss="changing"), pp=1, microbatches=2)
        pipe.train_step(make_batch())
        LOSSES["changing"] = LOSSES["more targets"]
        with pytest.raises(RuntimeError, match="more targets than this batch has labels"):
            pipe.train_step(make_batch())


def test_a_batch_labelled_throughout_proves_nothing():
    pipe, batch = fullpipe.Pipeline(build(loss="more targets"), pp=1, microbatches=1), make_batch()
    pipe.eval_step(batch | {"labels": batch["input_ids"]})
    torch.testing.assert_close(pipe.eval_step(batch), build(loss="more targets")(**batch).loss)
