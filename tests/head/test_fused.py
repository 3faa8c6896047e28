"""The GPU's fused cross entropy, with its functions run uncompiled on the CPU."""

from unittest import mock

import pytest
import torch

from fullpipe.head import fused
from tests.head.test_loss import matches


@pytest.fixture
def kernels(monkeypatch):
    """Counts the calls. The trial makes the first."""
    monkeypatch.setattr(fused, "can_compile_gpu_kernels", lambda device: True)
    monkeypatch.setattr(fused, "_compiled", lambda function: function)
    monkeypatch.setattr(fused, "cross_entropy_rows", spy := mock.Mock(wraps=fused.cross_entropy_rows))
    fused.is_available.cache_clear()
    yield spy
    fused.is_available.cache_clear()


@pytest.mark.parametrize("make", [{}, {"model_type": "phi"}, {"loss": "larger"}], ids=str)
def test_fused_chunks_give_the_unsplit_models_gradients(kernels, make):
    matches(torch.bfloat16, **make)
    assert kernels.call_count > 1


@pytest.mark.parametrize(
    ("dtype", "make"),
    [(torch.float32, {}), (torch.bfloat16, {"model_type": "gemma2"}), (torch.bfloat16, {"lora": 0.0})],
    ids=str,
)
def test_other_logits_are_not_fused(kernels, dtype, make):
    matches(dtype, **make)
    kernels.assert_not_called()


@pytest.mark.parametrize("fault", [mock.Mock(side_effect=RuntimeError("no ptxas")), lambda *tensors: None])
def test_a_kernel_that_crashes_or_is_wrong_costs_only_speed(kernels, monkeypatch, caplog, fault):
    monkeypatch.setattr(fused, "_overwrite_with_gradient", fault)
    matches(torch.bfloat16)
    assert kernels.call_count == 1
    assert caplog.text.count("Cross entropy runs unfused") == 1
