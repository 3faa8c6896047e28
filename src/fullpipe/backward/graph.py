"""Ways to start and end an autograd graph, by which a backward pass is cut into ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fullpipe.models import compat

# As an input, it makes autograd record a function none of whose other inputs may require a gradient. It gets none.
ANCHOR = torch.zeros((), requires_grad=True)


@dataclass
class GraphInput:
    """The start of a new autograd graph at a tensor. It catches the gradient that flows back to that tensor.

    A leaf would do that too, but would keep its data until B and forbid a block to change it in place.
    """

    grad: Tensor | None = None

    def start_graph(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` cut off from its history. A backward pass through the result sets `self.grad`."""
        return _start_graph(ANCHOR, self, [tensor]) if tensor.is_floating_point() else tensor


class _StartGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, graph_input: GraphInput, box: list[Tensor]) -> Tensor:
        ctx.graph_input = graph_input
        ctx.set_materialize_grads(False)
        return box[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        ctx.graph_input.grad = grad
        return None, None, None


_start_graph = compat.fast_apply(_StartGraph)


def surrogate_loss(tensor: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
    """Returns a loss of 0 whose backward gives `tensor` the result of `gradient()`, however that loss was weighted.

    It stands in for a loss whose gradient is known only after the forward pass, as when it depends on later ones.
    """
    loss: Tensor = _SurrogateLoss.apply(tensor, gradient)
    return loss


class _SurrogateLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient(), None
