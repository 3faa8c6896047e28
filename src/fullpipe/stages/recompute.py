"""Activation checkpointing: a recomputed block keeps only its input, and runs its forward again in B."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.op_context import OpContext
from fullpipe.models.tensors import iter_tensors, map_tensors
from fullpipe.stages.global_state import seed_dropout
from fullpipe.stages.stage import StageSpec

_PLACEHOLDER = torch.empty(0)  # stands for each tensor of a block's input


def run_block(
    block: Callable[[Any], Any], input: Any, context: OpContext, stage: StageSpec, seed: int, index: int
) -> Any:
    """Returns `block(input)`, with dropout seeded by `seed` and `index`, and checkpointed if the stage says so."""
    seed_dropout(stage.device, seed, index)
    if not (index in stage.recomputed and torch.is_grad_enabled()):
        return block(input)
    checkpoint = _Checkpoint(block, input, context, stage.device, seed, index)
    with saved_tensors_hooks(checkpoint.pack, checkpoint.unpack):
        return block(input)


class SavedTensor:
    """A tensor that is saved for the backward pass. Under hooks autograd misses in-place changes, so this checks."""

    rebuild: Callable[[], Tensor]  # defined by a subclass that sets `tensor` to None

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._saved_version, self.was_modified = compat.version_of(tensor), False

    @property
    def is_modified(self) -> bool:
        return self.was_modified if self.tensor is None else compat.version_of(self.tensor) != self._saved_version

    def unpack(self) -> Tensor:
        if self.is_modified:
            raise FullpipeError("a tensor that the backward pass needs was changed in place; change a copy of it.")
        return self.rebuild() if self.tensor is None else self.tensor


class _Slot:
    """What autograd holds in place of a saved tensor. Recomputation gives it its `value`."""

    value: Tensor

    def __init__(self, tensor: Tensor) -> None:
        self.shape_and_dtype = tensor.shape, tensor.dtype


class _Checkpoint:
    """The saved-tensor hooks of one call of a block: they drop its activations, and recompute them on first use."""

    def __init__(
        self, block: Callable[[Any], Any], input: Any, context: OpContext, device: torch.device, seed: int, index: int
    ) -> None:
        self._block, self._index = block, index
        self._device, self._seed = device, seed
        self._context = context
        save = context.pack_activation or SavedTensor
        self._saved_inputs = [(save(tensor), tensor.requires_grad) for tensor in iter_tensors(input)]
        self._input_structure = map_tensors(lambda tensor: _PLACEHOLDER, input)
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._slots: list[weakref.ref[_Slot]] = []

    def pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def unpack(self, slot: _Slot) -> Tensor:
        if not hasattr(slot, "value"):
            self._recompute()
        if not hasattr(slot, "value") or (slot.value.shape, slot.value.dtype) != slot.shape_and_dtype:
            raise FullpipeError(f"block {self._index} did other work when it ran again; do not recompute it.")
        return slot.value

    def _recompute(self) -> None:
        saved_inputs, self._saved_inputs = self._saved_inputs, []
        if any(saved.is_modified for saved, _ in saved_inputs):
            raise FullpipeError(f"the input of block {self._index} was changed in place; do not recompute that block.")
        seed_dropout(self._device, self._seed, self._index)  # for the same dropout masks
        tensors = (saved.unpack().requires_grad_(requires_grad) for saved, requires_grad in saved_inputs)
        with (
            self._context.override(recomputing=True, saves_left=len(self._slots)),
            torch.enable_grad(),
            torch.autocast(self._device.type, *self._autocast),
            saved_tensors_hooks(self._fill_next_slot, lambda tensor: tensor),
        ):
            self._block(map_tensors(lambda placeholder: _as_non_leaf(next(tensors)), self._input_structure))

    def _fill_next_slot(self, tensor: Tensor) -> Tensor:
        context = self._context
        if context.saves_left:
            slot = self._slots[-context.saves_left]()
            context.saves_left -= 1
            if slot is not None:
                slot.value = tensor.detach()
        return tensor.detach()


class _NonLeaf(torch.autograd.Function):
    """Makes an input neither a leaf nor a view, as in the first run. Autocast and torch.compile tell those apart."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()


_as_non_leaf = compat.fast_apply(_NonLeaf)


def has_gradient_checkpointing(model: nn.Module) -> bool:
    return any(vars(module).get("gradient_checkpointing") for module in model.modules())


def disable_gradient_checkpointing(model: nn.Module) -> None:
    """Turns transformers' own checkpointing off, under which a recomputed block would run a third time."""
    for module in model.modules():
        if vars(module).get("gradient_checkpointing"):
            vars(module)["gradient_checkpointing"] = False
