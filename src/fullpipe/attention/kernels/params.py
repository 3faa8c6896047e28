"""How queries are scored against keys."""

from typing import NamedTuple


class AttentionParams(NamedTuple):
    scale: float
    window: int | None  # a query sees this many keys at most, its own among them
    softcap: float | None
    dropout: float
