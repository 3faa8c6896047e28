"""The members of `Pipeline` from which the commands, like a user's own loop, are built."""

import math

import pytest
import torch

from fullpipe import Pipeline
from tests.oracle import make_batch, tiny


def test_a_dry_run_changes_nothing_that_a_later_step_depends_on():
    def records(dry_run):
        pipe = Pipeline(tiny(blocks=2, attention_dropout=0.5).train(), microbatches=2)
        first = [pipe.dry_run(make_batch())] if dry_run else []
        steps = pipe.fit([make_batch()] * 2, torch.optim.SGD(pipe.parameters(), lr=0.1))
        return [(record.step, record.loss, record.grad_norm) for record in (*first, *steps)]

    plain = records(dry_run=False)
    assert records(dry_run=True) == [plain[0], *plain]


def test_a_dry_run_that_is_not_finite_or_has_no_rows_changes_nothing_either():
    pipe = Pipeline(tiny(blocks=2), microbatches=2)
    before = pipe.dry_run(make_batch())
    assert pipe.dry_run(make_batch(), lambda log_probs, rows: log_probs.sum() * math.inf).skipped
    assert pipe.dry_run([]).labelled_tokens == 0
    after = pipe.dry_run(make_batch())
    assert (after.step, after.loss, after.grad_norm) == (before.step, before.loss, before.grad_norm)


def test_evaluate_weights_each_batch_by_its_labels():
    pipe, batch = Pipeline(tiny(blocks=2), microbatches=2), make_batch()
    parts = [{key: value[rows] for key, value in batch.items()} for rows in (slice(1), slice(1, None))]
    means = pipe.evaluate([*parts, []])
    assert means == pytest.approx(pipe.evaluate([batch]), rel=1e-5)
    assert means["loss"] == pytest.approx(float(pipe.eval_step(batch)), rel=1e-5)
    assert means["perplexity"] == math.exp(means["loss"]) and 0 <= means["token_accuracy"] <= 1
    assert math.isnan(pipe.evaluate([])["loss"])


def evaluates_like_the_unsplit_model(**layout):
    model, batch = tiny(blocks=2).eval(), make_batch(rows=7)
    output, labels = model(**batch), batch["labels"][:, 1:]
    accuracy = (output.logits[:, :-1].argmax(-1) == labels)[labels != -100].float().mean()
    pipe = Pipeline(model, microbatches=2, **layout)
    # The second replica has fewer rows in the first step, and none in the last.
    steps = [[slice(3), slice(3, 4)], [slice(4, 7), None]] if pipe.dp_size > 1 else [[slice(4)], [slice(4, 7)]]
    parts = [step[pipe.dp_rank] for step in steps]
    means = pipe.evaluate({key: value[rows] for key, value in batch.items()} if rows else [] for rows in parts)
    assert means["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert means["token_accuracy"] == pytest.approx(accuracy.item(), abs=1e-6)


@pytest.mark.parametrize("layout", [{"dp": 2}, {"tp": 2}, {"pp": 2, "slices": 2}], ids=str)
def test_evaluate_does_not_depend_on_the_layout(ranks, layout):
    ranks(2).run(evaluates_like_the_unsplit_model, **layout)


def test_evaluate_weights_a_classifiers_batches_by_their_rows():
    pipe = Pipeline(tiny(blocks=2, pad_token_id=0).config, num_labels=2, microbatches=2)
    batch = make_batch(rows=5, padded=False) | {"labels": torch.tensor([0, 1, 1, 0, 1])}
    parts = [{key: value[rows] for key, value in batch.items()} for rows in (slice(1), slice(1, None))]
    assert pipe.evaluate(parts)["loss"] == pytest.approx(float(pipe.eval_step(batch)), rel=1e-5)


def shards_lie_at_their_offsets(**layout):
    weights = tiny(blocks=2).state_dict()
    pipe = Pipeline(tiny(blocks=2), **layout)
    assert pipe.pipeline_config.schedule.partition == tuple(pipe.partition)
    for name, shard in pipe.local_shards().items():
        box = tuple(slice(start, start + size) for start, size in zip(shard.offsets, shard.tensor.shape, strict=True))
        assert torch.equal(shard.tensor, weights[name][box])
        assert shard.shape == tuple(pipe.model_info.shapes[name]) == weights[name].shape
    assert pipe.local_shards(saved=True).keys() == pipe.local_shards().keys()
    return pipe.all_gather_object(pipe.rank)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2, "fsdp": True}, {"pp": 2, "vocab_parallel": True}], ids=str)
def test_local_shards_say_where_they_lie(ranks, layout):
    assert ranks(2).run(shards_lie_at_their_offsets, **layout) == [[0, 1]] * 2
