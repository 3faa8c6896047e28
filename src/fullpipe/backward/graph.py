"""A loss whose gradient is known only after its forward pass, as when it depends on a row's later slices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def surrogate_loss(tensor: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
    """A loss of 0, whose backward gives `tensor` the result of `gradient()`, however the loss has been weighted."""
    loss: Tensor = _SuppliedGradient.apply(tensor, gradient)
    return loss


class _SuppliedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient(), None
