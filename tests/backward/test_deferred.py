import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import fullpipe
from fullpipe.backward import deferred
from fullpipe.config import PipelineConfig
from fullpipe.features.tensor.plan import plan_tensor_parallel
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.op_context import op_context
from fullpipe.models.precision import make_compute_copy
from fullpipe.schedule.families import build
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage
from tests.live_bytes import LiveBytes
from tests.oracle import make_batch, tiny


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 3), max_size=3), st.booleans(), st.booleans(), st.booleans())
def test_deferred_layers_match_autograd(leading, conv, bias, input_grad):
    torch.manual_seed(0)
    layer = nn.Sequential(Conv1D(5, 4) if conv and all(leading) else nn.Linear(4, 5, bias), nn.ReLU(inplace=True))
    reference, queue = copy.deepcopy(layer), []
    deferred.install(layer)
    given = torch.randn(*leading, 4)
    ours, theirs = (given.clone().requires_grad_(input_grad) for _ in range(2))
    for _ in range(2):
        with op_context(layer).override(weight_grad_jobs=queue):
            layer(ours).sum().backward()
        reference(theirs).sum().backward()
    assert layer[0].weight.grad is None
    for job in queue:
        job()
    grads = [[tensor.grad for tensor in (x, *owner.parameters())] for x, owner in ((ours, layer), (theirs, reference))]
    torch.testing.assert_close(*grads)


def middle_stage(model_type, recompute=0):
    meta_model = MetaModel(tiny(model_type, blocks=4), None)
    config = PipelineConfig.of(pp=3, partition=(1, 2, 1), recompute=(0, recompute, 0))
    plan = plan_tensor_parallel(meta_model.model, 1)
    local_model = LocalModel(meta_model, config, build("zb1p", 3, 1), plan, torch.device("cpu"), pp_rank=1)
    return local_model, Stage(local_model.cuts[1], [Microbatch(make_batch(2, 16), 1.0, 0)])


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_b_does_no_weight_matmul_and_w_does_nothing_else(model_type):
    local_model, stage = middle_stage(model_type)
    matrices = [weight for weight in local_model.parameters.values() if weight.ndim == 2]
    once = 2 * 2 * 16 * sum(weight.numel() for weight in matrices)
    (output,) = stage.forward(0, [torch.randn(2, 16, 32)])
    with FlopCounterMode(display=False) as b:
        stage.backward_input(0, [torch.ones_like(output)])
    assert b.get_flop_counts()["Global"][torch.ops.aten.mm] == once
    assert all(weight.grad is None for weight in matrices)
    with FlopCounterMode(display=False) as w:
        stage.backward_weights(0)
    assert w.get_total_flops() == once


def test_after_b_only_the_queued_pairs_are_alive():
    local_model, stage = middle_stage("llama")
    with LiveBytes() as live:
        stage.forward(0, [torch.randn(2, 16, 32)])
        stage.backward_input(0, [torch.randn(2, 16, 32)])
        after_b = live.now
        stage.backward_weights(0)
    grads = {weight: weight.grad.nbytes for weight in local_model.parameters.values()}
    norms = sum(size for weight, size in grads.items() if weight.ndim == 1)
    # Per token and block: four distinct inputs and seven output gradients.
    widths = (32 + 32 + 32 + 48) + (32 + 16 + 16 + 32 + 48 + 48 + 32)
    assert after_b <= 2 * 16 * 2 * widths * 4 + norms
    assert live.now == sum(grads.values())


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_experts_defer_too(model_type):
    local_model, stage = middle_stage(model_type)
    stacks = [weight for weight in local_model.parameters.values() if weight.ndim == 3]
    (output,) = stage.forward(0, [torch.randn(2, 16, 32)])
    stage.backward_input(0, [torch.ones_like(output)])
    assert [weight.grad for weight in stacks] == [None] * 4
    stage.backward_weights(0)
    assert all(weight.grad.any() for weight in stacks)


def test_the_public_hook_waits_for_w_of_the_weights_own_model_and_skips_frozen_weights():
    weight, of_another_model = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    frozen, queue = torch.zeros(2), []
    with op_context(nn.ParameterList([weight])).override(weight_grad_jobs=queue):
        for tensor in (weight, weight, frozen, of_another_model):
            fullpipe.defer_weight_gradient(tensor, lambda: torch.ones(2))
    assert (weight.grad, of_another_model.grad.tolist()) == (None, [1, 1])
    for job in queue:
        job()
    assert (weight.grad.tolist(), frozen.grad) == ([2, 2], None)


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not func.is_view:
            self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def test_bf16_products_are_summed_in_fp32_by_a_matmul_that_can(monkeypatch):
    monkeypatch.setattr(deferred, "_has_fp32_output_matmul", lambda device: True)
    master = torch.empty(8, 16, device="meta")
    weight = make_compute_copy(master, torch.bfloat16)
    left, right = (weight.new_empty(4, width) for width in (8, 16))
    with Kernels() as kernels:
        deferred.accumulate_weight_grad(weight, left, right)
        first = master.grad
        deferred.accumulate_weight_grad(weight, left, right)
    assert kernels.names == ["mm.dtype", "addmm.dtype_out"]
    assert master.grad is first
    assert (first.shape, first.dtype) == (master.shape, torch.float32)


@pytest.mark.parametrize(
    ("device", "capability", "can"), [("cpu", (9, 0), False), ("cuda", (7, 5), False), ("cuda", (8, 0), True)]
)
def test_which_matmuls_can(monkeypatch, device, capability, can):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert deferred._has_fp32_output_matmul.__wrapped__(torch.device(device)) == can
