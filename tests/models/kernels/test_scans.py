"""The parallel scans against the loops of transformers that they stand in for."""

import pytest
import torch
from transformers.models.mamba import modeling_mamba
from transformers.models.qwen3_5 import modeling_qwen3_5

from fullpipe.models.kernels import scans


def assert_same(scan, reference, tensors, **options):
    """Compares both outputs, and every input's gradient through both."""
    results = []
    for function in (scan, reference):
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
        outputs = function(*list(leaves.values())[:5], **dict(list(leaves.items())[5:]), **options)
        loss = sum((output * torch.arange(output.numel()).view_as(output).cos()).sum() for output in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, list(leaves.values()))])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.always
@pytest.mark.parametrize(("length", "continues"), [(3, False), (16, True), (53, True)])
def test_the_gated_delta_rule(length, continues):
    torch.manual_seed(0)
    tensors = {name: torch.randn(2, length, 3, size) for name, size in (("query", 6), ("key", 6), ("value", 5))}
    tensors |= {"g": -0.1 * torch.rand(2, length, 3), "beta": torch.rand(2, length, 3)}
    tensors |= {"initial_state": torch.randn(2, 3, 6, 5)} if continues else {}
    options = {"chunk_size": 8, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    assert_same(scans.gated_delta_rule, modeling_qwen3_5.torch_chunk_gated_delta_rule, tensors, **options)


@pytest.mark.always
@pytest.mark.parametrize("length", [2, 13])
def test_the_selective_scan(length):
    torch.manual_seed(0)
    tensors = {"hidden": torch.randn(2, 5, length), "dt": torch.randn(2, 5, length), "A": -torch.rand(5, 4)}
    tensors |= {"B": torch.randn(2, 4, length), "C": torch.randn(2, 4, length), "D": torch.randn(5)}
    tensors |= {"z": torch.randn(2, 5, length), "delta_bias": torch.randn(5)}
    options = {"delta_softplus": True, "return_last_state": True}
    assert_same(scans.selective_scan, modeling_mamba.mamba_selective_scan, tensors, **options)
