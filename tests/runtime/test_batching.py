from collections import deque
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import fullpipe
from fullpipe import FullpipeError
from fullpipe.runtime.batching import split_batch, split_groups
from fullpipe.runtime.formats import TokenFormat
from tests.oracle import VOCABULARY, make_batch, tiny

RULES = TokenFormat(VOCABULARY, shifts_labels=True)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 20), st.integers(1, 12))
def test_parts_are_even_and_join_up_to_the_batch(rows, count):
    batch = make_batch(rows)
    parts = split_batch(batch, count, RULES)
    sizes = [len(part["input_ids"]) for part in parts]
    assert len(parts) == min(rows, count)
    assert max(sizes) - min(sizes) <= 1
    assert all(torch.equal(torch.cat([part[key] for part in parts]), value) for key, value in batch.items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": None}, "needs labels"),
        ({"input_ids": torch.zeros(8, 9)}, "integer tensor"),
        ({"input_ids": torch.full((8, 9), 97)}, "holds 97, outside the model's vocabulary of 97"),
        ({"labels": torch.full((8, 9), -1)}, "labels holds -1"),
        ({"labels": torch.zeros(8, 8, dtype=torch.long)}, "unshifted"),
        ({"attention_mask": torch.ones(5, 9)}, "attention_mask has 5 rows"),
        ({"num_items_in_batch": 3}, "leave it out"),
    ],
)
def test_bad_batches(change, cause):
    with pytest.raises(FullpipeError, match=cause):
        split_batch(make_batch() | change, 4, RULES)


def summed(log_probs, rows):
    return -log_probs.sum()


def test_a_column_that_the_model_does_not_take_is_refused_by_name():
    pipe, batch = fullpipe.Pipeline(tiny(blocks=1)), make_batch(rows=2)
    harmless = {"position_ids": torch.arange(9)[None], "token_type_ids": torch.zeros(2, 9), "source": None}
    assert pipe.train_step(batch | harmless) == pipe.train_step(batch)
    for name in ("loss_weights", "source", "input", "hidden_states", "position_embeddings", "self", "kwargs", 3):
        with pytest.raises(FullpipeError, match=f"does not take the batch's column {name}"):
            pipe.train_step(batch | {name: torch.ones(2, 9)})
    assert pipe.train_step(batch | {"source": ["a", "b"], "self": 1}, summed) == pipe.train_step(batch, summed)
    with pytest.raises(FullpipeError, match="attention_mask is a list"):
        pipe.train_step(batch | {"attention_mask": batch["attention_mask"].tolist()})
    mask = batch.pop("attention_mask")
    for name in ("attention_masks", "attn_mask", "position_id"):
        for step in (pipe.log_probs, partial(pipe.train_step, objective=summed)):
            with pytest.raises(FullpipeError, match=f"has a column {name} but no"):
                step(batch | {name: mask})
    assert pipe.train_step(batch | {"action_mask": mask, "ref_attention_mask": mask}, summed).isfinite()


def test_a_column_of_any_sequence_type_is_split_by_rows():
    batch = make_batch(4) | {"a": deque(range(4)), "b": range(4), "c": np.arange(4), "d": "text"}
    second = split_groups(batch, 2, 1)[1]
    assert [list(second[key]) for key in "abc"] == [[2, 3]] * 3 and second["d"] == "text"


def columns_differ():
    pipe, batch, rank = fullpipe.Pipeline(tiny(blocks=2), pp=2), make_batch(2), dist.get_rank()
    for column in (
        lambda n: [0.5, n],
        lambda n: np.array([0.5, n]),
        lambda n: np.array([{"a": n}, None]),
        lambda n: [[1], [n, "x"]],
        lambda n: ["a", str(n)],
        lambda n: n,
        lambda n: {"deep": {"x", n}},
        lambda n: [SimpleNamespace(value=torch.tensor(n)), Fraction(1, 2)],
    ):
        assert pipe.eval_step(batch | {"advantages": column(0)}, summed).isfinite()
        with pytest.raises(FullpipeError, match="were given different batches"):
            pipe.train_step(batch | {"advantages": column(rank)}, summed)
    with pytest.raises(FullpipeError, match="column source"):
        pipe.train_step(batch | ({"source": ["a", "b"]} if rank else {}))


def test_a_column_of_any_type_that_differs_between_ranks_is_refused(ranks):
    ranks(2).run(columns_differ)
