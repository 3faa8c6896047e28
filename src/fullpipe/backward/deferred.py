"""Splits the backward pass by deferring the weight matmuls of linear layers.

    B:  grad_input = grad_output @ weight         and queue (input, grad_output)
    W:  weight.grad += grad_output.T @ input      for each queued pair

B is an ordinary backward pass, so it frees the graph; only the queued pairs stay until W.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.op_context import Job, OpContext, find_deferring_context, op_context
from fullpipe.models.precision import add_gradient, get_master
from fullpipe.models.wrapping import Wrapper, wrap


def defer_weight_gradient(weight: Tensor, compute: Callable[[], Tensor]) -> None:
    """Adds `compute()` to the weight's gradient in the stage's W, or at once where the backward is not split.

    Call it in the `backward` of a `torch.autograd.Function`, and return None there as that weight's gradient.
    """
    if not weight.is_leaf:
        raise FullpipeError("only a parameter's gradient can be deferred; pass the parameter, not a view or a cast.")

    def job() -> None:
        gradient = compute()
        if gradient.shape != weight.shape:
            raise FullpipeError(f"a deferred gradient has shape {tuple(gradient.shape)}, not {tuple(weight.shape)}.")
        add_gradient(weight, gradient.clone() if get_master(weight).grad is None else gradient)

    if weight.requires_grad:
        _defer_in_owning_model(weight, job)


# A traced backward pass would keep to the queue that it saw when it was traced, so its region runs eagerly.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _defer_in_owning_model(weight: Tensor, job: Job) -> None:
    if context := find_deferring_context(weight):
        context.defer(job)
    else:
        job()


def accumulate_weight_grad(weight: Tensor, left: Tensor, right: Tensor, as_cuda: bool = False) -> None:
    """Adds `left.T @ right` to the gradient of the weight's master. `as_cuda` is the op context's."""
    master = get_master(weight)
    grad = master.grad
    widens = left.dtype.itemsize == 2 and master.dtype == torch.float32
    if grad is not None and grad.dtype == left.dtype:
        grad.addmm_(left.t(), right)
    elif not (widens and (as_cuda or _has_fp32_output_matmul(left.device))):
        add_gradient(weight, torch.mm(left.t(), right))
    elif grad is None:
        master.grad = torch.mm(left.t(), right, out_dtype=torch.float32)
    else:
        torch.addmm(grad, left.t(), right, out_dtype=torch.float32, out=grad)


@cache
def _has_fp32_output_matmul(device: torch.device) -> bool:
    """Returns whether a matmul of 16-bit matrices can keep its fp32 sums, which takes cuBLAS on Ampere or later."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


class _Linear(torch.autograd.Function):
    """Computes `input @ weight.T + bias`, or with `transposed` `input @ weight + bias`, deferring the weight grad."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, context: OpContext
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.weight, ctx.transposed = weight, transposed
        ctx.context = context
        # A recomputed block needs no output of the op that saves its last two tensors. torch's own checkpoint stops
        # there by raising, which would cut the model's hooks short.
        if context.saves_left == 2:
            return input.new_zeros(*input.shape[:-1], weight.shape[transposed])
        output = nn.functional.linear(input, weight.t() if transposed else weight, bias)
        return output.detach()  # no longer a view, so the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        if not input.dtype == weight.dtype == grad.dtype:  # under autocast
            input, weight = input.to(grad.dtype), weight.to(grad.dtype)
        grad_2d, input_2d = grad, input.detach()
        if grad.ndim != 2:
            grad_2d, input_2d = grad.reshape(-1, grad.shape[-1]), input_2d.reshape(-1, input.shape[-1])
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = torch.mm(grad_2d, weight.t() if ctx.transposed else weight)
            grad_input = grad_input if grad.ndim == 2 else grad_input.view(input.shape)
        left, right = (input_2d, grad_2d) if ctx.transposed else (grad_2d, input_2d)
        ctx.context.defer(partial(accumulate_weight_grad, ctx.weight, left, right, ctx.context.as_cuda))
        return grad_input, None, grad_2d.sum(0) if ctx.needs_input_grad[2] else None, None, None


_linear = compat.fast_apply(_Linear)


@dataclass(eq=False)
class DeferredLinear(Wrapper):
    """The forward of a linear layer whose weight gradient waits for W."""

    context: OpContext

    def forward(self, input: Tensor) -> Any:
        layer, weight = self.module, self.module.weight
        if torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf:
            return _linear(input, weight, layer.bias, isinstance(layer, Conv1D), self.context)
        return self.inner(input)


def install(model: nn.Module) -> None:
    """Makes the model's linear layers defer their weight gradients. One with another forward is left to autograd."""
    context = op_context(model)
    for layer in model.modules():
        if type(layer).forward in (nn.Linear.forward, Conv1D.forward) and "forward" not in vars(layer):
            wrap(layer, DeferredLinear(context))
