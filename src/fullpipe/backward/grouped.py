"""Defers the weight gradients of experts, whose matrices are stacked in one parameter and used in a grouped matmul.

Under LoRA, peft adds the adapter's product to the whole stack in each forward pass. Autograd would keep that merged
weight for every micro-batch in flight, so it is dropped here, and merged again in the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fullpipe.models import compat
from fullpipe.models.op_context import OpContext, op_context
from fullpipe.models.precision import add_gradient
from fullpipe.models.wrapping import Within, wrap

_GROUPED_MM = ("grouped_mm", "_grouped_mm")

_Merge = Callable[[], Tensor]  # adds a LoRA adapter to a stack of weights


def install(model: nn.Module) -> None:
    context = op_context(model)
    for module in model.modules():
        if any(weight.ndim == 3 for weight in module.parameters(recurse=False)) and hasattr(module, "num_experts"):
            wrap(module, Within(_DeferGroupedMatmuls, context))


class _DeferGroupedMatmuls(TorchFunctionMode):
    def __init__(self, context: OpContext) -> None:
        super().__init__()
        self._context = context
        self._merged_weights: list[tuple[Tensor, _Merge]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.baddbmm and len(args) == 3 and isinstance(args[0], nn.Parameter):
            merged = func(*args, **kwargs)
            self._merged_weights.append((merged, partial(func, *args, **kwargs)))
            return merged
        is_plain = [key for key, value in kwargs.items() if value is not None] == ["offs"] and len(args) == 2
        if is_plain and getattr(func, "__name__", "") in _GROUPED_MM and args[0].ndim == 2 and torch.is_grad_enabled():
            input, stack = args
            weight = compat.view_base(stack)
            merge = next((merge for merged, merge in self._merged_weights if merged is weight), None)
            if (weight.is_leaf or merge) and weight.requires_grad and weight.ndim == 3 and weight.is_contiguous():
                for transposed, view in ((False, weight), (True, weight.mT)):
                    if (view.shape, view.stride()) == (stack.shape, stack.stride()):
                        return _GroupedLinear.apply(input, weight, kwargs["offs"], transposed, merge, self._context)
        return func(*args, **kwargs)


class _GroupedLinear(torch.autograd.Function):
    """Multiplies each expert's rows of the input by its matrix or, with `transposed`, by that matrix's transpose.

    With `merge`, the weight is that function's result. It is not saved, and its gradient goes back to autograd.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, offs: Tensor, transposed: bool, merge: _Merge | None, context: Any
    ) -> Tensor:
        ctx.weight, ctx.merge = None if merge else weight, merge
        ctx.transposed, ctx.context = transposed, context
        ctx.save_for_backward(input, ctx.weight, offs)
        return nn.functional.grouped_mm(input, weight.mT if transposed else weight, offs=offs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, offs = ctx.saved_tensors
        input, grad = input.detach(), grad.contiguous()
        left, right = (grad, input) if ctx.transposed else (input, grad)
        grad_input = grad_weight = None
        if ctx.needs_input_grad[0]:
            weight = ctx.merge() if ctx.merge else weight
            grad_input = nn.functional.grouped_mm(grad, weight if ctx.transposed else weight.mT, offs=offs)
            del weight
        if ctx.merge:
            grad_weight = nn.functional.grouped_mm(left.t(), right, offs=offs)
        else:
            ctx.context.defer(partial(_accumulate_grouped_grad, ctx.weight, left, right, offs))
        return grad_input, grad_weight, None, None, None, None


def _accumulate_grouped_grad(weight: Tensor, left: Tensor, right: Tensor, offs: Tensor) -> None:
    # Unlike `addmm`, the grouped matmul can neither add to its output nor widen it.
    add_gradient(weight, nn.functional.grouped_mm(left.t(), right, offs=offs))
