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
from fullpipe.models import compat, matmul
from fullpipe.models.matmul import as_matrix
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
    has_kernel = matmul.choose_kernel(left.t(), right) is not None
    if has_kernel and grad is None:
        grad = master.grad = torch.zeros_like(master, memory_format=torch.contiguous_format)
    if grad is not None and (has_kernel or grad.dtype == left.dtype):
        matmul.add_product(grad, left.t(), right)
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
        trains = ctx.needs_input_grad[1]
        ctx.save_for_backward(input if trains else None, weight)
        ctx.weight, ctx.transposed = weight, transposed
        ctx.context = context
        # A recomputed block needs no output of the op that saves its last tensors. torch's own checkpoint stops
        # there by raising, which would cut the model's hooks short.
        if context.saves_left == 1 + trains and any(ctx.needs_input_grad):
            return input.new_zeros(*input.shape[:-1], weight.shape[transposed])
        output = matmul.linear(input, weight.t() if transposed else weight, bias)
        return output.detach()  # no longer a view, so the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad_2d, grad_input = as_matrix(grad), None
        if ctx.needs_input_grad[0]:
            weight = weight if weight.dtype == grad.dtype else weight.to(grad.dtype)  # they differ under autocast
            grad_input = matmul.mm(grad_2d, weight.t() if ctx.transposed else weight)
            grad_input = grad_input if grad.ndim == 2 else grad_input.view(*grad.shape[:-1], grad_input.shape[1])
        if input is not None:
            input_2d = as_matrix(input.detach() if input.dtype == grad.dtype else input.detach().to(grad.dtype))
            left, right = (input_2d, grad_2d) if ctx.transposed else (grad_2d, input_2d)
            ctx.context.defer(partial(accumulate_weight_grad, ctx.weight, left, right, ctx.context.as_cuda))
        return grad_input, None, grad_2d.sum(0) if ctx.needs_input_grad[2] else None, None, None


_linear = compat.fast_apply(_Linear)


@dataclass(eq=False)
class DeferredLinear(Wrapper):
    """The forward of a linear layer whose weight gradient waits for W, and whose matmuls are the CPU's fastest."""

    context: OpContext

    def forward(self, input: Tensor) -> Any:
        layer, weight = self.module, self.module.weight
        transposed, has_grad = isinstance(layer, Conv1D), torch.is_grad_enabled()
        if has_grad and weight.requires_grad:
            is_ours = weight.is_leaf
        else:
            is_ours = not torch.compiler.is_compiling() and matmul.choose_linear_kernel(input, weight) is not None
        if not is_ours:
            return self.inner(input)
        if has_grad:
            return _linear(input, weight, layer.bias, transposed, self.context)
        return matmul.linear(input, weight.t() if transposed else weight, layer.bias)


def install(model: nn.Module) -> None:
    """Makes the model's linear layers defer their weight gradients. One with another forward is left to autograd."""
    context = op_context(model)
    for layer in model.modules():
        if type(layer).forward in (nn.Linear.forward, Conv1D.forward) and "forward" not in vars(layer):
            wrap(layer, DeferredLinear(context))
