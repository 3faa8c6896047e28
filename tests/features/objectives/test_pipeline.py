"""An objective's loss and raw gradients are the unsplit model's."""

import copy
from functools import partial
from unittest import mock

import peft
import pytest
import torch

import fullpipe
from fullpipe.head import chunks
from fullpipe.models.tiny import build_tiny_copy
from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.training import objectives
from tests.architectures import default_config
from tests.live_bytes import LiveBytes
from tests.oracle import (
    VOCABULARY,
    assert_same_gradients,
    make_batch,
    make_packed_batch,
    objective_step,
    reference_log_probs,
    tiny,
    world_size,
)

ROWS = 10


def weighted(log_probs, rows):
    loss = -(log_probs * rows["weights"]).sum() * rows["share"]
    return loss, {"letters": sum(map(len, rows["notes"]))}


OBJECTIVES = {"dpo": partial(objectives.dpo, 0.3), "kto": partial(objectives.kto, 0.3), "weighted": weighted}


def with_columns(batch):
    """The last pair has no label at all."""
    generator = torch.Generator().manual_seed(1)
    batch["labels"][-2:] = -100
    return batch | {
        "reference": torch.randn(ROWS, generator=generator) - 30,
        "label": torch.arange(ROWS) % 3 == 0,
        "weights": torch.rand(batch["labels"].shape, generator=generator),
        "notes": ["x" * row for row in range(ROWS)],
        "kl": torch.tensor(0.2),
        "share": torch.tensor(2 / ROWS),
    }


def own_rows(batch, pipe):
    """Of two replicas, the first has one pair and the second four."""
    own = slice(None) if pipe.dp_size == 1 else [slice(2), slice(2, None)][pipe.dp_rank]
    return {key: value[own] if getattr(value, "ndim", 1) else value for key, value in batch.items()}


def matches(name, tp=1, dp=1, **options):
    model = tiny("gemma2", 3, sliding_window=5, final_logit_softcapping=2.0)
    reference, objective = copy.deepcopy(model), OBJECTIVES[name]
    pipe = fullpipe.Pipeline(model, world_size() // tp // dp, tp, dp, microbatches=3, **options)
    for batch in map(with_columns, (make_batch(ROWS, 16), make_packed_batch(ROWS)[0])):
        for weight in (*pipe.parameters(), *reference.parameters()):
            weight.grad = None
        wanted = reference_log_probs(reference, batch)
        loss, metrics = objective(wanted, batch)
        loss.backward()
        with mock.patch.object(chunks, "_SMALL", 7 * VOCABULARY):
            for step in (pipe.train_step, pipe.eval_step):
                torch.testing.assert_close(step(own_rows(batch, pipe), objective, group_size=2), loss.detach())
                assert pipe.metrics == pytest.approx(
                    {key: float(torch.as_tensor(v).detach()) for key, v in metrics.items()}, rel=1e-4
                )
            torch.testing.assert_close(pipe.log_probs(own_rows(batch, pipe)), own_rows({"": wanted}, pipe)[""].detach())
        assert_same_gradients(pipe, reference)


@pytest.mark.every_case
@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_on_unequal_replicas(ranks, name, schedule):
    ranks(4).run(matches, name, dp=2, schedule=schedule)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2},
        {"dp": 2, "fsdp": True},
        {"tp": 2, "vocab_parallel": True},
        {"slices": 3, "recompute": True},
        {"slices": 3, "vocab_parallel": True, "dp": 2, "fsdp": True},
    ],
    ids=str,
)
def test_with_other_features(ranks, options):
    ranks(4).run(matches, "dpo", **options)


def fits(schedule):
    model, batch = tiny(), with_columns(make_batch(ROWS))
    wanted, metrics = OBJECTIVES["dpo"](reference_log_probs(model, batch).detach(), batch)
    pipe = fullpipe.Pipeline(model, pp=2, schedule=schedule, microbatches=2)
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.01)
    records = list(pipe.fit([batch] * 3, optimizer, post_validation=True, objective=OBJECTIVES["dpo"], group_size=2))
    assert records[0].loss == pytest.approx(float(wanted), rel=1e-5)
    assert records[0].metrics == pytest.approx({key: float(value) for key, value in metrics.items()}, rel=1e-4)
    assert records[2].metrics["margin"] > records[0].metrics["margin"]


@pytest.mark.parametrize("schedule", ["zbv", PIPEDREAM_2BW])
def test_metrics_reach_the_records(ranks, schedule):
    ranks(2).run(fits, schedule)


def test_a_balance_loss_is_added_to_the_objective():
    model = tiny("mixtral", 2, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    reference, batch = copy.deepcopy(model), make_batch(2, padded=False)
    (wanted := reference(**batch).loss).backward()
    pipe = fullpipe.Pipeline(model, microbatches=1)
    torch.testing.assert_close(pipe.train_step(batch, lambda values, rows: -values.sum() / 16), wanted.detach())
    assert_same_gradients(pipe, reference)


def test_a_hybrid_in_slices():
    def objective(log_probs, rows):
        return log_probs.sum(1).square().sum() / 1000

    reference, batch = copy.deepcopy(model := build_tiny_copy(default_config("qwen3_5_text"), 4)), make_batch(2, 16)
    pipe = fullpipe.Pipeline(model, slices=3, microbatches=1)
    torch.testing.assert_close(pipe.train_step(batch, objective), objective_step(reference, batch, objective))
    assert_same_gradients(pipe, reference)


def test_a_model_whose_loss_does_not_shift_labels_has_the_same_log_probabilities():
    model, batch = build_tiny_copy(default_config("bart"), 2), make_batch(3)
    torch.testing.assert_close(fullpipe.Pipeline(model).log_probs(batch), reference_log_probs(model, batch).detach())


def test_an_objective_may_change_its_rows_and_a_result_without_a_gradient_is_refused():
    def doubling(log_probs, rows):
        return (log_probs * rows["weights"].mul_(2)).sum() + log_probs[log_probs < 0].max()

    pipe, batch = fullpipe.Pipeline(model := tiny(), microbatches=1), make_batch(2) | {"weights": torch.ones(2, 9)}
    loss = pipe.train_step(batch, doubling)
    torch.testing.assert_close(loss, doubling(reference_log_probs(model, batch).detach(), batch))
    with pytest.raises(fullpipe.FullpipeError, match="no gradient"):
        pipe.train_step(batch, lambda values, rows: values.detach().sum())
    assert pipe.train_step(batch, lambda values, rows: torch.zeros(())) == 0  # a batch with nothing to learn from


@pytest.mark.parametrize("more", [{"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}, {"bias": "all"}])
def test_an_adapter_that_changes_more_cannot_be_turned_off(more):
    model = peft.get_peft_model(tiny(attention_bias=True), peft.LoraConfig(r=2, target_modules=["q_proj"], **more))
    with pytest.raises(fullpipe.FullpipeError, match="cannot give the base model"):
        fullpipe.Pipeline(model, inference=True).log_probs(make_batch(), adapter=False)


def without_adapter(**options):
    base, batch = tiny(), make_batch()
    wanted = reference_log_probs(base, batch).detach()
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "o_proj", "lm_head"])
    adapted = reference_log_probs(model := peft.get_peft_model(base, config), batch).detach()
    pipe = fullpipe.Pipeline(model, **options)
    trained = [weight.requires_grad for weight in pipe.parameters()]
    torch.testing.assert_close(pipe.log_probs(batch, adapter=False), wanted)
    torch.testing.assert_close(pipe.log_probs([batch, batch]), [adapted, adapted])
    assert not torch.allclose(adapted, wanted) and trained == [weight.requires_grad for weight in pipe.parameters()]


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"pp": 2}, {"pp": 2, "vocab_parallel": True}, {"tp": 2}], ids=str)
def test_with_the_adapter_off_it_is_the_base_model(ranks, options):
    ranks(2).run(without_adapter, **options)


def refusals():
    pipe, batch, found = fullpipe.Pipeline(tiny(), pp=2), make_batch(6), []
    for attempt in (
        lambda: pipe.train_step(batch, lambda values, rows: values.sum(1), group_size=2),
        lambda: pipe.train_step(batch, lambda values, rows: values.sum().item()),
        lambda: pipe.train_step(batch | {"w": torch.ones(6, requires_grad=True)}, lambda values, rows: values.sum()),
        lambda: pipe.train_step(batch, lambda values, rows: (values.sum(), {"each": values})),
        lambda: pipe.train_step(batch, lambda values, rows: rows["reference"].sum()),
        lambda: pipe.train_step(batch, lambda values, rows: values.sum(), group_size=4),
        lambda: pipe.train_step(batch | {"reference": torch.ones(3)}, lambda values, rows: values.sum()),
        lambda: pipe.train_step(batch, group_size=2),
        lambda: pipe.train_step(batch, "dpo"),
        lambda: pipe.log_probs(batch, adapter=False),
        lambda: pipe.scores(batch),
    ):
        with pytest.raises(fullpipe.FullpipeError) as caught:
            attempt()
        found.append(str(caught.value))
    assert all(weight.grad is None for weight in pipe.parameters()) and pipe.train_step(batch).isfinite()
    return found


def test_bad_input_is_refused_on_every_rank_and_leaves_no_gradient(ranks):
    first, second = ranks(2).run(refusals)
    wanted = ["shape (2,), not a float", "returned the float", "w requires a gradient", "metric 'each'", "KeyError"]
    wanted += ["does not divide the batch's 6 rows", "reference has 3 rows", "pass objective=", "cannot be called"]
    assert first == second
    for message, words in zip(first, [*wanted, "needs a model with an adapter", "only a classifier"], strict=True):
        assert words in message


@pytest.mark.sweep
def test_a_dpo_step_takes_the_memory_of_a_plain_one():
    batch = make_batch(2, 256, padded=False, vocabulary=1 << 17)
    pipe = fullpipe.Pipeline(tiny(blocks=1, vocab_size=1 << 17), microbatches=1, schedule="zb1p")
    columns, peaks = {"reference": torch.zeros(2), "share": torch.tensor(1.0)}, []
    for arguments in ([batch], [batch], [batch | columns, OBJECTIVES["dpo"], 2]):
        with LiveBytes() as live:
            pipe.train_step(*arguments)
        peaks.append(live.peak)
    assert peaks[2] <= 1.15 * peaks[1] < 0.25 * 4 * batch["input_ids"].numel() * (1 << 17)


def test_several_samples_of_a_prompt_differ_and_the_first_is_the_usual_one():
    pipe, prompts = fullpipe.Pipeline(tiny()), [[5, 6, 7], [8, 9]]
    sample = partial(pipe.generate, max_new_tokens=6, temperature=1.0, seed=0, stop_tokens=[])
    answers = sample(prompts, n=3)
    assert len(set(map(tuple, answers))) == 6 and answers[::3] == sample(prompts)
    assert answers[3:] == sample(prompts[1:], n=3)
    with pytest.raises(fullpipe.FullpipeError, match="greedy answers would all be the same"):
        pipe.generate(prompts, n=2)
