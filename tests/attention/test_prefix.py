"""Attention slice by slice equals dense attention on the whole row."""

from itertools import accumulate, pairwise
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.attention.kernels import Documents, KVChunk, PrefixAttention, attend, tiles
from tests.attention.dense import dense, inputs
from tests.live_bytes import LiveBytes


def in_slices(tensors, sizes, cuts, **options):
    """Each slice's result, for one row."""
    documents, before = [range(*pair) for pair in pairwise(accumulate(sizes, initial=0))], []
    for start, stop in pairwise(cuts):
        own = [range(max(one.start, start), min(one.stop, stop)) for one in documents]

        def earlier(key, value, columns=range(start, stop)):
            before.append(KVChunk(columns, key.detach(), value.detach()))
            return PrefixAttention(before[:-1], before[-1], [one for one in documents if columns.start in one])

        parts = {name: t if name == "sinks" else t[:, :, start:stop] for name, t in tensors.items()}
        yield attend(
            **parts,
            documents=Documents.from_lengths(tuple(map(len, own)), "cpu"),
            scale=0.4,
            extend_prefix=earlier,
            **options,
        )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.none() | st.integers(1, 20), st.sampled_from([None, None, 1.5]), st.booleans())
def test_any_documents_cuts_and_window(data, window, softcap, sinks):
    sizes = data.draw(st.lists(st.integers(2, 25), min_size=1, max_size=3))
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, sum(sizes) - 1), min_size=1, max_size=5))), sum(sizes)]
    tensors = inputs(1, sum(sizes), value_width=4, sinks=sinks)
    wanted = dense(**tensors, lengths=sizes, scale=0.4, window=window, softcap=softcap)
    upstream = torch.randn(wanted.shape, dtype=wanted.dtype, generator=torch.Generator().manual_seed(0))
    grads = torch.autograd.grad(wanted, list(tensors.values()), upstream)
    with mock.patch.object(tiles, "QUERY_BLOCK_SIZE", 4):
        outs = list(in_slices(tensors, sizes, cuts, window=window, softcap=softcap))
        for out, (start, stop) in reversed(list(zip(outs, pairwise(cuts), strict=True))):
            out.backward(upstream[:, start:stop])
    torch.testing.assert_close([torch.cat(outs, 1), *(t.grad for t in tensors.values())], [wanted, *grads])


def test_the_last_slice_makes_no_mask_and_no_copy_of_the_earlier_keys():
    tensors = inputs(1, 2048, heads=2, dtype=torch.float32)
    slices = in_slices(tensors, [2048], range(0, 2049, 128))
    held = [next(slices) for _ in range(15)]
    with LiveBytes() as live:
        held.append(next(slices))
    assert live.peak < tensors["key"].nbytes / 2
