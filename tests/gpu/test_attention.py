"""Each attention kernel that this machine has, at published models' head sizes, against float64 on the host."""

from unittest import mock

import pytest
import torch

from fullpipe.attention.kernels import Documents, attend, flex, selection, trials
from fullpipe.attention.kernels.arguments import AttentionSpec
from tests.attention.dense import dense, inputs, sliced_results, with_gradients

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # as a rank sees it
SPECS = {
    "llama": AttentionSpec(4, 2, 128, 128, torch.bfloat16),
    "llama_fp32": AttentionSpec(4, 2, 128, 128, torch.float32),
    "mistral": AttentionSpec(4, 2, 128, 128, torch.bfloat16, window=200),
    "gemma2": AttentionSpec(4, 2, 256, 256, torch.bfloat16, window=200, softcap=50.0),
    "gemma3": AttentionSpec(4, 2, 256, 256, torch.bfloat16, window=200),
    "gemma3_fp32": AttentionSpec(4, 2, 256, 256, torch.float32, window=200),
    "gpt_oss": AttentionSpec(4, 2, 64, 64, torch.bfloat16, window=128),
    "deepseek": AttentionSpec(4, 4, 192, 128, torch.bfloat16),
}
# Two rows each. Inductor would give under 128 tokens to its kernel for decoding.
PACKINGS = [(30, 20, 41, -9), (300, 1, 299, 530, -70)]


def assert_near(name, spec, found, wanted):
    for part, ours, theirs in zip(["out", "query", "key", "value", "sinks"], found, wanted, strict=False):
        error = (ours.cpu() - theirs).norm() / theirs.norm()
        assert error <= (1e-5 if spec.dtype == torch.float32 else 1e-2), f"{name}, {part}: relative error {error}"


def compare(name, spec, lengths, rows=2, cuts=None, sinks=False):
    sizes = spec.heads, spec.kv_heads, spec.head_dim, spec.value_dim
    given = inputs(rows, sum(map(abs, lengths)) // rows, *sizes, sinks, spec.dtype)
    exact = {key: tensor.detach().double().requires_grad_() for key, tensor in given.items()}
    moved = {key: tensor.detach().to(DEVICE).requires_grad_() for key, tensor in given.items()}
    # Under a soft cap, the scores must be large enough to reach it.
    scale = (4.0 if spec.softcap else 1.0) * spec.head_dim**-0.5
    options = {"scale": scale, "window": spec.window, "softcap": spec.softcap}
    if cuts:
        found = sliced_results(moved, lengths, cuts, **options)
    else:
        found = with_gradients(attend(**moved, documents=Documents.from_lengths(lengths, DEVICE), **options), moved)
    assert_near(f"{name} at {lengths}", spec, found, with_gradients(dense(**exact, lengths=lengths, **options), exact))


def forced(kernel):
    """Makes `attend` use this kernel whatever its verdict, or FlexAttention under autograd for None."""
    return mock.patch.multiple(
        selection,
        choose_kernel=lambda spec, *_: kernel if kernel and kernel.supports(spec, DEVICE) else None,
        uses_flex=lambda *_: kernel is None,
        candidates=lambda *_: [],  # so that an error is raised, and not met by another kernel
    )


def each_kernel(family):
    """Compares each kernel that takes the family, and runs its trial, which must not fail a kernel that is sound."""
    spec, sinks = SPECS[family], family == "gpt_oss"
    if DEVICE.type == "cpu":
        return compare("the CPU", spec, PACKINGS[0], sinks=sinks)
    padded = selection.with_padded_heads(spec, DEVICE)
    kernels = {kernel: tried for tried in (padded, spec) for kernel, _ in selection.candidates(tried, DEVICE)}
    for kernel, tried in kernels.items():
        trials.try_kernel(DEVICE, kernel, tried._replace(sliced=kernel.takes(0)))
        with forced(kernel):
            if kernel.takes(0):
                for lengths in PACKINGS:
                    compare(kernel.name, spec, lengths, sinks=sinks)
                compare(kernel.name, spec, (450, 150), rows=1, cuts=[0, 130, 380, 600], sinks=sinks)
            else:
                compare(kernel.name, spec, (1024, 1024))
    if has_flex := flex.supports(spec, DEVICE):
        trials.try_flex(DEVICE, spec)
        with forced(None):
            for lengths in PACKINGS:
                compare("FlexAttention", spec, lengths)
    return [kernel.name for kernel in kernels] + ["FlexAttention"] * has_flex


@pytest.mark.parametrize("family", SPECS)
def test_each_kernel(on_ranks, family):
    (names,) = on_ranks(1, each_kernel, family)
    assert names != [], "no kernel takes it"
