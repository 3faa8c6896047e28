"""Compile blocks, with the weight gradients of their linear layers still put off until W.

    forward:   output = tap(input @ weight.detach().T, input, ticket)
    backward:  ticket.grad = queue_product(grad_output, input, ticket)

The compiler sees all but `queue_product`. A layer's ticket is an input of the graph, so one graph serves all like
blocks. Its value says whose gradient is meant, and its own gradient keeps the op from being dropped as dead code.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.pytorch_utils import Conv1D

from fullpipe.backward import deferred
from fullpipe.backward.embedding import RowLookup
from fullpipe.backward.grouped import DeferredExperts
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap

# Not every backend will do: one that replays recorded kernels would skip `queue_product`.
_BACKENDS = ("inductor", "aot_eager")
# torch's 8 are soon used up by training and evaluation, with and without a mask, at fixed and changing sizes.
_MOST_GRAPHS = 64

_Forward = Callable[..., Any]
_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = count()


def choose_backend(compile: bool | str, device: torch.device) -> str | None:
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
    compat.prefer_oldest_graph()  # a recomputed block must run the same graph again, or it would save other tensors
    run, distinct = torch.compile(_with_own_cache(_run), backend=backend), nn.ModuleList(blocks)
    for name, layer in distinct.named_modules():
        if find_wrapper(layer, deferred.DeferredLinear):
            # A LoRA matrix's gradient is too cheap to defer: queueing it would take the host longer than the device.
            wrap(layer, _TappedLinear(layer, defers={"lora_A", "lora_B"}.isdisjoint(name.split("."))))
        elif find_wrapper(layer, RowLookup) or find_wrapper(layer, DeferredExperts):
            wrap(layer, _Untraced())
    for block in distinct.children():
        wrap(block, _Compiled(run))


def _with_own_cache(function: Any) -> _Forward:
    """torch keeps graphs with the code object, where those of earlier pipelines would count against the limit."""
    return FunctionType(function.__code__.replace(), function.__globals__)


@dataclass
class _Compiled(Wrapper):
    run: _Forward

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
            return self.inner(*args, **kwargs)  # each block reads the cache at its own index: none would share a graph
        with compat.compiler_settings(_MOST_GRAPHS):
            return self.run(self.inner, args, kwargs)


def _run(forward: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class _Untraced(Wrapper):
    """Tables and experts stay outside the graph, since their backward passes write to `.grad` themselves."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


class _TappedLinear(Wrapper):
    def __init__(self, layer: nn.Module, defers: bool) -> None:
        self.defers = defers
        _layers[number := next(_numbers)] = layer
        self.ticket = torch.tensor([number], dtype=torch.float64, device="cpu", requires_grad=True)

    def forward(self, input: Tensor) -> Any:
        layer, weight = self.module, self.module.weight
        deferring = self.defers and torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf
        matrix = weight.detach() if deferring else weight
        output = nn.functional.linear(input, matrix.t() if isinstance(layer, Conv1D) else matrix, layer.bias)
        return _Tap.apply(output, input.detach(), self.ticket) if deferring else output


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, ticket: Tensor) -> Tensor:
        ctx.save_for_backward(input, ticket)
        return output.clone()  # so that the model may change it in place; Inductor drops the copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        input, ticket = ctx.saved_tensors
        return grad, None, torch.ops.fullpipe.queue_product(grad, input, ticket)


def _queue_product(grad: Tensor, input: Tensor, ticket: Tensor) -> Tensor:
    layer = _layers[int(ticket)]
    # Inductor writes other values into these buffers once the op returns, so what waits for W is a copy.
    grads, inputs = (
        tensor.detach().to(grad.dtype, copy=deferred.is_split()).reshape(-1, tensor.shape[-1])
        for tensor in (grad, input)
    )
    pair = (inputs, grads) if isinstance(layer, Conv1D) else (grads, inputs)
    deferred.defer(partial(deferred.accumulate_weight_grad, layer.weight, *pair))
    return torch.zeros_like(ticket)


# A GPU waits for the host if this op is slow, and `torch.library.custom_op` would wrap it in much more Python.
torch.library.define("fullpipe::queue_product", "(Tensor grad, Tensor input, Tensor ticket) -> Tensor")
torch.library.impl("fullpipe::queue_product", "default", _queue_product)
torch.library.register_fake("fullpipe::queue_product", lambda grad, input, ticket: torch.empty_like(ticket))
