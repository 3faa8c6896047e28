from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.data.batches import iter_batches
from tests.data.tools import prepared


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
