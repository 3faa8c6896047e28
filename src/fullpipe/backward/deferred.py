"""Split the backward pass by putting off the weight matmuls.

    B:  grad_input = grad_output @ weight         and queue (input, grad_output)
    W:  weight.grad += grad_output.T @ input      for each queued pair

B is an ordinary backward pass, so it frees the graph; only the queued pairs stay until W.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.features.recompute import ends_rerun
from fullpipe.models import compat
from fullpipe.models.precision import add_gradient, master_of
from fullpipe.models.wrapping import Wrapper, wrap

Job = Callable[[], object]

# Not thread-local: on a GPU, autograd runs backward functions on threads of its own.
_queue: list[Job] | None = None


@contextmanager
def deferring(queue: list[Job] | None) -> Iterator[None]:
    """Within this, weight gradients are appended to `queue` and not computed. None turns that off."""
    global _queue
    outer, _queue = _queue, queue
    try:
        yield
    finally:
        _queue = outer


def is_split() -> bool:
    """Whether a job that is deferred now waits for W."""
    return _queue is not None


def defer(job: Job) -> None:
    """Run `job` in the stage's W, or at once where the backward pass is not split."""
    if torch.compiler.is_compiling():
        _defer_untraced(job)
    elif _queue is None:
        job()
    else:
        _queue.append(job)


# A traced backward pass would keep to the queue that it saw when it was traced.
_defer_untraced = torch.compiler.disable(defer)


def defer_weight_gradient(weight: Tensor, compute: Callable[[], Tensor]) -> None:
    """Add `compute()` to the weight's gradient in the stage's W, or at once where the backward is not split.

    Call it in the `backward` of a `torch.autograd.Function`, and return None there as that weight's gradient.
    """
    if not weight.is_leaf:
        raise FullpipeError("only a parameter's gradient can be deferred; pass the parameter, not a view or a cast.")

    def job() -> None:
        if (gradient := compute()).shape != weight.shape:
            raise FullpipeError(f"a deferred gradient has shape {tuple(gradient.shape)}, not {tuple(weight.shape)}.")
        add_gradient(weight, gradient.clone() if master_of(weight).grad is None else gradient)

    if weight.requires_grad:
        defer(job)


def accumulate_weight_grad(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """weight.grad += left.T @ right"""
    master = master_of(weight)
    grad = master.grad
    if grad is not None and grad.dtype == left.dtype:
        grad.addmm_(left.t(), right)
    elif not (left.dtype.itemsize == 2 and master.dtype == torch.float32 and _multiplies_into_fp32(left.device)):
        add_gradient(weight, torch.mm(left.t(), right))
    elif grad is None:
        master.grad = torch.mm(left.t(), right, out_dtype=torch.float32)
    else:
        torch.addmm(grad, left.t(), right, out_dtype=torch.float32, out=grad)


@cache
def _multiplies_into_fp32(device: torch.device) -> bool:
    """Whether a matmul of 16-bit matrices can keep its fp32 sums, which takes cuBLAS on Ampere or later."""
    old = device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)
    return device.type == "cuda" and not old and not torch.version.hip


class _Linear(torch.autograd.Function):
    """input @ weight.T + bias, or with `transposed` input @ weight + bias."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.weight, ctx.transposed = weight, transposed
        if ends_rerun(saves=2):
            return input.new_zeros(*input.shape[:-1], weight.shape[transposed])
        output = nn.functional.linear(input, weight.t() if transposed else weight, bias)
        return output.detach()  # no longer a view, so the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        input, weight = ctx.saved_tensors
        if not input.dtype == weight.dtype == grad.dtype:  # under autocast
            input, weight = input.to(grad.dtype), weight.to(grad.dtype)
        grads, inputs, grad_input = grad, input.detach(), None
        if grad.ndim != 2:
            grads, inputs = grad.reshape(-1, grad.shape[-1]), inputs.reshape(-1, input.shape[-1])
        if ctx.needs_input_grad[0]:
            grad_input = torch.mm(grads, weight.t() if ctx.transposed else weight)
            grad_input = grad_input if grad.ndim == 2 else grad_input.view(input.shape)
        defer(partial(accumulate_weight_grad, ctx.weight, *((inputs, grads) if ctx.transposed else (grads, inputs))))
        return grad_input, None, grads.sum(0) if ctx.needs_input_grad[2] else None, None


_linear = compat.quick_apply(_Linear)


class DeferredLinear(Wrapper):
    def forward(self, input: Tensor) -> Any:
        layer, weight = self.module, self.module.weight
        if torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf:
            return _linear(input, weight, layer.bias, isinstance(layer, Conv1D))
        return self.inner(input)


def install(model: nn.Module) -> None:
    """Make the model's linear layers defer. A subclass with a forward of its own is left to autograd."""
    for layer in model.modules():
        if type(layer).forward in (nn.Linear.forward, Conv1D.forward) and "forward" not in vars(layer):
            wrap(layer, DeferredLinear())
