"""The parameters that all attention kernels take."""

from typing import NamedTuple


class AttentionParams(NamedTuple):
    """How queries are scored against keys."""

    scale: float
    window: int | None  # a query sees this many keys at most, its own among them
    softcap: float | None
    dropout: float
