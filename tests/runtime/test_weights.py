"""Tensor, pipeline and data parallelism together give the unsplit model's numbers."""

import copy
import gc
import math
import os
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fullpipe
from fullpipe.distributed import buckets
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.schedule import families as schedules
from tests.live_bytes import LiveBytes
from tests.oracle import (
    assert_matches,
    assert_same_gradients,
    gather,
    make_batch,
    reference_step,
    replica_part,
    tiny,
    whole,
    world_size,
)

both = pytest.mark.parametrize("fsdp", [False, True], ids=["dp", "fsdp"])


def build(model, tp=1, dp=1, **options):
    return fullpipe.Pipeline(model, pp=world_size() // (tp * dp), tp=tp, dp=dp, **options)


def three_clipped_steps(adam=False, **options):
    """SGD shows an error of scale, which Adam would hide. Each step adds up two batches."""
    model = tiny("qwen3", blocks=4, tie_word_embeddings=True)
    reference = copy.deepcopy(model)
    pipe = build(model, microbatches=2, **options)
    optimizers = [
        torch.optim.AdamW(owner.parameters(), eps=1e-4, fused=True)
        if adam
        else torch.optim.SGD(owner.parameters(), 0.5)
        for owner in (pipe, reference)
    ]
    for step in range(3):
        for batch in (make_batch(rows=5, seed=step), make_batch(rows=2, seed=10 + step)):
            torch.testing.assert_close(pipe.train_step(replica_part(batch, pipe)), reference_step(reference, batch))
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert norm > 0.5
        torch.testing.assert_close(pipe.clip_grad_norm_(0.5), norm, rtol=1e-5, atol=0)
        assert_same_gradients(pipe, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step > 0)
    torch.testing.assert_close(pipe.eval_step(replica_part(batch, pipe)), reference(**batch).loss)
    weights = {name: whole(weight).detach() for name, weight in pipe.named_parameters()}
    torch.testing.assert_close(weights, {name: reference.get_parameter(name) for name in weights})
    tied = weights.get("model.embed_tokens.weight")
    assert len(set(gather(None if tied is None else tied.numpy().tobytes())) - {None}) == 1


@pytest.mark.sweep
@both
@pytest.mark.parametrize(
    "schedule", ["zbv", *(pytest.param(n, marks=pytest.mark.sweep) for n in ("1f1b", "interleaved"))]
)
def test_eight_ranks(ranks, schedule, fsdp):
    ranks(8).run(three_clipped_steps, tp=2, dp=2, fsdp=fsdp, schedule=schedule)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, {"tp": 2}),
        (2, {"dp": 2}),
        (3, {"dp": 3, "fsdp": True}),
        (4, {"tp": 2}),
        (4, {"dp": 2, "fsdp": True, "recompute": True}),
        (4, {"tp": 2, "dp": 2}),
        (8, {"tp": 2, "dp": 2, "fsdp": True, "recompute": True}),
    ],
    ids=str,
)
def test_fused_adamw(ranks, size, layout):
    ranks(size).run(three_clipped_steps, adam=True, **layout)


def matches(batches, **options):
    assert_matches(tiny(tie_word_embeddings=True), batches, **options)


@both
@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_every_schedule_with_replicas_of_unequal_size(ranks, schedule, fsdp):
    ragged = [make_batch(rows, length) for rows, length in [(2, 8), (1, 3), (3, 11)]]
    # In the last two steps the second replica's data has ended.
    batches = [make_batch(rows=7), ragged, ragged[:1], make_batch(rows=1)]
    ranks(4).run(matches, batches, dp=2, fsdp=fsdp, schedule=schedule, microbatches=4)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_one_denominator_over_all_replicas(ranks, microbatches):
    batch = make_batch(rows=4, padded=False)
    for row, labelled in enumerate([1, 7, 0, 3]):
        batch["labels"][row, 1 + labelled :] = -100
    ranks(2).run(matches, [batch], dp=2, microbatches=microbatches)


def lora(**options):
    model = add_adapter(tiny(tie_word_embeddings=True), 4, seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.1)
    assert_matches(model, [make_batch()], microbatches=2, schedule="zbv", recompute=True, **options)


@pytest.mark.sweep
@both
def test_lora_with_recomputation_on_eight_ranks(ranks, fsdp):
    ranks(8).run(lora, tp=2, dp=2, fsdp=fsdp)


def bf16_gradients(**options):
    pipe = build(tiny(tie_word_embeddings=True), dp=2, dtype=torch.bfloat16, microbatches=2, **options)
    pipe.train_step(replica_part(make_batch(), pipe))
    assert {local_tensor(weight.grad).dtype for weight in pipe.parameters() if weight.requires_grad} == {torch.float32}
    return {name: whole(weight.grad) for name, weight in pipe.named_parameters() if weight.requires_grad}


def sharding_changes_nothing(**options):
    torch.testing.assert_close(bf16_gradients(fsdp=True, **options), bf16_gradients(**options), rtol=1e-6, atol=1e-8)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"tp": 2}, {"lora_rank": 4}], ids=str)
def test_under_bf16_fsdp_still_sums_in_fp32(ranks, options):
    ranks(4).run(sharding_changes_nothing, **options)


def bytes_between_steps(fsdp):
    with LiveBytes() as live:
        pipe = build(tiny(blocks=4, hidden_size=64, vocab_size=98), dp=2, fsdp=fsdp, schedule="zbv", microbatches=2)
        optimizer = torch.optim.AdamW(pipe.parameters())
        pipe.train_step(replica_part(make_batch(), pipe))
        optimizer.step()
        optimizer.zero_grad()
        pipe.eval_step(replica_part(make_batch(), pipe))
    gc.collect()
    return live.alive(), 3 * sum(weight.numel() * 4 for weight in pipe.parameters())


@pytest.mark.sweep
def test_fsdp_halves_weights_and_optimizer_state(ranks):
    for (plain, expected), (sharded, _) in zip(
        *(ranks(4).run(bytes_between_steps, f) for f in (False, True)), strict=True
    ):
        assert plain == pytest.approx(expected, rel=0.02)
        assert 0.5 * expected <= sharded <= 0.55 * plain


@contextmanager
def counting(name):
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as spy:
        yield spy


def collectives(microbatches, fsdp):
    """The names of the collectives of one step, with the ops between which they start."""
    pipe = build(tiny(blocks=4), dp=2, fsdp=fsdp, schedule="zbv", microbatches=microbatches, partition=[1] * 4)
    with torch.profiler.profile() as profile, mock.patch.object(buckets, "BUCKET_BYTES", 8000):
        pipe.train_step(make_batch(rows=8))
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [event.name for event in events if event.name.startswith(("c10d::all", "c10d::_", "aten::addmm_"))]


@pytest.mark.sweep
@both
def test_collectives_run_once_a_step_and_start_before_it_ends(ranks, fsdp):
    for few, many in zip(ranks(4).run(collectives, 4, fsdp), ranks(4).run(collectives, 8, fsdp), strict=True):
        assert [name for name in few if "c10d" in name] == [name for name in many if "c10d" in name]
        reductions = [index for index, name in enumerate(many) if "reduce" in name][1:]  # the first is on the batch
        assert len(reductions) > 3
        assert "aten::addmm_" in many[reductions[0] :]


def bytes_sent(**options):
    pipe = build(tiny(blocks=8), microbatches=4, **options)
    with counting("isend") as isend:
        pipe.train_step([make_batch(rows=2, length=29, seed=seed, padded=False) for seed in range(4)])
    return sum(call.args[0].nbytes for call in isend.call_args_list)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("chunks", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_boundary_tensor_crosses_the_link_once(ranks, tp, chunks, dtype):
    sent = ranks(2 * tp).run(bytes_sent, tp=tp, schedule="interleaved", chunks=chunks, dtype=dtype)
    each_way = 4 * (2 * 29 * 32 * dtype.itemsize) * (2 * chunks - 1)
    assert (sum(sent[:tp]), sum(sent[tp:])) == (each_way, each_way)


def different_batches():
    pipe = build(tiny(), dp=2)
    with pytest.raises(fullpipe.FullpipeError, match="ranks of one replica were given different batches"):
        pipe.train_step(make_batch(seed=pipe.dp_rank + (dist.get_rank() == 3)))
    assert pipe.train_step([]) == 0
    assert len(set(gather(pipe.train_step(make_batch(seed=pipe.dp_rank)).item()))) == 1


def test_a_fault_in_one_replica_is_raised_on_all(ranks):
    ranks(4).run(different_batches)


def infinite_gradient(fsdp):
    model, armed = tiny(), []

    def plant(module, args, output):
        if armed and output.requires_grad:
            output.register_hook(lambda grad: grad * math.inf)

    model.model.embed_tokens.register_forward_hook(plant)  # the first stage's gradients alone are touched
    pipe = build(model, dp=2, fsdp=fsdp, schedule="1f1b")
    steps = pipe.fit([make_batch()] * 2, torch.optim.AdamW(pipe.parameters(), fused=True), 1.0)
    before = [local_tensor(weight).clone() for weight in pipe.parameters()]
    armed += [True] * (dist.get_rank() == 1)
    assert next(steps).skipped
    torch.testing.assert_close([local_tensor(weight) for weight in pipe.parameters()], before, rtol=0, atol=0)
    armed.clear()
    assert not next(steps).skipped


@both
def test_every_rank_skips_a_step_with_an_inf_on_one(ranks, fsdp):
    ranks(4).run(infinite_gradient, fsdp)


def unseeded(fsdp):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 4))
    model[2].spare, masks = nn.Parameter(torch.ones(3)), []
    model[1].register_forward_hook(lambda _, args, output: masks.append((output == 0).tolist()))
    pipe = build(model, dp=2, fsdp=fsdp, loss_fn=nn.MSELoss(), microbatches=1)
    pipe.train_step((torch.ones(1, 4), torch.ones(1, 4)))
    assert dict(pipe.named_parameters())["2.spare"].grad is None
    return [whole(weight).tolist() for weight in pipe.parameters()], masks


@both
def test_replicas_start_equal_and_draw_their_own_dropout(ranks, fsdp):
    (weights, masks), (other_weights, other_masks) = ranks(2).run(unseeded, fsdp)
    assert weights == other_weights
    assert masks != other_masks


def warnings_with(ranks_a_node):
    node = {"GROUP_RANK": str(dist.get_rank() // ranks_a_node)}
    with mock.patch.dict(os.environ, node), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(tiny(), tp=2)
    return sum("spans nodes" in str(warning.message) for warning in caught)


def test_a_tp_group_across_nodes_is_warned_of_once(ranks):
    assert ranks(4).run(warnings_with, 2) == [0] * 4
    assert ranks(4).run(warnings_with, 3) == [1, 0, 0, 0]
