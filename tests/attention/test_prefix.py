"""Attention slice by slice equals dense attention on the whole row."""

from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.attention.kernels import tiles
from tests.attention.dense import assert_slices_exact, in_slices, inputs
from tests.live_bytes import LiveBytes


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.none() | st.integers(1, 20), st.sampled_from([None, None, 1.5]), st.booleans())
def test_any_documents_cuts_and_window(data, window, softcap, sinks):
    sizes = data.draw(st.lists(st.integers(2, 25), min_size=1, max_size=3))
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, sum(sizes) - 1), min_size=1, max_size=5))), sum(sizes)]
    tensors = inputs(1, sum(sizes), value_width=4, sinks=sinks)
    with mock.patch.object(tiles, "QUERY_BLOCK_SIZE", 4):
        assert_slices_exact(tensors, sizes, cuts, window=window, softcap=softcap)


def test_the_last_slice_makes_no_mask_and_no_copy_of_the_earlier_keys():
    tensors = inputs(1, 2048, heads=2, dtype=torch.float32)
    slices = in_slices(tensors, [2048], range(0, 2049, 128))
    held = [next(slices) for _ in range(15)]
    with LiveBytes() as live:
        held.append(next(slices))
    assert live.peak < tensors["key"].nbytes / 2
