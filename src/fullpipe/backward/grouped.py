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

from fullpipe.backward.grouped_matmul import GroupedMatmul, choose_grouped_matmul, modules_with_stacks
from fullpipe.models import compat
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.op_context import OpContext, op_context
from fullpipe.models.wrapping import Within, wrap

_GROUPED_MM = ("grouped_mm", "_grouped_mm")

_Merge = Callable[[], Tensor]  # adds a LoRA adapter to a stack of weights


def check_kernels(meta_model: MetaModel, device: torch.device) -> None:
    """Tries the experts' kernels on the device, before weights take its memory."""
    dtypes = {id(tensor): meta_model.compute_dtypes[name] for name, tensor in meta_model.state.items()}
    for module, stacks in modules_with_stacks(meta_model.model):
        if compat.is_experts_module(module):
            choose_grouped_matmul(module.num_experts, stacks, dtypes[id(stacks[0])], device)


def install(model: nn.Module) -> None:
    context = op_context(model)
    for module, stacks in modules_with_stacks(model):
        matmul = GroupedMatmul()
        if compat.is_experts_module(module):
            matmul = choose_grouped_matmul(module.num_experts, stacks, stacks[0].dtype, stacks[0].device)
            if not matmul.loops_on_host:
                compat.pin_grouped_experts(module)
        wrap(module, Within(_DeferGroupedMatmuls, context, matmul))


class _DeferGroupedMatmuls(TorchFunctionMode):
    def __init__(self, context: OpContext, matmul: GroupedMatmul) -> None:
        super().__init__()
        self._context, self._matmul = context, matmul
        self._merged_weights: list[tuple[Tensor, _Merge]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.baddbmm and len(args) == 3 and isinstance(args[0], nn.Parameter):
            merged = func(*args, **kwargs)
            self._merged_weights.append((merged, partial(func, *args, **kwargs)))
            return merged
        if func is torch.histc and kwargs == {"bins": 1, "min": 0, "max": 0} and args[0].is_cuda:
            # This counts the tokens of a rank's only expert, but equal bounds make torch read the data's own.
            return (args[0] == 0).sum().view(1)
        is_plain = [key for key, value in kwargs.items() if value is not None] == ["offs"] and len(args) == 2
        if is_plain and getattr(func, "__name__", "") in _GROUPED_MM and (args[0].ndim, args[1].ndim) == (2, 3):
            return self._context.keep(self._multiply, args[0], args[1], kwargs["offs"])
        return func(*args, **kwargs)

    def _multiply(self, input: Tensor, stack: Tensor, offs: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self._matmul.multiply(input, stack, offs)
        weight = compat.view_base(stack)
        merge = next((merge for merged, merge in self._merged_weights if merged is weight), None)
        if (weight.is_leaf or merge) and weight.ndim == 3 and weight.is_contiguous():
            for transposed, view in ((False, weight), (True, weight.mT)):
                if (view.shape, view.stride()) == (stack.shape, stack.stride()):
                    return _GroupedLinear.apply(input, weight, offs, transposed, merge, self._matmul, self._context)
        return _GroupedLinear.apply(input, stack, offs, False, None, self._matmul, self._context)


class _GroupedLinear(torch.autograd.Function):
    """Multiplies each expert's rows of the input by its matrix or, with `transposed`, by that matrix's transpose.

    With `merge`, the weight is that function's result, and is not saved. Only a leaf's gradient is deferred.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        offs: Tensor,
        transposed: bool,
        merge: _Merge | None,
        matmul: GroupedMatmul,
        context: OpContext,
    ) -> Tensor:
        ctx.leaf, ctx.merge = weight if weight.is_leaf and weight.requires_grad else None, merge
        ctx.transposed, ctx.matmul, ctx.context = transposed, matmul, context
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, None if merge else weight, offs)
        return matmul.multiply(input, weight.mT if transposed else weight, offs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, offs = ctx.saved_tensors
        grad = grad.contiguous()
        grad_input = grad_weight = None
        if ctx.needs_input_grad[0]:
            weight = ctx.merge() if ctx.merge else weight
            grad_input = ctx.matmul.multiply(grad, weight if ctx.transposed else weight.mT, offs)
            del weight
        if ctx.needs_input_grad[1]:
            left, right = (grad, input.detach()) if ctx.transposed else (input.detach(), grad)
            if ctx.leaf is None:
                grad_weight = ctx.matmul.weight_grad(left, right, offs)
            else:
                ctx.context.defer(partial(ctx.matmul.accumulate_weight_grad, ctx.leaf, left, right, offs))
        return grad_input, grad_weight, None, None, None, None, None
