"""Gives a peer the CPU matmul that fullpipe uses, so that a comparison shows everything else."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import nn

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
