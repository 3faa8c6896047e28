"""What the CUDA path does at Llama-3-8B's shapes, counted on the null GPU. Counts are not speeds.

A subject is a module of `subjects/` whose `count()` yields figures.
"""

from typing import NamedTuple


class Figure(NamedTuple):
    """One row of the table."""

    what: str
    value: float
    unit: str = ""
    at_most: float | None = None  # the goal, in the same unit
    parts: dict[str, float] | None = None  # what it is made of, in the same unit
