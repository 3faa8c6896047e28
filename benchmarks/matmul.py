"""Gives a peer the CPU matmul that fullpipe uses, so that a comparison shows everything else.

`python -m benchmarks.matmul` times the kernels.
"""

import timeit
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from torch import nn

from benchmarks.timing import print_table
from fullpipe.models import matmul


@contextmanager
def same_matmul() -> Iterator[None]:
    """Within this, every `nn.Linear` multiplies as fullpipe's do. Where those use torch's, nothing changes."""
    with mock.patch.object(nn.Linear, "forward", _forward) if matmul.prefers_onednn() else nullcontext():
        yield


def _forward(layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    if not matmul.choose_kernel(input, layer.weight):
        return nn.functional.linear(input, layer.weight, layer.bias)
    return _Linear.apply(input, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, weight, bias):
        ctx.save_for_backward(input if weight.requires_grad else None, weight)
        return matmul.linear(input, weight, bias).detach()

    @staticmethod
    def backward(ctx, grad):
        (input, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        # torch's split backward visits a node once for its input and once for its weight, and asks each time for one.
        to_input, to_weight, to_bias = (
            node is not None and torch._C._will_engine_execute_node(node)
            for node, _ in (*ctx.next_functions, (None, 0))[:3]
        )
        return (
            matmul.linear(grad, weight.t()) if to_input else None,
            matmul.mm(rows.t(), input.reshape(len(rows), -1)) if to_weight else None,
            rows.sum(0) if to_bias else None,
        )


def main(tokens: int = 256, hidden: int = 512, width: int = 1408) -> None:
    torch.set_num_threads(1)
    rows = []
    for name, dtype, is_ours in (
        ("fp32, torch", torch.float32, False),
        ("fp32, oneDNN", torch.float32, True),
        ("bf16, torch", torch.bfloat16, False),
        ("bf16, in fp32 tiles", torch.bfloat16, True),
    ):
        shapes = (tokens, hidden), (width, hidden), (tokens, width)
        input, weight, grad = (torch.randn(shape).to(dtype) for shape in shapes)
        calls = [partial(matmul.mm, *pair) for pair in ((input, weight.t()), (grad, weight))]
        calls.append(partial(matmul.add_product, torch.zeros_like(weight), grad.t(), input))
        with mock.patch.multiple(matmul, prefers_onednn=partial(bool, is_ours), lacks_bf16=partial(bool, is_ours)):
            seconds = [min(timeit.repeat(call, number=1, repeat=9)) for call in calls]
        rows.append((name, *(f"{2e-9 * tokens * hidden * width / each:.0f}" for each in seconds)))
    print_table(("Kernel", "Forward", "Input gradient", "Weight gradient"), rows)


if __name__ == "__main__":
    main()
