"""Run a block, keeping either its activations or only what is needed to compute them again in B."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fullpipe.errors import FullpipeError
from fullpipe.features.offload import activations as offload
from fullpipe.models import compat
from fullpipe.models.randomness import reseed
from fullpipe.models.tensors import iter_tensors, map_tensors

# How many tensors the block that is running again has yet to save. Not thread-local: see `deferred._queue`.
_missing, _again = 0, False
_PLACE = torch.empty(0)  # stands for each tensor of a block's input


def run_block(call: Callable[[Any], Any], input: Any, device: torch.device, seed: int, index: int, again: bool) -> Any:
    reseed(device, seed, index)
    if not (again and torch.is_grad_enabled()):
        return call(input)
    run = _Run(call, input, device, seed, index)
    with saved_tensors_hooks(run.forget, run.recall):
        return call(input)


def ends_rerun(saves: int) -> bool:
    """Whether an op that saves this many tensors is the last to save any in a second run, which needs no result of it.

    torch's own checkpoint stops there by raising, which would cut the model's hooks short.
    """
    return _missing == saves


def is_running_again() -> bool:
    return _again


class _Slot:
    """What autograd holds in place of a saved tensor."""

    value: Tensor

    def __init__(self, like: Tensor) -> None:
        self.form = like.shape, like.dtype


class _Run:
    def __init__(self, call: Callable[[Any], Any], input: Any, device: torch.device, seed: int, index: int) -> None:
        self._call, self._device, self._seed, self._index = call, device, seed, index
        self._input = [(offload.save(tensor), tensor.requires_grad) for tensor in iter_tensors(input)]
        self._form = map_tensors(lambda tensor: _PLACE, input)
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._slots: list[weakref.ref[_Slot]] = []

    def forget(self, tensor: Tensor) -> _Slot:
        self._slots.append(weakref.ref(slot := _Slot(tensor)))
        return slot

    def recall(self, slot: _Slot) -> Tensor:
        if not hasattr(slot, "value"):
            self._run_again()
        if not hasattr(slot, "value") or (slot.value.shape, slot.value.dtype) != slot.form:
            raise FullpipeError(f"block {self._index} did other work when it ran again; do not recompute it.")
        return slot.value

    def _run_again(self) -> None:
        global _missing, _again
        if any(saved.is_changed for saved, _ in self._input):
            raise FullpipeError(f"the input of block {self._index} was changed in place; do not recompute that block.")
        reseed(self._device, self._seed, self._index)  # for the same dropout masks
        _missing, tensors = len(self._slots), (saved().requires_grad_(wanted) for saved, wanted in self._input)
        try:
            _again = True
            autocast = torch.autocast(self._device.type, *self._autocast)
            with torch.enable_grad(), autocast, saved_tensors_hooks(self._fill, lambda tensor: tensor):
                self._call(map_tensors(lambda place: _as_result(next(tensors)), self._form))
        finally:
            _missing, _again, self._input = 0, False, []

    def _fill(self, tensor: Tensor) -> Tensor:
        global _missing
        if _missing and (slot := self._slots[-_missing]()) is not None:
            slot.value = tensor.detach()
        _missing = max(0, _missing - 1)
        return tensor.detach()


# Autograd calls these from within a compiled block wherever its graph breaks.
compat.never_compile(_Run.forget, _Run._fill, _Slot.__init__)


class _Result(torch.autograd.Function):
    """Neither a leaf nor a view, as in the first run. Autocast and torch.compile treat those differently."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()


_as_result = compat.quick_apply(_Result)


def has_gradient_checkpointing(model: nn.Module) -> bool:
    """Whether `gradient_checkpointing_enable()` was called on it."""
    return any(vars(module).get("gradient_checkpointing") for module in model.modules())


def disable_gradient_checkpointing(model: nn.Module) -> None:
    """Turn the model's own checkpointing off, or its blocks would run a third time."""
    for module in model.modules():
        if vars(module).get("gradient_checkpointing"):
            vars(module)["gradient_checkpointing"] = False
