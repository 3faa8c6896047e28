from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.attention.boundaries import DocumentFinder
from fullpipe.features.prefixes.choice import estimate_effort
from fullpipe.features.prefixes.cost import TokenCosts
from fullpipe.features.prefixes.slicer import Slicer
from fullpipe.features.prefixes.units import CuttingMethod
from fullpipe.models.meta_model import MetaModel
from tests.oracle import tiny

EFFORT = TokenCosts(100, 10, ((None, 1), (50, 2)))


def packed(sizes):
    positions = torch.cat([torch.arange(size) for size in sizes])[None]
    ids = torch.arange(positions.numel())[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.integers(2, 9), st.booleans())
def test_each_label_is_scored_once_after_the_token_before_it(sizes, count, recurrent):
    batch = packed(sizes)
    pieces = Slicer(count, EFFORT, DocumentFinder(True), CuttingMethod(recurrent))(batch)
    pairs = []
    for inputs, weight, lengths, *_ in pieces:
        assert sum(map(abs, lengths)) == inputs["input_ids"].numel()
        assert recurrent or inputs["position_ids"].max() == max(sizes) - 1
        targets = inputs["shift_labels"] if recurrent else inputs["labels"][:, 1:]
        own = [pair for pair in zip(inputs["input_ids"][0].tolist(), targets[0].tolist(), strict=False) if pair[1] >= 0]
        assert len(own) == max(weight, 1)
        pairs += own[:weight]
    assert len(pieces) == count
    assert pairs == [(label - 1, label) for label in batch["labels"][0].tolist() if label >= 0]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(200, 3000), min_size=1, max_size=4), st.integers(2, 8))
def test_slices_cost_the_same_to_within_two_tokens(sizes, count):
    slicer = Slicer(count, EFFORT, DocumentFinder(True), CuttingMethod())
    work = [100 + 10 * (seen < size) + seen + 2 * min(seen, 50) for size in sizes for seen in range(1, size + 1)]
    spans = [piece.inputs["input_ids"][0, :-1] for piece in slicer(packed(sizes))]
    costs = [sum(work[span[0] : span[-1] + 1]) for span in spans]
    assert max(costs) - min(costs) <= 2 * max(work)


def test_later_slices_of_a_document_are_shorter_with_more_b_and_less_w():
    tokens, skew = EFFORT.slice_shares(4096, 4096, 4)
    assert all(before > after for before, after in pairwise(tokens))
    assert all(before[1] < after[1] and before[2] > after[2] for before, after in pairwise(skew))
    assert np.mean(skew, 0) == pytest.approx([1, 1, 1])
    assert EFFORT.slice_shares(4096, 64, 4).tokens == pytest.approx([0.25] * 4)


def test_the_effort_counts_each_layers_own_window():
    effort = estimate_effort(MetaModel(tiny("gemma2", 4, sliding_window=7), None))
    assert dict(effort.pairs) == {7: 2 * 5 * 2 * 4 * 8, None: 2 * 5 * 2 * 4 * 8}
