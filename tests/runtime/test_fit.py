"""`fit` against the plain loop, with and without post-validation."""

import copy
import math
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fullpipe
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.runtime import update
from tests.oracle import gather, make_batch, reference_step, replica_part, tiny, whole, world_size

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=1e-3, fused=True),
}
NESTEROV = {"nesterov": lambda weights: torch.optim.SGD(weights, lr=0.05, momentum=0.9, nesterov=True, foreach=True)}


def build(model, tp=1, dp=1, **options):
    options = {"schedule": "zb2p", "microbatches": 4} | options
    return fullpipe.Pipeline(copy.deepcopy(model), pp=world_size() // (tp * dp), tp=tp, dp=dp, **options)


def weights_of(pipe):
    return {name: whole(weight).detach().clone() for name, weight in pipe.named_parameters()}


def assert_same_weights(pipe, other):
    torch.testing.assert_close(weights_of(pipe), weights_of(other), rtol=0, atol=0)


def plant_inf(model, batch):
    """The first stage gets an infinite gradient in any micro-batch of this batch's length."""

    def hook(module, args, output):
        if output.shape[1] == batch["input_ids"].shape[1] and output.requires_grad:
            output.register_hook(lambda grad: grad * math.inf)

    model.model.layers[0].input_layernorm.register_forward_hook(hook)


def plain_loop(pipe, batches, optimizer, max_norm, scheduler):
    for batch in batches:
        loss, norm = float(pipe.train_step(batch)), float(pipe.clip_grad_norm_(max_norm))
        if math.isfinite(loss + norm):
            optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        yield loss, norm


def compare(clipped, optimizer, steps=20, inf=False, tied=False, **options):
    """Returns how many speculative steps were committed, and how many updates were applied after waiting."""
    model = tiny(blocks=4, tie_word_embeddings=tied, attention_dropout=0.1)
    data = [make_batch(4, 5 if inf and step == 7 else 6 + step % 3, seed=step) for step in range(steps)]
    if inf:
        plant_inf(model, data[7])
    pipes = [build(model, **options) for _ in range(2)]
    batches = [replica_part(batch, pipes[0]) for batch in data]
    optimizers = [(OPTIMIZERS | NESTEROV)[optimizer](pipe.parameters()) for pipe in pipes]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.95) for one in optimizers]
    max_norm = {"none": 1e3, "all": 0.1, "some": 4.6}[clipped]
    expected = plain_loop(pipes[0], batches, optimizers[0], max_norm, schedulers[0])
    counts, norms = {"commit": 0, "apply": 0}, []
    with pytest.MonkeyPatch.context() as patch:
        for name in counts:
            patch.setattr(update.PendingUpdate, name, counting(getattr(update.PendingUpdate, name), counts))
        records = pipes[1].fit(batches, optimizers[1], max_norm, scheduler=schedulers[1], post_validation=True)
        for step, (record, (loss, norm)) in enumerate(zip(records, expected, strict=True), start=1):
            assert (record.step, record.skipped) == (step, inf and step == 8)
            assert (record.loss, record.grad_norm) == pytest.approx((loss, norm), rel=1e-6, nan_ok=True)
            assert_same_weights(*pipes)  # what the caller sees between two records always stands
            norms.append(norm)
    share = sum(norm > max_norm for norm in norms) / steps
    assert {"none": share <= inf / steps, "all": share == 1, "some": 0 < share < 1}[clipped], norms
    return counts["commit"], counts["apply"]


def counting(method, counts):
    def counted(self):
        counts[method.__name__] += 1
        return method(self)

    return counted


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("clipped", "optimizer", "dtype"),
    [
        ("none", "adamw", None),
        ("some", "adamw", None),
        ("some", "sgd", torch.bfloat16),
        ("all", "sgd", None),
        *(
            pytest.param(clipped, optimizer, dtype, marks=pytest.mark.sweep)
            for clipped in ("none", "some", "all")
            for optimizer in OPTIMIZERS
            for dtype in (torch.float32, torch.bfloat16)
        ),
    ],
)
def test_post_validation_is_bit_equal_to_the_plain_loop(ranks, clipped, optimizer, dtype):
    for stood, applied in ranks(2).run(compare, clipped, optimizer, dtype=dtype):
        assert stood + applied == 20
        assert {"none": stood == 19, "all": stood == 0, "some": 0 < stood < 19}[clipped]


@pytest.mark.sweep
def test_an_inf_on_one_stage_is_skipped_by_all(ranks):
    assert ranks(4).run(compare, "none", "adamw", steps=10, inf=True) == [(8, 2)] * 4


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"dp": 2, "tied": True}, {"tp": 2, "schedule": "zbv", "tied": True}])
def test_post_validation_in_other_layouts(ranks, options):
    assert all(stood and applied > 1 for stood, applied in ranks(4).run(compare, "some", "adamw", 10, **options))


def test_an_optimizer_that_writes_to_the_gradients_is_taken_back_too(ranks):
    ranks(2).run(compare, "some", "nesterov", 10)


def steps_of_the_optimizer(inf, **options):
    """An optimizer that uses collectives hangs unless all ranks call it equally often."""
    model, batches, finite = tiny(blocks=2), [make_batch(4, 5 + step, seed=step) for step in range(3)], []
    if inf:
        plant_inf(model, batches[0])
    pipe = build(model, **options)
    optimizer = OPTIMIZERS["sgd"](pipe.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: finite.append(all(local_tensor(w.grad).isfinite().all() for w in pipe.parameters()))
    )
    list(pipe.fit([replica_part(batch, pipe) for batch in batches], optimizer, 0.01, post_validation=True))
    assert all(finite) and len(set(gather(len(finite)))) == 1, finite


@pytest.mark.parametrize(("inf", "options"), [(True, {}), (True, {"dp": 2}), (False, {"dp": 2}), (True, {"tp": 2})])
def test_all_ranks_step_their_optimizers_alike_and_on_finite_gradients(ranks, inf, options):
    ranks(2).run(steps_of_the_optimizer, inf, **options)


def with_collectives():
    """Only rank 0 counts the norms of the layers that are not split, and theirs alone need clipping."""
    model = tiny(blocks=2)
    for name, weight in model.named_parameters():
        weight.requires_grad_("norm" in name)
    pipes = [build(model, tp=2) for _ in range(2)]
    group = dist.new_group(timeout=timedelta(seconds=20))
    for pipe, validating in zip(pipes, (False, True), strict=True):
        optimizer = OPTIMIZERS["sgd"](pipe.parameters())
        optimizer.register_step_pre_hook(lambda *_: dist.barrier(group))
        list(pipe.fit([make_batch(4)] * 3, optimizer, 1e-3, post_validation=validating))
    assert_same_weights(*pipes)


def test_post_validation_under_tp_with_an_optimizer_that_uses_collectives(ranks):
    ranks(2).run(with_collectives)


def called_off_runs():
    pipe, runs = build(tiny(blocks=4)), []
    run = pipe._engine.run
    pipe._engine.run = lambda *args, **kwargs: runs.append(run(*args, **kwargs)) or runs[-1]
    list(pipe.fit([make_batch(4)] * 12, OPTIMIZERS["sgd"](pipe.parameters()), 0.01, post_validation=True))
    return sum(loss is None for loss in runs)


def test_while_most_steps_are_clipped_it_waits(ranks):
    assert ranks(2).run(called_off_runs) == [2, 2]


def interrupted(folder, schedule, validating):
    """Evaluating and saving between records, stopping, and resuming change nothing."""
    model, batches = tiny(blocks=4, attention_dropout=0.2), [make_batch(4, seed=step) for step in range(6)]
    straight, broken, resumed = pipes = [build(model, schedule=schedule) for _ in range(3)]
    optimizers, stop = [OPTIMIZERS["adamw"](pipe.parameters()) for pipe in pipes], threading.Event()
    options = {"max_grad_norm": 100.0, "post_validation": validating}
    losses = [record.loss for record in straight.fit(batches, optimizers[0], **options)]
    for record in broken.fit(batches, optimizers[1], stop=stop, **options):
        assert record.loss == losses[record.step - 1]
        evaluated = broken.eval_step(batches[0])
        broken.save_checkpoint(folder / str(record.step), optimizers[1])
        if record.step == 2 and broken.rank == 1:
            stop.set()
    assert record.step in (3, 4) and len(set(gather(record.step))) == 1
    resumed.load_checkpoint(folder / str(record.step), optimizers[2])
    assert resumed.eval_step(batches[0]) == evaluated
    resumed.load_checkpoint(folder / "2", optimizers[2])
    assert [record.loss for record in resumed.fit(batches[2:], optimizers[2], **options)] == losses[2:]
    assert_same_weights(resumed, straight)


@pytest.mark.sweep
@pytest.mark.parametrize(("schedule", "validating"), [("zb2p", True), ("zbv", False), ("pipedream-2bw", None)])
def test_evaluating_saving_and_stopping_between_records(ranks, tmp_path, schedule, validating):
    ranks(2).run(interrupted, tmp_path, schedule, validating)


def ends(schedule, validating):
    pipe = build(tiny(blocks=4), dp=2, schedule=schedule)
    optimizer, batch, seen = OPTIMIZERS["sgd"](pipe.parameters()), make_batch(2), []
    tokens = [
        record.tokens for record in pipe.fit([batch] * (1 + 2 * pipe.dp_rank), optimizer, post_validation=validating)
    ]
    with pytest.raises(fullpipe.FullpipeError, match="needs labels"):
        seen.extend(pipe.fit([batch, batch, {"input_ids": batch["input_ids"]}], optimizer, post_validation=validating))
    return tokens, [record.step for record in seen]


@pytest.mark.parametrize(("schedule", "validating"), [("zb2p", True), ("1f1b", False), ("pipedream-2bw", None)])
def test_replicas_go_on_together_and_a_bad_batch_loses_no_step(ranks, schedule, validating):
    assert ranks(4).run(ends, schedule, validating) == [([36, 18, 18], [4, 5])] * 4


def reads_ahead():
    pipe, found = build(tiny(blocks=4), microbatch_shape=(1, 9)), {}
    optimizer = OPTIMIZERS["sgd"](pipe.parameters())
    for choice in (None, "auto"):
        read = []
        batches = (read.append(step) or make_batch(4) for step in range(4))
        with mock.patch("fullpipe.pipeline.step_overlap"):  # so that the overlap pays
            found[choice] = [len(read) for _ in pipe.fit(batches, optimizer, post_validation=choice)]
    return found


def test_batches_are_read_ahead_only_when_asked_for(ranks):
    assert ranks(2).run(reads_ahead) == [{None: [1, 2, 3, 4], "auto": [3, 4, 4, 4]}] * 2


def stale(rows, tied=False, **options):
    """Against one process that takes each gradient at the weights from before the latest update."""
    model = tiny(blocks=4, tie_word_embeddings=tied)
    pipe, older = build(model, schedule="pipedream-2bw", **options), copy.deepcopy(model)
    batches = [make_batch(count, 5 + step, seed=step) for step, count in enumerate(rows)]
    ours, theirs = (OPTIMIZERS["sgd"](one.parameters()) for one in (pipe, model))
    records = pipe.fit([replica_part(batch, pipe) or [] for batch in batches], ours, max_grad_norm=4.0)
    for record, batch in zip(records, batches, strict=True):
        assert record.loss == pytest.approx(float(reference_step(older, batch)), rel=1e-5)
        for weight, old in zip(model.parameters(), older.parameters(), strict=True):
            weight.grad, old.grad = old.grad, None
        older.load_state_dict(model.state_dict())
        assert record.grad_norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 4.0)), 1e-4)
        theirs.step()
        for name, weight in weights_of(pipe).items():
            torch.testing.assert_close(weight, model.get_parameter(name), rtol=1e-4, atol=1e-6)
        # The two versions are the weights before this update and after it.
        store = pipe._local_model.store
        for version, expected in ((store.older, older), (store.newer, model), (store.working, model)):
            for name, value in version.items() if "tp" not in options else ():
                torch.testing.assert_close(value, expected.get_parameter(name), rtol=1e-4, atol=1e-6)
    with pytest.raises(fullpipe.FullpipeError, match=r"use fit\(\)"):
        pipe.train_step(batches[0])


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([4, 8, 2, 1, 5, 4], {}),
        ([4], {}),
        ([8, 3, 8, 8], {"dp": 2, "tied": True}),
        ([4] * 4, {"tp": 2, "recompute": True}),
    ],
)
def test_pipedream_takes_gradients_one_step_stale(ranks, rows, options):
    ranks(4).run(stale, rows, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"recompute": True}, {"compile": "aot_eager"}])
def test_a_backward_that_reads_the_weights_again_gets_those_of_its_forward(ranks, options):
    ranks(2).run(stale, [4] * 4, **options)


def test_pipedream_in_one_process():
    stale([4, 2, 4])


def test_generating_between_steps_of_pipedream_takes_the_newest_weights_without_dropout():
    model, prompt = tiny(blocks=2, attention_dropout=0.5), [5, 9, 3, 7]
    pipe = build(model, schedule="pipedream-2bw")
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.5)
    for _ in pipe.fit([make_batch(4, seed=step) for step in range(4)], optimizer):
        model.eval().load_state_dict(weights_of(pipe))
        tokens = list(prompt)
        for _ in range(8):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert pipe.generate([prompt], 8, stop_tokens=[]) == [tokens[len(prompt) :]]
