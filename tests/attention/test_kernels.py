from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from fullpipe.attention.kernels import Documents, attend, tiles
from fullpipe.models.op_context import OpContext
from fullpipe.profiling.fake import fake_tensor
from fullpipe.profiling.op_counter import OpCounter
from fullpipe.stages.blocks import run_block
from fullpipe.stages.stage import StageSpec
from tests.attention.dense import assert_exact, inputs, with_gradients

PACKED = (5, 9, -2, -3, 13)
KINDS = [{}, {"window": 4}, {"softcap": 1.5}, {"dropout": 0.3}]


@st.composite
def packings(draw):
    rows, length, lengths = draw(st.integers(1, 3)), draw(st.integers(1, 24)), []
    for _ in range(rows):
        ends = sorted(draw(st.sets(st.integers(1, length), max_size=3)) | {length})
        lengths += [(b - a) * draw(st.sampled_from([1, 1, -1])) for a, b in zip([0, *ends], ends, strict=False)]
    return rows, length, tuple(lengths)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    packing=packings(),
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]),
    widths=st.sampled_from([(8, 8), (6, 4), (3, 5)]),
    sinks=st.booleans(),
    window=st.none() | st.integers(1, 12),
    softcap=st.sampled_from([None, 1.5]),
    block=st.sampled_from([1, 5, 128]),
)
def test_results_and_gradients_are_those_of_dense_attention(packing, heads, widths, sinks, window, softcap, block):
    rows, length, lengths = packing
    with patch.object(tiles, "QUERY_BLOCK_SIZE", block):
        assert_exact(inputs(rows, length, *heads, *widths, sinks), lengths, window=window, softcap=softcap)


@pytest.mark.parametrize("options", KINDS[:3], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 5e-2)])
def test_lower_precisions_are_near(options, dtype, tolerance):
    assert_exact(inputs(2, 16, sinks=True, dtype=dtype), PACKED, tolerance=tolerance, **options)


def test_autocast_chooses_the_type_as_it_does_for_sdpa():
    tensors = inputs(2, 16, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = attend(
            **tensors | {"value": tensors["value"].bfloat16()}, documents=Documents.from_lengths(PACKED, "cpu"), scale=1
        )
    out.sum().backward()
    assert (out.dtype, tensors["query"].grad.dtype) == (torch.bfloat16, torch.float32)


def test_dropout_keeps_the_mean_and_its_backward_drops_the_same_pairs():
    def dropped(query, key, value, sinks=None, lengths=(4, -1, 2)):
        torch.manual_seed(0)
        return attend(query, key, value, Documents.from_lengths(lengths, "cpu"), scale=0.4, sinks=sinks, dropout=0.3)

    assert torch.autograd.gradcheck(dropped, tuple(inputs(1, 7, 2, 1, 2, 2, sinks=True).values()))
    query, key, value = inputs(1, 300).values()
    sums = dropped(query, key, torch.ones_like(value), lengths=(300,))
    assert abs(sums.mean() - 1) < 0.02 < sums.std()


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_recomputed_block_gives_the_same_gradients(options):
    tensors, documents = inputs(2, 16, sinks=True), Documents.from_lengths(PACKED, "cpu")

    def block(query):
        return attend(**tensors | {"query": 2 * query}, documents=documents, scale=0.4, **options)

    run = partial(run_block, block, tensors["query"], OpContext(), seed=1, index=0)
    stage = partial(StageSpec, range(1), False, False, torch.device("cpu"))
    kept, again = run(stage()), run(stage(recomputed=frozenset([0])))
    torch.testing.assert_close(with_gradients(again, tensors), with_gradients(kept, tensors), atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, {"window": 4, "softcap": 1.5}], ids=str)
def test_one_compiled_graph_serves_every_packing(options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for lengths in (PACKED, (16, 16), (1,) * 32, (-16, 7, 9)):
        assert_exact(inputs(2, 16, value_width=4, sinks=bool(options)), lengths, compiled, **options)
    assert counter.frame_count == 1


def metered(lengths, **options):
    """The flops and the peak bytes of a forward and a backward."""
    length = sum(map(abs, lengths))
    tensors = [fake_tensor((1, heads, length, 16), torch.float32).requires_grad_() for heads in (2, 1, 1)]
    with OpCounter() as meter:
        out = attend(*tensors, Documents.from_lengths(lengths, "cpu"), scale=1.0, **options)
        torch.autograd.grad(out, tensors, out)
    work, peak = meter.take_work_and_peak()
    return work.flops, peak


@pytest.mark.parametrize("options", [{}, {"window": 200}, {"softcap": 1.5, "dropout": 0.1}], ids=str)
def test_memory_grows_with_the_length_and_not_with_its_square(options):
    assert metered((2048,), **options)[1] < 2.2 * metered((1024,), **options)[1]


def test_other_documents_padding_and_keys_outside_the_window_cost_nothing():
    one, whole = metered((256,))[0], metered((4096,))[0]
    assert metered((256, -512, 256))[0] == 2 * one > 0
    assert metered((4096,), window=128)[0] < whole / 10


@pytest.mark.parametrize(("lengths", "message"), [((16, 15), "do not fit 31"), ((15, 17), "cross the end")])
def test_documents_that_do_not_fit_the_rows_are_an_error(lengths, message):
    with pytest.raises(ValueError, match=message):
        attend(**inputs(2, 16), documents=Documents.from_lengths(lengths, "cpu"), scale=1.0)
