"""Sequence classifiers: their own loss, their scores, and what is saved of them."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import fullpipe
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.training import objectives
from tests.oracle import assert_same_gradients, make_batch, replica_part, tiny, world_size

LABELS = {
    "classes": (3, torch.tensor([0, 2, -100, 1, 1, 0, 2])),
    "regression": (1, torch.linspace(-1, 1, 7)),
    "several labels": (2, torch.arange(14).view(7, 2).remainder(3).clamp(max=1).float()),
}


def classifier(labels, kind="llama", **fields):
    config = tiny(kind, 3, num_labels=labels, **{"pad_token_id": 0} | fields).config
    return AutoModelForSequenceClassification.from_config(config)


def rows_of(count):
    batch = make_batch(count)
    return {"input_ids": batch["input_ids"] * batch["attention_mask"], "attention_mask": batch["attention_mask"]}


def own_loss(problem, tp=1, dp=1, **options):
    (count, labels), rows = LABELS[problem], rows_of(7)
    reference = copy.deepcopy(model := classifier(count))
    (wanted := reference(**rows, labels=labels)).loss.backward()
    pipe = fullpipe.Pipeline(model, world_size() // tp // dp, tp, dp, microbatches=3, **options)
    torch.testing.assert_close(pipe.train_step(replica_part(rows | {"labels": labels}, pipe)), wanted.loss.detach())
    assert_same_gradients(pipe, reference)
    torch.testing.assert_close(pipe.scores(rows), wanted.logits.detach())


@pytest.mark.parametrize(
    ("problem", "options"),
    [("classes", {"dp": 2, "fsdp": True}), ("regression", {"tp": 2}), ("several labels", {"microbatch_shape": (3, 9)})],
)
def test_the_models_own_loss_and_scores(ranks, problem, options):
    ranks(4).run(own_loss, problem, **options)


def rewards(schedule):
    reference, rows = copy.deepcopy(model := classifier(1)), rows_of(10)
    share = {"share": torch.tensor(0.2)}
    (wanted := objectives.reward(reference(**rows).logits, share)[0]).backward()
    pipe = fullpipe.Pipeline(model, pp=2, dp=2, schedule=schedule, microbatches=3)
    own = {key: value[2:] if pipe.dp_rank else value[:2] for key, value in rows.items()}
    torch.testing.assert_close(pipe.train_step(own | share, objectives.reward, group_size=2), wanted.detach())
    assert_same_gradients(pipe, reference)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_a_reward_model_on_unequal_replicas(ranks, schedule):
    ranks(4).run(rewards, schedule)


def trains_and_saves(folder, lora_rank):
    pipe, rows = fullpipe.Pipeline(folder / "base", pp=2, num_labels=2, lora_rank=lora_rank), rows_of(4)
    pipe.config.pad_token_id, optimizer = 0, torch.optim.SGD(pipe.parameters(), lr=0.01)
    losses = [one.loss for one in pipe.fit([rows | {"labels": torch.tensor([0, 1, 1, 0])}] * 3, optimizer)]
    pipe.save_pretrained(folder / "saved")
    pipe.save_checkpoint(folder / "checkpoint", optimizer)
    again = fullpipe.Pipeline(folder / "saved", pp=2)
    torch.testing.assert_close(again.scores(rows), pipe.scores(rows))
    assert losses[-1] < losses[0]
    return pipe.scores(rows).tolist()


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "lora_rank"), [("llama", None), ("llama", 2), ("gpt2", None)])
def test_a_language_model_gets_a_new_head_and_opens_in_plain_transformers(ranks, tmp_path, kind, lora_rank):
    tiny(kind, 3).save_pretrained(tmp_path / "base")
    scores = torch.tensor(ranks(2).run(trains_and_saves, tmp_path, lora_rank)[0])
    export(tmp_path / "checkpoint", tmp_path / "exported", merge=bool(lora_rank))
    export(tmp_path / "saved", tmp_path / "again", merge=bool(lora_rank))
    for name in ["exported", "again"] + ["saved"] * (not lora_rank):
        model, loading = AutoModelForSequenceClassification.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not loading["missing_keys"] and not loading["unexpected_keys"]
        torch.testing.assert_close(model(**rows_of(4)).logits, scores)
    assert model.config.problem_type == (None if lora_rank else "single_label_classification")
    if lora_rank:
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "saved", pad_token_id=0)
        torch.testing.assert_close(model(**rows_of(4)).logits, scores)


@pytest.mark.parametrize(
    ("fields", "labels", "message"),
    [
        ({}, torch.zeros(4, 9, dtype=torch.long), "one entry a row"),
        ({}, torch.tensor([0, 1, 2, 3]), "classes are 0 to 2"),
        ({"problem_type": "single_label_classification"}, torch.ones(4, 3), "one entry a row: a class"),
        ({"pad_token_id": None}, torch.zeros(4, dtype=torch.long), "pad_token_id"),
    ],
)
def test_a_batch_that_does_not_suit_is_refused(fields, labels, message):
    with pytest.raises(fullpipe.FullpipeError, match=message):
        fullpipe.Pipeline(classifier(3, **fields)).train_step(rows_of(4) | {"labels": labels})


def test_num_labels_is_not_ignored():
    for model, message in ((tiny(), "cannot give a new head to a model object"), (classifier(3), "has 3 label")):
        with pytest.raises(fullpipe.FullpipeError, match=message):
            fullpipe.Pipeline(model, num_labels=2)
