"""Defers the weight gradients of linear layers to W from within a compiled graph.

    forward:   output = tap(input @ weight.detach().T, input, layer_id)
    backward:  layer_id.grad = defer_weight_grad(grad_output, input, layer_id)

The compiler sees all but `defer_weight_grad`. A layer's id is a tensor and an input of the graph, so one graph serves
all like blocks. Its value says whose gradient is meant, and its own gradient keeps the op from being dropped as dead.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.backward.deferred import DeferredLinear, accumulate_weight_grad
from fullpipe.models import compat
from fullpipe.models.op_context import OpContext, context_by_number
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap

_IDS_PER_CONTEXT = 1 << 20  # a layer's id is its context's number times this, plus its index in that context


def tap_linears(blocks: nn.Module) -> None:
    """Makes the linear layers that defer their weight gradients do so in a compiled graph too."""
    for name, layer in blocks.named_modules():
        if linear := find_wrapper(layer, DeferredLinear):
            # A LoRA matrix's gradient is too cheap to defer: queueing it would take the host longer than the device.
            defers = {"lora_A", "lora_B"}.isdisjoint(name.split("."))
            wrap(layer, _TappedLinear(layer, linear.context, defers))


def options_that_keep_operands() -> dict[str, Any]:
    """Returns the options under which Inductor never overwrites a tensor that `defer_weight_grad` has queued."""
    return {
        "allow_buffer_reuse": False,  # the caching allocator reuses a buffer instead, once W has let go of it
        "inplace_buffers": False,
        "post_grad_custom_post_pass": compat.inductor_pass(_defer_last, __file__),
    }


def _defer_last(graph: fx.Graph) -> None:
    """Moves each `defer_weight_grad` to the graph's end, as Inductor may scatter into a tensor after its last use.

    The scheduler runs later, and moves them forward again to free their operands.
    """
    nodes = list(graph.nodes)
    moved = graph.find_nodes(op="call_function", target=torch.ops.fullpipe.defer_weight_grad.default)
    for node in nodes[:-1]:
        if node in moved or any(source in moved for source in node.all_input_nodes):
            moved.append(node)
            nodes[-1].prepend(node)


class _TappedLinear(Wrapper):
    """The traceable forward of a linear layer. With `defers`, its backward queues the weight gradient for W."""

    def __init__(self, layer: nn.Module, context: OpContext, defers: bool) -> None:
        self.defers = defers
        layer_id = context.number * _IDS_PER_CONTEXT + len(context.compiled_linears)
        context.compiled_linears.append(layer)
        self.layer_id = torch.tensor([layer_id], dtype=torch.float64, device="cpu", requires_grad=True)

    def forward(self, input: Tensor) -> Any:
        if self.defers and not torch.compiler.is_compiling():
            return self.inner(input)
        layer, weight = self.module, self.module.weight
        deferring = self.defers and torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf
        matrix = weight.detach() if deferring else weight
        output = nn.functional.linear(input, matrix.t() if isinstance(layer, Conv1D) else matrix, layer.bias)
        return _Tap.apply(output, input.detach(), self.layer_id) if deferring else output


class _Tap(torch.autograd.Function):
    """Passes a linear layer's output through, and shows its gradient to `defer_weight_grad`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, layer_id: Tensor) -> Tensor:
        ctx.save_for_backward(input, layer_id)
        return output.clone()  # so that the model may change it in place; Inductor drops the copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        input, layer_id = ctx.saved_tensors
        # As matrices, they are the very buffers that the matmuls read and wrote.
        grad_2d, input_2d = grad.reshape(-1, grad.shape[-1]), input.reshape(-1, input.shape[-1])
        return grad, None, torch.ops.fullpipe.defer_weight_grad(grad_2d, input_2d, layer_id)


def _defer_weight_grad(grad: Tensor, input: Tensor, layer_id: Tensor) -> Tensor:
    number, index = divmod(int(layer_id), _IDS_PER_CONTEXT)
    context = context_by_number(number)
    layer: Any = context.compiled_linears[index]
    grad, input = grad.detach(), input.detach().to(grad.dtype)
    factors = (input, grad) if isinstance(layer, Conv1D) else (grad, input)
    context.defer(partial(accumulate_weight_grad, layer.weight, *factors))
    return torch.zeros_like(layer_id)


# A GPU waits for the host if this op is slow, and `torch.library.custom_op` would wrap it in much more Python.
torch.library.define("fullpipe::defer_weight_grad", "(Tensor grad, Tensor input, Tensor layer_id) -> Tensor")
torch.library.impl("fullpipe::defer_weight_grad", "default", _defer_weight_grad)
torch.library.register_fake("fullpipe::defer_weight_grad", lambda grad, input, layer_id: torch.empty_like(layer_id))
