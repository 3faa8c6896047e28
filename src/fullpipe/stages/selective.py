"""Selective recomputation: a block keeps the results of its matmuls and attention, and repeats only the ops between.

    first run    norm -> [q_proj] -> rotary -> [attention] -> [o_proj] -> add -> norm -> [up_proj] -> act -> [down_proj]
    second run   norm ->  kept    -> rotary ->  kept       ->  kept    -> add -> norm ->  kept     -> act

The calls in brackets are *kept*, and the second run skips them. What such a call saves of its own inputs is dropped,
and taken from the inputs that the second run hands it. Whatever else it saves stays. So a kept call may be anything,
such as a linear layer with its adapter and its all-reduce, or a compiled graph.
"""

import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fullpipe.models import compat
from fullpipe.models.adapters.layers import is_linear
from fullpipe.models.op_context import OpContext, op_context
from fullpipe.models.randomness import generator_of
from fullpipe.models.tensors import iter_tensors
from fullpipe.models.wrapping import Around, wrap
from fullpipe.stages.recompute import Checkpoint, SavedTensor, SavedValue, Slot

_MATMULS = frozenset(
    {
        *(getattr(owner, name) for owner in (torch, Tensor) for name in ("mm", "bmm", "addmm", "baddbmm", "matmul")),
        *(Tensor.__matmul__, torch.einsum, nn.functional.linear, nn.functional.scaled_dot_product_attention),
    }
)


def install(module: nn.Module, whole: Container[nn.Module] = ()) -> None:
    """Makes each linear layer in a block, and each module in `whole`, one kept call with all its present wrappers."""
    if is_linear(module) or module in whole:
        wrap(module, Around(OpContext.keep, op_context(module)))
    else:
        for child in module.children():
            install(child, whole)


class _KeepMatmuls(TorchFunctionMode):
    """Keeps the matmuls and the attention that a model's own code calls."""

    def __init__(self, context: OpContext) -> None:
        super().__init__()
        self._context = context

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _MATMULS and torch.is_grad_enabled() and "out" not in (kwargs or ()):
            return self._context.keep(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


class _InputSlot(Slot):
    """The slot of a saved tensor that is a view of a kept call's input."""

    def __init__(self, tensor: Tensor, checkpoint: Checkpoint) -> None:
        super().__init__(tensor, checkpoint)
        self._strides = tensor.stride()

    def fill_from(self, input: Tensor) -> None:
        self.value = input.detach().as_strided(self.shape_and_dtype[0], self._strides)


@dataclass
class _KeptCall:
    layouts: list[Any]  # of its inputs
    slots: list[tuple[weakref.ref[_InputSlot], int]] = field(default_factory=list)  # each with its input's index
    result: SavedValue = field(init=False)
    rng_state: Tensor | None = None  # after it, if it drew from the generator


class SelectiveCheckpoint(Checkpoint):
    def run(self, input: Any) -> Any:
        self._calls: list[_KeptCall] = []
        self._running: tuple[_KeptCall, list[Tensor]] | None = None
        self._num_needed = 0  # the calls that precede a dropped tensor, which may depend on their results
        with self._keeping(self._record):
            output = super().run(input)
        for call in self._calls[self._num_needed :]:
            call.result.forget()
        return output

    def _pack(self, tensor: Tensor) -> Slot | SavedTensor:
        if self._running is None:
            self._num_needed = len(self._calls)
            return super()._pack(tensor)
        call, inputs = self._running
        for index, input in enumerate(inputs):
            if _is_view_of(tensor, input):
                self._num_needed = len(self._calls)
                slot = _InputSlot(tensor, self)
                call.slots.append((weakref.ref(slot), index))
                return slot
        return self._save(tensor)

    def _run_again(self, input: Any) -> None:
        self._calls.reverse()
        with self._keeping(self._replay):
            super()._run_again(input)
        self._calls.clear()

    @contextmanager
    def _keeping(self, handle: Callable[..., Any]) -> Iterator[None]:
        """Passes each outermost kept call to `handle`. Within one, nothing is watched, which would only cost time."""
        context, mode = self._context, _KeepMatmuls(self._context)

        def keeper(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with context.override(keeper=None), compat.suspend_function_mode(mode):
                return handle(function, args, kwargs)

        with context.override(selective=True, keeper=keeper), mode:
            yield

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, generator = list(iter_tensors((args, kwargs))), generator_of(self._device)
        call, before = _KeptCall(_layouts(inputs)), generator.get_state()
        self._running = call, inputs
        try:
            result = function(*args, **kwargs)
        finally:
            self._running = None
        after = generator.get_state()
        call.result = SavedValue(result, self._save)
        call.rng_state = None if before.equal(after) else after
        self._calls.append(call)
        return result

    def _replay(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = list(iter_tensors((args, kwargs)))
        if not self._calls or self._calls[-1].layouts != _layouts(inputs):
            raise self.other_work_error()
        call = self._calls.pop()
        for reference, index in call.slots:
            if slot := reference():
                slot.fill_from(inputs[index])
        if call.result.is_modified:  # the model has overwritten it, as `ReLU(inplace=True)` does
            with self._context.override(saves_left=0):
                return function(*args, **kwargs)
        if call.rng_state is not None:  # so that later dropout draws the same masks
            generator_of(self._device).set_state(call.rng_state)
        return call.result.restore()


def _is_view_of(view: Tensor, tensor: Tensor) -> bool:
    """Returns whether `view` is `tensor` reshaped or transposed. The queries and keys of one projection are not."""
    if view is tensor:
        return view.layout == torch.strided
    is_alike = (view.numel(), view.dtype, view.layout) == (tensor.numel(), tensor.dtype, torch.strided)
    if not is_alike or tensor.layout != torch.strided or view.storage_offset() != tensor.storage_offset():
        return False
    return view.untyped_storage() is tensor.untyped_storage()


def _layouts(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()) for tensor in tensors]
