"""Activation checkpointing: a recomputed block keeps only its input, and runs its forward again in R or B."""

import weakref
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.op_context import OpContext
from fullpipe.models.tensors import iter_tensors, map_tensors
from fullpipe.stages.global_state import seed_dropout

_PLACEHOLDER = torch.empty(0)  # stands for each tensor of a saved value
_unpack = methodcaller("unpack")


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


class SavedValue:
    """A tensor, or a nest of them, that a block's second run starts from."""

    def __init__(self, value: Any, save: Callable[[Tensor], SavedTensor]) -> None:
        tensors = list(iter_tensors(value))
        self._structure = map_tensors(lambda tensor: _PLACEHOLDER, value)
        self._saved = list(map(save, tensors))
        self._likes = [(tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad) for tensor in tensors]

    @property
    def is_modified(self) -> bool:
        return any(saved.is_modified for saved in self._saved)

    def forget(self) -> None:
        """Frees the tensors. Zeros then stand in for them."""
        self._saved = []

    def restore(self) -> Any:
        """Returns the value as part of a new graph."""
        zeros = (torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device, _ in self._likes)
        tensors = zip(map(_unpack, self._saved) if self._saved else zeros, self._likes, strict=True)
        restored = (_as_non_leaf(tensor.requires_grad_()) if like[-1] else tensor for tensor, like in tensors)
        return map_tensors(lambda placeholder: next(restored), self._structure)


class Slot:
    """What autograd holds in place of a saved tensor. Recomputation gives it its `value`."""

    value: Tensor

    def __init__(self, tensor: Tensor, checkpoint: "Checkpoint") -> None:
        self.shape_and_dtype, self._checkpoint = (tensor.shape, tensor.dtype), checkpoint

    def unpack(self) -> Tensor:
        if not hasattr(self, "value"):
            self._checkpoint.recompute()
        if not hasattr(self, "value") or (self.value.shape, self.value.dtype) != self.shape_and_dtype:
            raise self._checkpoint.other_work_error()
        return self.value


class Checkpoint:
    """One call of a block, whose activations are dropped and recomputed on demand. Its graph keeps it alive."""

    def __init__(
        self, block: Callable[[Any], Any], context: OpContext, device: torch.device, seed: int, index: int
    ) -> None:
        self._block, self._index = block, index
        self._device, self._seed = device, seed
        self._context = context
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._input: SavedValue | None = None
        self._slots: list[weakref.ref[Slot]] = []

    def run(self, input: Any) -> Any:
        """Runs the block for the first time."""
        self._input = SavedValue(input, self._save)
        with saved_tensors_hooks(self._pack, _unpack):
            return self._block(input)

    def recompute(self) -> None:
        """Runs the block for the second time, unless it has."""
        input, self._input = self._input, None
        if input is None:
            return
        if input.is_modified:
            raise FullpipeError(f"the input of block {self._index} was changed in place; do not recompute that block.")
        seed_dropout(self._device, self._seed, self._index)  # for the same dropout masks
        with (
            self._context.override(recomputing=True, saves_left=len(self._slots)),
            torch.enable_grad(),
            torch.autocast(self._device.type, *self._autocast),
            saved_tensors_hooks(self._fill_next_slot, lambda tensor: tensor),
        ):
            self._run_again(input.restore())

    def other_work_error(self) -> FullpipeError:
        return FullpipeError(f"block {self._index} did other work when it ran again; do not recompute it.")

    def _run_again(self, input: Any) -> None:
        self._block(input)

    def _save(self, tensor: Tensor) -> SavedTensor:
        saved: SavedTensor = (self._context.pack_activation or SavedTensor)(tensor)
        return saved

    def _pack(self, tensor: Tensor) -> Slot | SavedTensor:
        slot = Slot(tensor, self)
        self._slots.append(weakref.ref(slot))
        return slot

    def _fill_next_slot(self, tensor: Tensor) -> Tensor:
        context, value = self._context, tensor.detach()
        if context.saves_left:
            slot = self._slots[-context.saves_left]()
            context.saves_left -= 1
            if slot is not None:
                slot.value = value
        return value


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
