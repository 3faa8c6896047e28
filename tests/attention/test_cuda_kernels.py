"""What can be shown of the CUDA kernels without a GPU. A fake tensor has no values, so a host read of one raises."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from fullpipe.attention.kernels import Documents, attend, flex, fused, tiles, varlen
from fullpipe.attention.kernels.arguments import AttentionParams
from fullpipe.stages.global_state import without_cudnn
from tests.attention.dense import dense, inputs

PACKED = (5, 9, -2, -3, 13)


@pytest.mark.parametrize(
    ("dtype", "width", "softcap", "dropout", "capability", "kernel"),
    [
        (torch.bfloat16, 128, None, 0.0, (9, 0), "varlen"),
        (torch.float16, 64, None, 0.1, (8, 0), "varlen"),
        (torch.bfloat16, 256, None, 0.0, (8, 9), "varlen"),
        (torch.bfloat16, 512, None, 0.0, (9, 0), "fused"),
        (torch.float16, 64, None, 0.0, (7, 5), "fused"),
        (torch.float32, 64, None, 0.0, (9, 0), "fused"),
        (torch.bfloat16, 256, 50.0, 0.0, (9, 0), "flex"),
        (torch.float32, 256, 50.0, 0.0, (9, 0), "blocks"),
        (torch.bfloat16, 64, None, 0.0, (7, 5), "blocks"),
    ],
)
def test_each_case_gets_a_kernel_that_can_take_it(monkeypatch, dtype, width, softcap, dropout, capability, kernel):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr("fullpipe.models.devices._has_triton", lambda: True)
    scoring, documents = AttentionParams(1.0, None, softcap, dropout), Documents.from_lengths(PACKED, "cpu")
    with FakeTensorMode():
        query = torch.empty(2, 16, 4, width, dtype=dtype, device="cuda:0")
    takers = {
        "flex": flex.supports(query, scoring),
        "varlen": varlen.supports(query, documents, scoring),
        "fused": fused.supports(query, scoring),
        "blocks": True,
    }
    assert next(name for name, takes in takers.items() if takes) == kernel


def meta_inputs(dtype):
    return [torch.empty(2, 16, heads, 8, dtype=dtype, device="meta") for heads in (6, 2, 2)]


@pytest.mark.parametrize("lengths", [PACKED, (16, 16)])
def test_torch_accepts_the_arguments_of_the_flash_kernel(lengths):
    tensors, layout = (
        meta_inputs(torch.bfloat16),
        (Documents.from_lengths(lengths, "meta"), AttentionParams(1.0, 4, None, 0.1)),
    )
    out, lse, state = varlen.forward(*tensors, *layout)
    assert (out.shape, lse.shape, state.shape, state.dtype) == ((2, 16, 6, 8), (2, 16, 6), (2,), torch.uint64)
    grads = varlen.backward((out, *tensors, out, lse), *layout, state)
    assert [t.shape for t in grads] == [t.shape for t in tensors]


def test_torch_accepts_the_arguments_of_the_memory_efficient_kernel():
    tensors = meta_inputs(torch.float32)
    out, lse = fused.forward(*tensors, 1.0)
    assert (out.shape, lse.shape) == ((2, 16, 6, 8), (2, 16, 6))
    assert [t.shape for t in fused.backward(out, *tensors, out, lse, 1.0)] == [t.shape for t in tensors]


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
    length, lengths = sum(map(abs, sizes)), (*sizes, *sizes[::-1])
    mask = flex.block_mask(Documents.from_lengths(lengths, "cpu"), 2, window)
    flat, tokens = torch.zeros(2, 1, length, 1), torch.arange(length)
    seen = dense(flat, flat, torch.eye(length).expand(2, 1, -1, -1), lengths, 1.0, window)[:, :, 0] > 0
    assert torch.equal(mask.mask_mod(torch.arange(2).view(2, 1, 1), 0, tokens[:, None], tokens), seen)
    for row, block in product(range(2), range(mask.kv_indices.shape[2])):
        at, pairs = (row, 0, block), [part.sum() for part in seen[row].split(128)[block].split(128, 1)]
        partial = mask.kv_indices[at][: mask.kv_num_blocks[at]].tolist()
        full = mask.full_kv_indices[at][: mask.full_kv_num_blocks[at]].tolist()
        assert partial == [index for index, count in enumerate(pairs) if 0 < count < 128**2]
        assert full == [index for index, count in enumerate(pairs) if count == 128**2]


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_gives_dense_attention(monkeypatch, compiled):
    """Only the forward runs on a CPU."""
    torch.compiler.reset()
    monkeypatch.setattr(flex, "supports", lambda query, scoring: True)
    monkeypatch.setattr(flex, "_compiled", lambda: torch.compile(flex.flex_attention, backend="aot_eager"))
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    tensors = {name: t.detach() for name, t in inputs(2, 16, value_width=4, dtype=torch.float32).items()}
    options = {"scale": 0.4, "window": 4, "softcap": 1.5}
    out = function(**tensors, documents=Documents.from_lengths(PACKED, "cpu"), **options)
    torch.testing.assert_close(out, dense(**tensors, lengths=PACKED, **options))


def test_cudnn_is_off_for_a_while_unless_the_caller_chose_it():
    with without_cudnn():
        assert not cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    assert cuda.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), without_cudnn():
        assert cuda.cudnn_sdp_enabled()
