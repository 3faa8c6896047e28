"""A user's objective, with checks of what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor

from fullpipe.errors import FullpipeError, check_count

Metrics = dict[str, Any]  # numbers, or tensors that hold one
ObjectiveFunction = Callable[[Tensor, dict[str, Any]], Tensor | tuple[Tensor, Mapping[str, Any]]]


@dataclass(frozen=True)
class Objective:
    """A user's loss function of log-probabilities or scores, with the number of rows that it needs to see together."""

    function: ObjectiveFunction | None  # None only asks for the values
    group_size: int = 1

    @classmethod
    def from_arguments(cls, function: ObjectiveFunction | None, group_size: int) -> "Objective | None":
        """Checks a step's `objective` and `group_size` arguments, and returns None if there is no objective."""
        check_count("group_size", group_size)
        if function is None and group_size > 1:
            raise FullpipeError(f"group_size={group_size} keeps rows together for an objective; pass objective= too.")
        if function is not None and not callable(function):
            raise FullpipeError(f"objective={function!r} cannot be called; pass a function of (log_probs, rows).")
        return None if function is None else cls(function, group_size)

    def __call__(self, values: Tensor, rows: dict[str, Any]) -> tuple[Tensor, Metrics]:
        """Calls the function on one micro-batch, and returns its checked terms of the loss and of each metric."""
        if self.function is None:
            return values.new_zeros(()), {}
        result: Any = self.function(values, dict(rows))
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise FullpipeError(
                f"the objective returned {_describe(loss)}, not a float tensor that holds one number; sum it over the "
                "micro-batch's rows, and divide by what the whole batch calls for."
            )
        if not isinstance(metrics, Mapping):
            raise FullpipeError(
                f"the objective returned {_describe(metrics)} beside its loss; return a dict of metrics."
            )
        for name, value in metrics.items():
            single = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
            if not isinstance(name, str) or not single:
                raise FullpipeError(
                    f"the objective's metric {name!r} is {_describe(value)}; name one number by a string."
                )
        return loss.reshape(()), {n: v.detach() if isinstance(v, Tensor) else v for n, v in metrics.items()}


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"the {type(value).__name__} {value!r:.40}"
