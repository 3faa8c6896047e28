"""Defer the weight gradients of experts, whose matrices are stacked in one parameter and used in a grouped matmul.

Under LoRA, peft adds the adapter's product to the whole stack in each forward pass. Autograd would keep that sum for
every micro-batch in flight, so it is dropped here, and made again in the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fullpipe.backward.deferred import defer
from fullpipe.models.precision import add_gradient
from fullpipe.models.wrapping import Wrapper, wrap

_GROUPED_MM = ("grouped_mm", "_grouped_mm")


def install(model: nn.Module) -> None:
    for module in model.modules():
        if any(weight.ndim == 3 for weight in module.parameters(recurse=False)) and hasattr(module, "num_experts"):
            wrap(module, DeferredExperts())


class DeferredExperts(Wrapper):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with _Deferring():
            return self.inner(*args, **kwargs)


class _Deferring(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._sums: list[tuple[Tensor, Callable[[], Tensor]]] = []  # each with the way to make it again

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.baddbmm and len(args) == 3 and isinstance(args[0], nn.Parameter):
            total = func(*args, **kwargs)
            self._sums.append((total, partial(func, *args, **kwargs)))
            return total
        plain = [key for key, value in kwargs.items() if value is not None] == ["offs"] and len(args) == 2
        if plain and getattr(func, "__name__", "") in _GROUPED_MM and args[0].ndim == 2 and torch.is_grad_enabled():
            stack = args[1]
            weight = stack if stack._base is None else stack._base
            remake = next((remake for total, remake in self._sums if total is weight), None)
            if (weight.is_leaf or remake) and weight.requires_grad and weight.ndim == 3 and weight.is_contiguous():
                for transposed, view in ((False, weight), (True, weight.mT)):
                    if (view.shape, view.stride()) == (stack.shape, stack.stride()):
                        return _GroupedLinear.apply(args[0], weight, kwargs["offs"], transposed, remake)
        return func(*args, **kwargs)


class _GroupedLinear(torch.autograd.Function):
    """Each expert's rows of the input, times its matrix or, with `transposed`, that matrix's transpose.

    With `remake` the weight is no parameter but a sum. It is not kept, and its gradient goes back to autograd.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, offsets: Tensor, transposed: bool, remake: Callable[[], Tensor] | None
    ) -> Tensor:
        ctx.weight, ctx.transposed, ctx.remake = None if remake else weight, transposed, remake
        ctx.save_for_backward(input, ctx.weight, offsets)
        return nn.functional.grouped_mm(input, weight.mT if transposed else weight, offs=offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None, None]:
        input, weight, offsets = ctx.saved_tensors
        input, grad = input.detach(), grad.contiguous()
        left, right = (grad, input) if ctx.transposed else (input, grad)
        grad_input = grad_weight = None
        if ctx.needs_input_grad[0]:
            weight = ctx.remake() if ctx.remake else weight
            grad_input = nn.functional.grouped_mm(grad, weight if ctx.transposed else weight.mT, offs=offsets)
            del weight
        if ctx.remake:
            grad_weight = nn.functional.grouped_mm(left.t(), right, offs=offsets)
        else:
            defer(partial(_add_products, ctx.weight, left, right, offsets))
        return grad_input, grad_weight, None, None, None


def _add_products(weight: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    """Unlike `addmm`, the grouped matmul can neither add to its output nor widen it."""
    add_gradient(weight, nn.functional.grouped_mm(left.t(), right, offs=offsets))
