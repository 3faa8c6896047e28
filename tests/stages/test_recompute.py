import copy
from collections import Counter

import pytest
import torch

import fullpipe
from fullpipe.launch.watchdog import ACTIVITY
from fullpipe.schedule import Kind
from fullpipe.schedule import families as schedules
from tests.live_bytes import LiveBytes
from tests.oracle import assert_same_gradients, gather, make_batch, reference_step, tiny, world_size


def forward_calls(enable=False, **options):
    model, calls = tiny(blocks=6), Counter()
    reference = copy.deepcopy(model)
    if enable:
        model.gradient_checkpointing_enable()
    for index, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *_, index=index: calls.update([index]))
    pipe = fullpipe.Pipeline(model, pp=2, microbatches=4, **options)
    calls.clear()
    torch.testing.assert_close(pipe.train_step(make_batch()), reference_step(reference, make_batch()))
    assert_same_gradients(pipe, reference)
    total = sum(gather(calls), Counter())
    return [total[index] / 4 for index in range(6)]


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_exactly_one_extra_forward(ranks, schedule):
    assert ranks(2).run(forward_calls, schedule=schedule, recompute=True)[0] == [2] * 6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"recompute": 1}, [2, 1, 1, 1, 2, 1]),
        ({"recompute": [3, 0]}, [2, 2, 2, 1, 1, 1]),
        ({"enable": True}, [2] * 6),
        ({"enable": True, "recompute": True}, [2] * 6),
    ],
)
def test_which_blocks(ranks, options, expected):
    assert ranks(2).run(forward_calls, schedule="zb1p", partition=[4, 2], **options)[0] == expected


def blocks_recomputed_in_r(**options):
    """Returns the blocks that each R of this rank ran, and checks that the timeline has those ops."""
    model, seen = tiny(blocks=6), {}
    reference = copy.deepcopy(model)
    for index, block in enumerate(model.model.layers):
        block.register_forward_pre_hook(lambda *_, index=index: seen.setdefault(ACTIVITY.op, []).append(index))
    pipe = fullpipe.Pipeline(model, pp=2, microbatches=4, schedule="1f1b", partition=[3, 3], **options)
    pipe.train_step(make_batch())
    reference_step(reference, make_batch())
    assert_same_gradients(pipe, reference)
    timed = [event.op for event in pipe.timeline().events[pipe.rank] if event.op.kind is Kind.R]
    return [seen[op] for op in timed]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"recompute": True}, [[2]] * 4), ({"recompute": "selective", "memory_limit": 2}, [[2, 1, 0]] * 4)],
)
def test_r_recomputes_the_last_blocks_while_the_gradient_is_on_its_way(ranks, options, expected):
    assert ranks(2).run(blocks_recomputed_in_r, **options) == [expected, []]


@pytest.mark.sweep
def test_it_saves_memory():
    peaks = []
    for recompute in (False, True):
        pipe = fullpipe.Pipeline(tiny(blocks=8), schedule="gpipe", recompute=recompute)
        with LiveBytes() as live:
            pipe.train_step(make_batch(16, 32))
        peaks.append(live.peak)
    assert peaks[1] < peaks[0] / 4


def peak_of(schedule):
    pipe = fullpipe.Pipeline(tiny(blocks=16), pp=2, microbatches=8, schedule=schedule, recompute=True)
    batch = make_batch(16, 64, padded=False)
    pipe.train_step(batch)
    with LiveBytes() as live:
        pipe.train_step(batch)
    return live.peak


@pytest.mark.sweep
def test_auto_holds_about_as_much_as_a_recomputed_1f1b(ranks):
    auto, plain, split = (max(ranks(2).run(peak_of, schedule)) for schedule in ("auto", "1f1b", "zbv"))
    assert auto < 1.15 * plain and 2 * auto < split


def test_a_list_must_fit_the_stages():
    with pytest.raises(fullpipe.FullpipeError, match="does not fit 1 stages"):
        fullpipe.Pipeline(tiny(), schedule="1f1b", recompute=[1, 1])


def dropped_out(**options):
    model = tiny("gpt2", blocks=4, resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5)
    torch.manual_seed(torch.distributed.get_rank())  # the caller's generator must not matter
    pipe = fullpipe.Pipeline(model, pp=world_size(), microbatches=3, **options)
    losses = [pipe.train_step(make_batch()).item() for _ in range(2)]
    grads = gather({name: weight.grad.numpy() for name, weight in pipe.named_parameters()})
    return losses, {name: grad for rank in grads for name, grad in rank.items()}


@pytest.mark.sweep
def test_dropout_depends_on_seed_and_step_but_not_on_the_layout(ranks):
    losses, grads = ranks(1).run(dropped_out)[0]
    assert losses[0] != losses[1]
    assert ranks(1).run(dropped_out, seed=1)[0][0] != losses
    for pp, schedule, recompute in [(1, "gpipe", True), (2, "zbv", False), (2, "zbv", True), (4, "1f1b", True)]:
        other_losses, other_grads = ranks(pp).run(dropped_out, schedule=schedule, recompute=recompute)[0]
        assert other_losses == pytest.approx(losses, rel=1e-6)
        torch.testing.assert_close(other_grads, grads)


@pytest.mark.parametrize("recompute", [False, True])
def test_masks_differ_by_block_and_microbatch_and_replay_exactly(recompute):
    model, masks = tiny("gpt2", blocks=3, resid_pdrop=0.5), []
    for block in model.transformer.h:
        block.mlp.dropout.register_forward_hook(lambda _, args, out: masks.append(tuple((out == 0).flatten().tolist())))
    pipe = fullpipe.Pipeline(model, microbatches=2, recompute=recompute)
    masks.clear()
    pipe.train_step([make_batch(rows=2)] * 2)
    assert list(Counter(masks).values()) == [1 + recompute] * 6
