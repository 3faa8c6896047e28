"""What can be shown of the CUDA kernels without a GPU."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from fullpipe.attention.kernels import Documents, flex, selection, tiles
from fullpipe.attention.kernels.arguments import AttentionParams
from fullpipe.attention.kernels.flash import Flash4, TorchFlash
from fullpipe.attention.kernels.fused import CpuFlash, MemoryEfficient
from fullpipe.stages.global_state import without_cudnn
from tests.attention import stand_ins
from tests.attention.dense import assert_exact, assert_slices_exact, dense, inputs

PACKED = (5, 9, -2, -3, 13)


def meta_inputs(dtype):
    return [torch.empty(2, 16, heads, 8, dtype=dtype, device="meta") for heads in (6, 2, 2)]


@pytest.mark.parametrize("lengths", [PACKED, (16, 16)])
def test_torch_accepts_the_arguments_of_the_flash_kernel(lengths):
    tensors, layout = (
        meta_inputs(torch.bfloat16),
        (Documents.from_lengths(lengths, "meta"), AttentionParams(1.0, 4, None, 0.1)),
    )
    out, lse, state = TorchFlash().forward(tensors, *layout)
    assert (out.shape, lse.shape, state.shape, state.dtype) == ((2, 16, 6, 8), (2, 16, 6), (2,), torch.uint64)
    grads = TorchFlash().backward((out, *tensors, out, lse), *layout, state)
    assert [t.shape for t in grads] == [t.shape for t in tensors]


def test_torch_accepts_the_arguments_of_the_memory_efficient_kernel():
    tensors, kernel, params = meta_inputs(torch.float32), MemoryEfficient(), AttentionParams(1.0, None, None, 0.0)
    out, lse = kernel.forward_tile(*tensors, params, True)
    assert (out.shape, lse.shape) == ((2, 16, 6, 8), (2, 16, 6))
    grads = kernel.backward_tile((out, *tensors, out, lse), params, True)
    assert [t.shape for t in grads] == [t.shape for t in tensors]


def test_dropouts_seed_follows_the_devices_generator(monkeypatch):
    def seeds(initial):
        offsets = [0]
        generator = SimpleNamespace(
            initial_seed=lambda: initial, get_offset=lambda: offsets[-1], set_offset=offsets.append
        )
        monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
        return [int(tiles.draw_seed(torch.device("cuda", 0))) for _ in range(2)]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 4


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(-300, 500).filter(bool), min_size=1, max_size=4), st.none() | st.integers(1, 400))
def test_flex_visits_just_the_blocks_with_a_pair_and_masks_all_but_the_full_ones(sizes, window):
    length = sum(map(abs, sizes))
    mask = flex.block_mask(*flex.visible_keys(Documents.from_lengths(tuple(sizes), "cpu"), length, window), length)
    flat, tokens = torch.zeros(1, 1, length, 1), torch.arange(length)
    seen = dense(flat, flat, torch.eye(length)[None, None], sizes, 1.0, window)[0, :, 0] > 0
    assert torch.equal(mask.mask_mod(0, 0, tokens[:, None], tokens), seen)
    for block, queries in enumerate(seen.split(128)):
        at, parts = (0, 0, block), list(enumerate(queries.split(128, 1)))
        partial = mask.kv_indices[at][: mask.kv_num_blocks[at]].tolist()
        full = mask.full_kv_indices[at][: mask.full_kv_num_blocks[at]].tolist()
        assert full == [index for index, part in parts if part.all() and part.shape[1] == 128]
        assert partial == [index for index, part in parts if part.any() and index not in full]


def test_flex_gives_dense_attention(monkeypatch):
    def function(query, key, value, documents, scale, window, softcap):
        params = AttentionParams(scale, window, softcap, 0.0)
        return flex.attend(*(t.transpose(1, 2) for t in (query, key, value)), documents, params)

    stand_ins.install_flex(monkeypatch)
    assert_exact(inputs(2, 16), PACKED, function, window=4, softcap=1.5)


@pytest.mark.parametrize("window", [None, 7])
def test_flex_gives_dense_attention_slice_by_slice(monkeypatch, window):
    stand_ins.install_flex(monkeypatch)
    monkeypatch.setattr(selection, "choose_kernel", lambda *_: flex.FlexTiles())
    assert_slices_exact(inputs(1, 30, sinks=True), [19, 11], [0, 5, 14, 23, 30], window=window, softcap=1.5)


def test_slices_go_on_with_plain_matmuls_when_their_last_kernel_is_given_up(monkeypatch):
    monkeypatch.setattr(selection, "run_fastest", lambda run, *_: run(None))
    assert_slices_exact(inputs(1, 30), [19, 11], [0, 5, 14, 23, 30], window=7)


@pytest.mark.parametrize("lengths", [PACKED, (-16, -16), (16, 16), (3, -600, 603)])
def test_a_varlen_kernel_gives_zeros_for_padding_and_takes_no_gradient_from_it(monkeypatch, lengths):
    stand_ins.install_packages(monkeypatch)
    monkeypatch.setattr(selection, "choose_kernel", lambda *_: Flash4())
    tensors = inputs(2, sum(map(abs, lengths)) // 2, sinks=True, dtype=torch.float32)
    assert_exact(tensors, lengths, tolerance=1e-4, window=4, softcap=1.5)


def test_rows_that_were_joined_into_one_are_still_a_single_tile(monkeypatch):
    shapes, forward_tile = [], CpuFlash.forward_tile
    monkeypatch.setattr(CpuFlash, "forward_tile", lambda *a, **k: shapes.append(a[1].shape) or forward_tile(*a, **k))
    assert_exact(inputs(1, 48), (16, 16, 16))
    assert shapes == [(3, 16, 4, 8)]


def test_cudnn_is_off_for_a_while_unless_the_caller_chose_it():
    with without_cudnn():
        assert not cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    assert cuda.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), without_cudnn():
        assert cuda.cudnn_sdp_enabled()
