"""Compiles blocks with torch.compile, while the weight gradients of their linear layers are still deferred to W.

    forward:   output = tap(input @ weight.detach().T, input, layer_id)
    backward:  layer_id.grad = defer_weight_grad(grad_output, input, layer_id)

The compiler sees all but `defer_weight_grad`. A layer's id is a tensor and an input of the graph, so one graph serves
all like blocks. Its value says whose gradient is meant, and its own gradient keeps the op from being dropped as dead.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.pytorch_utils import Conv1D

from fullpipe.backward.deferred import DeferredLinear, accumulate_weight_grad
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.op_context import OpContext, context_by_number
from fullpipe.models.wrapping import Around, Within, Wrapper, find_wrapper, wrap

# Not every backend will do: one that replays recorded kernels would skip `defer_weight_grad`.
_BACKENDS = ("inductor", "aot_eager")
# torch's 8 are soon used up by training and evaluation, with and without a mask, at fixed and changing sizes.
_RECOMPILE_LIMIT = 64
_IDS_PER_CONTEXT = 1 << 20  # a layer's id is its context's number times this, plus its index in that context

_Forward = Callable[..., Any]


def choose_backend(compile: bool | str, device: torch.device) -> str | None:
    """Returns the torch.compile backend that the `compile` option selects, or None. Raises if it cannot be used."""
    if compile is False:
        return None
    backend = "inductor" if compile is True else compile
    if backend not in _BACKENDS:
        raise FullpipeError(f"compile={compile!r} is not supported; use True, False, 'inductor' or 'aot_eager'.")
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if backend == "inductor" and device.type == "cpu" and not shutil.which(compiler):
        raise FullpipeError(f"compiling for a CPU needs {compiler!r}, which was not found; install it, or set CXX.")
    return backend


def install(blocks: Iterable[nn.Module], backend: str) -> None:
    """Compiles these blocks. Call it before tensor or expert parallelism wraps their layers."""
    compat.prefer_oldest_graph()  # a recomputed block must run the same graph again, or it would save other tensors
    # torch caches graphs on a function's code. With a copy, those of earlier pipelines do not count to the limit.
    compiled_call = torch.compile(FunctionType(_call.__code__.replace(), _call.__globals__), backend=backend)
    distinct_blocks = nn.ModuleList(blocks)
    for name, layer in distinct_blocks.named_modules():
        if linear := find_wrapper(layer, DeferredLinear):
            # A LoRA matrix's gradient is too cheap to defer: queueing it would take the host longer than the device.
            defers = {"lora_A", "lora_B"}.isdisjoint(name.split("."))
            wrap(layer, _TappedLinear(layer, linear.context, defers))
        elif find_wrapper(layer, Within):
            # Embeddings and experts stay outside the graph, since their backward passes write to `.grad` themselves.
            wrap(layer, Around(_call_untraced))
    for block in distinct_blocks.children():
        wrap(block, Around(_run_compiled, compiled_call))


def _run_compiled(compiled_call: _Forward, forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)  # each block reads the cache at its own index: none would share a graph
    with compat.patch_recompile_limit(_RECOMPILE_LIMIT):
        return compiled_call(forward, args, kwargs)


def _call(forward: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_untraced(forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class _TappedLinear(Wrapper):
    """The traceable forward of a linear layer. With `defers`, its backward queues the weight gradient for W."""

    def __init__(self, layer: nn.Module, context: OpContext, defers: bool) -> None:
        self.defers = defers
        layer_id = context.number * _IDS_PER_CONTEXT + len(context.compiled_linears)
        context.compiled_linears.append(layer)
        self.layer_id = torch.tensor([layer_id], dtype=torch.float64, device="cpu", requires_grad=True)

    def forward(self, input: Tensor) -> Any:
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
        return grad, None, torch.ops.fullpipe.defer_weight_grad(grad, input, layer_id)


def _defer_weight_grad(grad: Tensor, input: Tensor, layer_id: Tensor) -> Tensor:
    number, index = divmod(int(layer_id), _IDS_PER_CONTEXT)
    context = context_by_number(number)
    layer: Any = context.compiled_linears[index]
    # Inductor writes other values into these buffers once the op returns, so what waits for W is a copy.
    waits = context.weight_grad_jobs is not None
    grad_2d, input_2d = (t.detach().to(grad.dtype, copy=waits).reshape(-1, t.shape[-1]) for t in (grad, input))
    factors = (input_2d, grad_2d) if isinstance(layer, Conv1D) else (grad_2d, input_2d)
    context.defer(partial(accumulate_weight_grad, layer.weight, *factors))
    return torch.zeros_like(layer_id)


# A GPU waits for the host if this op is slow, and `torch.library.custom_op` would wrap it in much more Python.
torch.library.define("fullpipe::defer_weight_grad", "(Tensor grad, Tensor input, Tensor layer_id) -> Tensor")
torch.library.impl("fullpipe::defer_weight_grad", "default", _defer_weight_grad)
torch.library.register_fake("fullpipe::defer_weight_grad", lambda grad, input, layer_id: torch.empty_like(layer_id))
