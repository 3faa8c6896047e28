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


def test_evaluate_weights_each_batch_by_its_labels():
    pipe, batch = Pipeline(tiny(blocks=2), microbatches=2), make_batch()
    parts = [{key: value[rows] for key, value in batch.items()} for rows in (slice(1), slice(1, None))]
    means = pipe.evaluate([*parts, []])
    assert means == pytest.approx(pipe.evaluate([batch]), rel=1e-5)
    assert means["loss"] == pytest.approx(float(pipe.eval_step(batch)), rel=1e-5)
    assert means["perplexity"] == math.exp(means["loss"]) and 0 <= means["token_accuracy"] <= 1
    assert math.isnan(pipe.evaluate([])["loss"])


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
