"""The arguments that all attention kernels take."""

from typing import NamedTuple

from torch import Tensor


class AttentionParams(NamedTuple):
    """How queries are scored against keys."""

    scale: float
    window: int | None  # a query sees this many keys at most, its own among them
    softcap: float | None
    dropout: float


# What a backward kernel reads: the output's gradient, query, key, value, the output, and its log-sum-exp.
BackwardInputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
