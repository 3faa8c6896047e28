"""The scales and soft caps that models put on their logits, in the one form that the fused kernels take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "__truediv__"}


class LogitScaling(NamedTuple):
    """The function `scale * x`, or with a cap `cap * tanh(scale * x)`. Both numbers are positive, so it keeps order."""

    scale: float = 1.0
    cap: float | None = None

    def followed_by(self, op: str, operands: Sequence[object]) -> "LogitScaling | None":
        """Returns the function with the elementwise `op` applied to its result, or None if that has another form."""
        match operands:
            case [] if op == "tanh" and self.cap is None:
                return LogitScaling(self.scale, 1.0)
            case [int() | float() as number] if op in _PRODUCTS | _QUOTIENTS and 0 < number < math.inf:
                factor = number if op in _PRODUCTS else 1 / number
                if self.cap is None:
                    return LogitScaling(self.scale * factor)
                return LogitScaling(self.scale, self.cap * factor)
        return None


UNSCALED = LogitScaling()


def scaled(logits: Tensor, scale: Tensor, cap: Tensor | None) -> Tensor:
    """Returns the scaled and capped logits as a new fp32 tensor."""
    result = logits * scale  # `scale` is fp32 and has a dimension, so it decides the dtype
    return result if cap is None else result.tanh_().mul_(cap)


def slope_at(result: Tensor, scale: Tensor | float, cap: Tensor | float | None) -> Tensor | float:
    """Returns the derivative of `scaled` where it gives `result`."""
    return scale if cap is None else (result / cap).square_().neg_().add_(1).mul_(scale * cap)
