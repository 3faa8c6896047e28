"""The CPU's matmuls. Each test runs both kernels, whichever this CPU would choose."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from fullpipe.backward import deferred
from fullpipe.backward.grouped_matmul import CpuGroupedMatmul, GroupedMatmul
from fullpipe.models import matmul
from fullpipe.models.matmul import prefers_onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
DTYPES = (torch.float32, torch.bfloat16)


@pytest.fixture(scope="module", autouse=True)
def both_kernels_at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "prefers_onednn", lambda: True)
        patch.setattr(matmul, "lacks_bf16", lambda: True)
        patch.setattr(matmul, "_MIN_PRODUCTS", 1)
        patch.setattr(matmul, "_TILE", 4)
        yield


class Matmuls(TorchDispatchMode):
    """Records the name and the dtype of each matmul."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (name := func.overloadpacket.__name__) in ("mm", "bmm", "addmm", "addmm_", "_linear_pointwise"):
            self.seen.add((name, args[0].dtype))
        return func(*args, **kwargs or {})


def matrix(rows, columns, layout, dtype):
    if layout == "transposed":
        return torch.randn(columns, rows).to(dtype).t()
    return (
        torch.randn(rows, 2 * columns).to(dtype)[:, ::2]
        if layout == "strided"
        else torch.randn(rows, columns).to(dtype)
    )


layouts = st.sampled_from(["dense", "transposed", "strided"])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.tuples(*[st.integers(0, 20)] * 3), layouts, layouts, st.sampled_from(DTYPES))
def test_every_product_is_the_exact_one_rounded_once(sizes, left_layout, right_layout, dtype):
    torch.manual_seed(0)
    rows, inner, columns = sizes
    left, right = matrix(rows, inner, left_layout, dtype), matrix(inner, columns, right_layout, dtype)
    exact, bias = left.double() @ right.double(), torch.randn(columns).to(dtype)
    torch.testing.assert_close(matmul.mm(left, right), exact.to(dtype))
    if matmul.choose_kernel(left, right):
        torch.testing.assert_close(matmul.linear(left[None], right.t(), bias), (exact + bias)[None].to(dtype))
        total = torch.ones(rows, columns)
        matmul.add_product(total, left, right)
        torch.testing.assert_close(total, (1 + exact).float())


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("dtype", "op"), [(torch.float32, "_linear_pointwise"), (torch.bfloat16, "addmm_")])
def test_a_linear_layer_multiplies_by_the_kernel_alone_in_training_and_without_gradients(dtype, op, frozen):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True), Conv1D(5, 9)).to(dtype).requires_grad_(not frozen)
    reference, given = copy.deepcopy(layers), torch.randn(2, 3, 6).to(dtype)
    deferred.install(layers)
    ours, theirs = (given.clone().requires_grad_() for _ in range(2))
    with Matmuls() as matmuls:
        layers(ours).sum().backward()
        with torch.no_grad():
            output = layers(given)
    assert matmuls.seen == {(op, torch.float32)}
    reference(theirs).sum().backward()
    grads = [[tensor.grad for tensor in (x, *owner.parameters())] for x, owner in ((ours, layers), (theirs, reference))]
    torch.testing.assert_close(*grads)
    torch.testing.assert_close(output, reference(given))


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_multiply_as_in_torch(dtype):
    torch.manual_seed(0)
    offs = torch.tensor([0, 1, 7, 7, 12], dtype=torch.int32)
    input, grad, stack = (torch.randn(shape).to(dtype) for shape in ((12, 16), (12, 8), (5, 16, 8)))
    ours, theirs = CpuGroupedMatmul(), GroupedMatmul(zeroes_idle=True)
    torch.testing.assert_close(ours.multiply(input, stack, offs), theirs.multiply(input, stack, offs))
    torch.testing.assert_close(ours.weight_grad(input, grad, offs), theirs.weight_grad(input, grad, offs))


@pytest.mark.parametrize("dtype", DTYPES)
def test_disabling_mkldnn_leaves_the_matmul_to_torch(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    layer = nn.Linear(6, 9, bias=False).to(dtype)
    deferred.install(layer)
    with Matmuls() as matmuls:
        layer(torch.randn(3, 6).to(dtype).requires_grad_()).sum().backward()
    assert matmuls.seen == {("mm", dtype)}


@pytest.mark.parametrize(
    ("name", "vectors", "expected"),
    [("AMD EPYC 9R45", "AVX512", True), ("AMD EPYC 7763", "AVX2", False), ("Intel Xeon 8488C", "AVX512", False)],
)
def test_the_choice_follows_from_the_kind_of_cpu(monkeypatch, name, vectors, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(matmul, "is_amd", matmul.is_amd.__wrapped__)
    assert prefers_onednn.__wrapped__() == expected


@pytest.mark.parametrize(
    ("threads", "rows", "splits"),
    [(1, 1, False), (1, 3, True), (1, 5, False), (4, 1, True), (4, 64, True), (4, 65, False)],
)
def test_few_rows_are_multiplied_by_parts_of_the_weight(monkeypatch, threads, rows, splits):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: False)
    monkeypatch.setattr(matmul, "is_amd", lambda: True)
    monkeypatch.setattr(matmul, "_MIN_SPLIT_WEIGHT", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    layer, input = nn.Linear(6, 9), torch.randn(1, rows, 6)  # four threads get three parts
    wanted = layer(input)
    deferred.install(layer)
    with Matmuls() as matmuls, torch.no_grad():
        output = layer(input)
    assert matmuls.seen == {("bmm" if splits else "addmm", torch.float32)} and output.is_contiguous()
    torch.testing.assert_close(output, wanted)
