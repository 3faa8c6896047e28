import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fullpipe
from fullpipe.data.batches import SequenceCosts, iter_batches, partition_by_cost, sample_statistics
from tests.data.tools import prepared
from tests.oracle import assert_same_gradients, reference_step, tiny

ROWS = [{"prompt": "p" * (31 - size), "completion": "c" * size} for size in (30, 29, 28, 27, 4, 3, 2, 1)]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(0, 100), max_size=30), st.integers(1, 8))
def test_each_row_is_dealt_once_and_the_parts_keep_their_sizes(costs, parts):
    hands = partition_by_cost(costs, parts)
    assert sorted(index for hand in hands for index in hand) == list(range(len(costs)))
    assert [len(hand) for hand in hands] == [len(range(part, len(costs), parts)) for part in range(parts)]


def test_replicas_and_microbatches_get_equal_work_and_the_same_gradient(tmp_path):
    corpus, _ = prepared(tmp_path, ROWS, 32)
    model = tiny(blocks=2, vocab_size=258)
    order = {
        "seed": None,
        "replicas": 2,
        "microbatches": 2,
        "prices": SequenceCosts.from_model(model.config, {n: w.shape for n, w in model.named_parameters()}),
    }
    parts = [part for replica in (0, 1) for part in next(iter_batches(corpus, 8, replica=replica, **order))]
    assert [int((part["labels"] != -100).sum()) for part in parts] == [33] * 4
    reference, pipe = copy.deepcopy(model), fullpipe.Pipeline(model, microbatches=4)
    torch.testing.assert_close(
        pipe.train_step(parts), reference_step(reference, next(iter_batches(corpus, 8, seed=None)))
    )
    assert_same_gradients(pipe, reference)


def test_padded_rows_of_like_length_run_together(tmp_path):
    corpus, _ = prepared(tmp_path, [{"text": "t" * size} for size in (30, 2, 29, 1)], 32, pack=False)
    parts = next(iter_batches(corpus, 4, seed=None, microbatches=2, prices=SequenceCosts(1, 0, 0)))
    assert [part["input_ids"].shape for part in parts] == [(2, 31), (2, 3)]


def test_what_is_typical_of_a_corpus(tmp_path):
    corpus, _ = prepared(
        tmp_path, [{"prompt": "p" * 6, "completion": "c"}, {"prompt": "p" * 14, "completion": "c"}], 32
    )
    assert sample_statistics(corpus) == pytest.approx((4 / 24, (8 * 8 + 16 * 16) / 24))
