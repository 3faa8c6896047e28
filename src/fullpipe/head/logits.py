"""Logits that look whole to the model's own loss code, but are not computed until it is clear what for.

Shifts and flattening act on the hidden state. Casts, scaling and soft caps are recorded. Cross entropy then runs in
chunks. Any other operation computes the whole logits first, so it is right at the price of their memory.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.head import chunks
from fullpipe.head.chunks import ANCHOR, LogitsRecipe, LossState
from fullpipe.models.tensors import map_tensors

_DESCRIPTIONS = {"size", "dim", "numel", "is_floating_point", "__len__"}
_GETTERS = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")]
_CASTS = {"float", "double", "bfloat16", "to", "type", "contiguous"}
_SAVE_RESULT = {"tanh", "sigmoid"}
_ELEMENTWISE = _CASTS | _SAVE_RESULT | {"clone", "clamp", "mul", "div", "__mul__", "__rmul__", "__truediv__"}


class LazyLogits(Tensor):
    """The tensor itself is one NaN spread over the whole shape."""

    _hidden: Tensor
    _recipe: LogitsRecipe
    _forecast: LossState
    _make: Callable[[], Tensor]
    _whole: Tensor | None
    _derived: list["weakref.ref[LazyLogits]"]

    @staticmethod
    def create(
        hidden: Tensor, recipe: LogitsRecipe, forecast: LossState, make: Callable[[], Tensor] | None = None
    ) -> Tensor:
        logits: LazyLogits = _Blank.apply(ANCHOR if recipe.differentiable else None, hidden, recipe)
        logits = logits.as_subclass(LazyLogits)
        logits._hidden, logits._recipe, logits._forecast = hidden, recipe, forecast
        logits._make, logits._whole, logits._derived = make or (lambda: _compute(recipe, hidden)), None, []
        return logits

    def full_tensor(self) -> Tensor:
        """The logits as an ordinary tensor, with the whole vocabulary on every rank."""
        if self._whole is None:
            with torch.set_grad_enabled(self._recipe.differentiable):
                whole = self._make()
            if self._whole is None:  # making the logits that these derive from makes these too
                self._whole = whole
            # From here on the model may change them in place, which earlier results must not see.
            for reference in self._derived:
                if (derived := reference()) is not None:
                    derived.full_tensor()
        return self._whole

    def lazy_source(self) -> tuple[Tensor, LogitsRecipe] | None:
        """What they would be made of, unless they have been."""
        return (self._hidden, self._recipe) if self._may_wait() else None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _DESCRIPTIONS or func in _GETTERS:
            return super().__torch_function__(func, types, args, kwargs)
        if args and isinstance(first := args[0], LazyLogits) and first._may_wait():
            if func is nn.functional.cross_entropy:
                result = first._cross_entropy(*args[1:], **kwargs)
            else:
                result = first._record(func, name, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = map_tensors(lambda t: t.full_tensor() if isinstance(t, LazyLogits) else t, (args, kwargs))
        return func(*args, **kwargs)

    def _may_wait(self) -> bool:
        return self._whole is None and (torch.is_grad_enabled() or not self._recipe.differentiable)

    def _record(self, func: Callable[..., Tensor], name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        def step(logits: Tensor) -> Tensor:
            return func(logits, *args, **kwargs)

        def make() -> Tensor:
            whole = self.full_tensor()
            return step(whole) if (made := reference()) is None or made._whole is None else made._whole

        if name in _ELEMENTWISE and all(map(_is_constant, (*args, *kwargs.values()))):
            hidden, recipe = self._hidden, self._followed_by(step, name)
            if recipe and any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
                recipe = replace(recipe, reads_tensors=True)
        else:
            hidden, recipe = self._rows(name, args, kwargs), self._recipe  # type: ignore[assignment]
        if hidden is None or recipe is None:
            return None
        result: Any = LazyLogits.create(hidden, recipe, self._forecast, make)
        reference: weakref.ref[LazyLogits] = weakref.ref(result)
        self._derived.append(reference)
        return result  # type: ignore[no-any-return]

    def _followed_by(self, step: Callable[[Tensor], Tensor], name: str) -> LogitsRecipe | None:
        recipe = self._recipe
        sample = torch.zeros(1, 1, dtype=recipe.dtype, device=self.device)
        result = step(sample)
        if result is sample:
            return recipe
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.device != sample.device:
            return None
        return replace(
            recipe,
            steps=(*recipe.steps, step),
            dtype=result.dtype,
            needs_temporaries=recipe.needs_temporaries or name not in _CASTS,
            result_saved=name in _SAVE_RESULT,
        )

    def _rows(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result's hidden state, if the operation only picks or rearranges rows."""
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
                short = len(slices) < hidden.ndim and (... not in index or index[-1] is ...)
                if short or slices[-1] == slice(None):
                    return hidden[index]
        return None

    def _cross_entropy(
        self, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean", **options: Any
    ) -> Tensor | None:
        plain = reduction in ("mean", "sum") and all(map(_is_off, options.values()))
        if not plain or self.ndim != 2 or target.dtype != torch.int64 or target.shape != (len(self),) or not len(self):
            return None
        counted, mean = target != ignore_index, reduction == "mean"
        return (self._recipe.loss or chunks.cross_entropy)(
            self._recipe, self._hidden, target, counted, mean, self._forecast
        )


def _compute(recipe: LogitsRecipe, hidden: Tensor) -> Tensor:
    local = recipe.local_logits(hidden)
    return local if recipe.group is None else recipe.group.gather_from_region(local, recipe.vocabulary)


class _Blank(torch.autograd.Function):
    """The body of lazy logits. A gradient reaches it only from a custom autograd function, which no subclass sees."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, hidden: Tensor, recipe: LogitsRecipe) -> Tensor:
        ctx.hidden, ctx.recipe = hidden.detach(), recipe
        return hidden.new_full((), torch.nan, dtype=recipe.dtype).expand(*hidden.shape[:-1], recipe.vocabulary).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        hidden = ctx.hidden.detach().requires_grad_(ctx.needs_input_grad[1])
        with torch.enable_grad():
            torch.autograd.backward(_compute(ctx.recipe, hidden), grad)
        return None, hidden.grad, None


def _is_constant(value: object) -> bool:
    return not isinstance(value, Tensor) or (value.ndim == 0 and not value.requires_grad)


def _is_off(option: object) -> bool:
    return option is None or (isinstance(option, int | float) and not isinstance(option, bool) and option == 0)
