"""The gradient of an expert that has no token, under a grouped matmul that leaves it unwritten as a B200's may."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from fullpipe.backward import grouped_matmul


@pytest.mark.always
@pytest.mark.parametrize("major", [10, 11])
def test_an_idle_expert_gets_a_gradient_of_zero(monkeypatch, major):
    def careless(left, right, offs):
        groups = [slice(*span) for span in pairwise([0, *offs.tolist()])]
        garbage = torch.full((len(left), right.shape[1]), torch.nan)
        return torch.stack([left[:, rows] @ right[rows] if rows.stop > rows.start else garbage for rows in groups])

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(grouped_matmul, "can_compile_gpu_kernels", lambda device: False)
    monkeypatch.setattr(nn.functional, "grouped_mm", careless)
    weight, left, right = nn.Parameter(torch.zeros(4, 8, 8)), torch.randn(5, 8), torch.randn(5, 8)
    matmul = grouped_matmul.choose_grouped_matmul(4, [weight], torch.bfloat16, torch.device("cuda"))
    matmul.accumulate_weight_grad(weight, left, right, torch.tensor([0, 2, 2, 5], dtype=torch.int32))
    zero = torch.zeros(8, 8)
    assert weight.grad.equal(torch.stack([zero, left[:2].t() @ right[:2], zero, left[2:].t() @ right[2:]]))
