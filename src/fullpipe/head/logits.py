"""Logits that look like a full tensor to the model's own loss code, but are not computed until their use is known.

Shifts and flattening act on the hidden state. Casts, scaling and soft caps are recorded. Cross entropy then runs in
chunks. Any other operation materializes the full logits first, so it is right at the price of their memory.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.backward.graph import ANCHOR
from fullpipe.head import chunks
from fullpipe.head.chunks import LogitsRecipe, LossState
from fullpipe.models.tensors import map_tensors

_METADATA_METHODS = {"size", "dim", "numel", "is_floating_point", "__len__"}
_METADATA_GETTERS = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")]
_CASTS = {"float", "double", "bfloat16", "to", "type", "contiguous"}
_SAVE_RESULT = {"tanh", "sigmoid"}
_ELEMENTWISE = _CASTS | _SAVE_RESULT | {"clone", "clamp", "mul", "div", "__mul__", "__rmul__", "__truediv__"}


class LazyLogits(Tensor):
    """Logits that are not computed yet. The tensor itself is one NaN, expanded to their shape."""

    _hidden: Tensor
    _recipe: LogitsRecipe
    _loss_state: LossState
    _materialize: Callable[[], Tensor]
    _full: Tensor | None
    _derived: list["weakref.ref[LazyLogits]"]

    @staticmethod
    def create(
        hidden: Tensor, recipe: LogitsRecipe, loss_state: LossState, materialize: Callable[[], Tensor] | None = None
    ) -> "LazyLogits":
        """Returns the lazy logits of `hidden`. If needed in full, they come from `materialize` or the recipe."""
        logits: LazyLogits = _Placeholder.apply(ANCHOR if recipe.differentiable else None, hidden, recipe)
        logits = logits.as_subclass(LazyLogits)
        logits._hidden, logits._recipe = hidden, recipe
        logits._loss_state = loss_state
        logits._materialize = materialize or (lambda: _full_logits(recipe, hidden))
        logits._full, logits._derived = None, []
        return logits

    def full_tensor(self) -> Tensor:
        """Returns the logits as an ordinary tensor, with the whole vocabulary on every rank."""
        if self._full is None:
            with torch.set_grad_enabled(self._recipe.differentiable):
                full = self._materialize()
            if self._full is None:  # materializing the logits that these derive from materializes these too
                self._full = full
            # From here on the model may change them in place, which earlier results must not see.
            for reference in self._derived:
                if (derived := reference()) is not None:
                    derived.full_tensor()
        return self._full

    def lazy_source(self) -> tuple[Tensor, LogitsRecipe] | None:
        """Returns the hidden state and the recipe that give these logits, or None if they cannot stay lazy."""
        return (self._hidden, self._recipe) if self._can_stay_lazy() else None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _METADATA_METHODS or func in _METADATA_GETTERS:
            return super().__torch_function__(func, types, args, kwargs)
        logits = args[0] if args else None
        if isinstance(logits, LazyLogits) and logits._can_stay_lazy():
            if func is nn.functional.cross_entropy:
                result = logits._chunked_cross_entropy(*args[1:], **kwargs)
            else:
                result = logits._apply_lazily(func, name, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = map_tensors(materialize_logits, (args, kwargs))
        return func(*args, **kwargs)

    def _can_stay_lazy(self) -> bool:
        return self._full is None and (torch.is_grad_enabled() or not self._recipe.differentiable)

    def _apply_lazily(self, func: Callable[..., Tensor], name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Returns `func(self, *args, **kwargs)` as lazy logits, or None if that operation needs the full ones."""

        def step(logits: Tensor) -> Tensor:
            return func(logits, *args, **kwargs)

        def materialize() -> Tensor:
            full = self.full_tensor()
            derived = reference()
            return step(full) if derived is None or derived._full is None else derived._full

        hidden: Tensor | None = self._hidden
        recipe: LogitsRecipe | None = self._recipe
        operands = (*args, *kwargs.values())
        if name in _ELEMENTWISE and all(map(_is_constant, operands)):
            recipe = self._recipe_with(step, name, operands)
            if recipe and any(isinstance(operand, Tensor) for operand in operands):
                recipe = replace(recipe, reads_tensors=True)
        else:
            hidden = self._rearrange_hidden(name, args, kwargs)
        if hidden is None or recipe is None:
            return None
        result = LazyLogits.create(hidden, recipe, self._loss_state, materialize)
        reference = weakref.ref(result)
        self._derived.append(reference)
        return result

    def _recipe_with(self, step: Callable[[Tensor], Tensor], name: str, operands: Any) -> LogitsRecipe | None:
        """Returns the recipe with one more elementwise step, or None if its result is no float on the same device."""
        recipe = self._recipe
        sample = torch.zeros(1, 1, dtype=recipe.dtype, device=self.device)
        result = step(sample)
        if result is sample:
            return recipe
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.device != sample.device:
            return None
        keeps_values = name in (*_CASTS, "clone") and result.dtype in (recipe.dtype, torch.float32)
        scaling = recipe.scaling if keeps_values else recipe.scaling and recipe.scaling.followed_by(name, operands)
        return replace(
            recipe,
            steps=(*recipe.steps, step),
            dtype=result.dtype,
            needs_temporaries=recipe.needs_temporaries or name not in _CASTS,
            result_saved=name in _SAVE_RESULT,
            scaling=scaling,
        )

    def _rearrange_hidden(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Applies an operation that only selects or reshapes rows to the hidden state. Returns None for any other."""
        hidden = self._hidden
        if kwargs or not args:
            return None
        if name in ("view", "reshape"):
            *rows, last = args[0] if isinstance(args[0], tuple | list) else args
            if last == self._recipe.vocabulary:
                return hidden.reshape(*rows, hidden.shape[-1])
        if name == "flatten" and len(args) == 2 and args[1] not in (-1, hidden.ndim - 1):
            return hidden.flatten(*args)
        if name == "__getitem__":
            index = args[0] if isinstance(args[0], tuple) else args
            if index and all(item is ... or isinstance(item, slice) for item in index):
                slices = [item for item in index if item is not ...]
                omits_last_dim = len(slices) < hidden.ndim and (... not in index or index[-1] is ...)
                if omits_last_dim or slices[-1] == slice(None):
                    return hidden[index]
        return None

    def _chunked_cross_entropy(
        self, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean", **options: Any
    ) -> Tensor | None:
        """Returns `F.cross_entropy` of these logits, or None for options and shapes that need the full ones."""
        is_plain = reduction in ("mean", "sum") and all(map(_is_off, options.values()))
        has_class_per_row = self.ndim == 2 and target.dtype == torch.int64 and target.shape == (len(self),)
        if not (is_plain and has_class_per_row and len(self)):
            return None
        loss = self._recipe.loss or chunks.cross_entropy
        return loss(self._recipe, self._hidden, target, target != ignore_index, reduction == "mean", self._loss_state)


def materialize_logits(logits: Tensor) -> Tensor:
    return logits.full_tensor() if isinstance(logits, LazyLogits) else logits


def _full_logits(recipe: LogitsRecipe, hidden: Tensor) -> Tensor:
    local = recipe.local_logits(hidden)
    return local if recipe.group is None else recipe.group.gather_from_region(local, recipe.vocabulary)


class _Placeholder(torch.autograd.Function):
    """The body of lazy logits. A gradient reaches it only from a custom autograd function, which no subclass sees."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, hidden: Tensor, recipe: LogitsRecipe) -> Tensor:
        ctx.hidden, ctx.recipe = hidden.detach(), recipe
        return hidden.new_full((), torch.nan, dtype=recipe.dtype).expand(*hidden.shape[:-1], recipe.vocabulary).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        hidden = ctx.hidden.detach().requires_grad_(ctx.needs_input_grad[1])
        with torch.enable_grad():
            torch.autograd.backward(_full_logits(ctx.recipe, hidden), grad)
        return None, hidden.grad, None


def _is_constant(value: object) -> bool:
    return not isinstance(value, Tensor) or (value.ndim == 0 and not value.requires_grad)


def _is_off(option: object) -> bool:
    return option is None or (isinstance(option, int | float) and not isinstance(option, bool) and option == 0)
