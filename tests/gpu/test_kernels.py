"""Attention at published models' head sizes, which decide the kernel and its tiles, against float64 on the host."""

import pytest
import torch

from fullpipe.attention.kernels import Documents, attend
from tests.attention.dense import dense, inputs, with_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # as a rank sees it
# The sizes of the inputs, and the options of `attend`.
HEADS = {
    "llama": ({"width": 128, "value_width": 128}, {}),
    "mistral": ({"width": 128, "value_width": 128}, {"window": 200}),
    "gemma2": ({"width": 256, "value_width": 256}, {"window": 200, "softcap": 5.0}),
    "gemma3": ({"width": 256, "value_width": 256}, {"window": 200}),
    "gpt_oss": ({"width": 64, "value_width": 64, "sinks": True}, {"window": 128}),
    "deepseek": ({"width": 192, "value_width": 128, "groups": 4}, {}),
}
# Two rows each. Inductor would give rows of under 128 tokens to its kernel for decoding.
PACKINGS = [(70, 30, 91, -9), (300, 1, 299, 530, -70)]


def compare(family, dtype):
    sizes, options = HEADS[family]
    options = options | {"scale": sizes["width"] ** -0.5}
    for lengths in PACKINGS:
        given = inputs(2, sum(map(abs, lengths)) // 2, **sizes, dtype=dtype)
        exact = {name: tensor.detach().double().requires_grad_() for name, tensor in given.items()}
        moved = {name: tensor.detach().to(DEVICE).requires_grad_() for name, tensor in given.items()}
        found = with_gradients(attend(**moved, documents=Documents.from_lengths(lengths, DEVICE), **options), moved)
        wanted = with_gradients(dense(**exact, lengths=lengths, **options), exact)
        for name, ours, theirs in zip(["out", *given], found, wanted, strict=True):
            error = (ours.cpu() - theirs).norm() / theirs.norm()
            assert error <= (1e-5 if dtype == torch.float32 else 1e-2), f"{name} at {lengths}: relative error {error}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("family", HEADS)
def test_attention(on_ranks, family, dtype):
    on_ranks(1, compare, family, dtype)
