import copy
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fullpipe
from fullpipe.data.batches import SequenceCosts, iter_batches, partition_by_cost, sample_statistics
from tests.data.tools import prepared
from tests.oracle import assert_same_gradients, reference_step, tiny

ROWS = [{"prompt": "p" * (31 - size), "completion": "c" * size} for size in (30, 29, 28, 27, 4, 3, 2, 1)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("data"), [{"text": "x" * (n + 1)} for n in range(10)], pack=False)[0]


def rows(step):
    return [int(length) - 2 for part in step for length in part["attention_mask"].sum(1)]


def order(corpus, **options):
    return [row for step in iter_batches(corpus, 4, **options) for row in rows(step)]


def test_each_pass_holds_every_sequence_once_in_a_seeded_order(corpus):
    seen = order(corpus, seed=0, stop=20)
    assert sorted(seen[:10]) == sorted(seen[10:]) == order(corpus, seed=None, stop=10) == list(range(10))
    assert seen[:10] != seen[10:] and seen != order(corpus, seed=1, stop=20)


def test_a_far_position_is_reached_at_once(corpus):
    (step,) = islice(iter_batches(corpus, 10, seed=0, start=10**15), 1)
    assert sorted(rows(step)) == list(range(10))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 12), st.integers(0, 30), st.integers(1, 4), st.integers(1, 5))
def test_the_order_does_not_depend_on_the_layout(corpus, size, start, replicas, microbatches):
    options = {"seed": 3, "start": start, "stop": 33, "replicas": replicas, "microbatches": microbatches}
    steps = list(zip(*(iter_batches(corpus, size, replica=index, **options) for index in range(replicas)), strict=True))
    whole = order(corpus, seed=3, stop=33)
    assert [[row for own in step for row in rows(own)] for step in steps] == [
        whole[at : at + size] for at in range(start, 33, size)
    ]
    assert all(len(own) <= microbatches for step in steps for own in step)


def test_each_microbatch_is_padded_to_its_own_longest_row(corpus):
    step = next(iter_batches(corpus, 4, seed=None, microbatches=2))
    assert [part["input_ids"].shape for part in step] == [(2, 3), (2, 5)]
    assert (step[0]["labels"] != -100).tolist() == [[False, True, False], [False, True, True]]


def test_a_packed_row_that_is_trimmed_has_no_padding(tmp_path):
    packed = prepared(tmp_path, [{"text": "abc"}, {"text": "de"}])[0]
    ((whole,),), ((trimmed,),) = (iter_batches(packed, 1, seed=0, stop=1, trim=trim) for trim in (False, True))
    assert whole["input_ids"].shape == (1, 64) and trimmed["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 2]]
    assert all(trimmed[name].equal(whole[name][:, :7]) for name in whole)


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
