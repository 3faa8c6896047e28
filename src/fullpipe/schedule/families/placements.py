"""Placements, which give the rank of each stage in the model's order."""

from collections.abc import Sequence


def looped(pp: int, chunks: int = 1) -> tuple[int, ...]:
    """Returns the placement 0 1 2 0 1 2 of interleaved schedules. One chunk gives the straight pipeline."""
    return tuple(range(pp)) * chunks


def v_shaped(pp: int, chunks: int = 2) -> tuple[int, ...]:
    """Returns the placement 0 1 2 2 1 0. With an even number of chunks the embedding and the head share rank 0."""
    return tuple(pp - 1 - rank if chunk % 2 else rank for chunk in range(chunks) for rank in range(pp))


def sum_by_rank(placement: Sequence[int], values: Sequence[float]) -> list[float]:
    """Sums one value for each stage into one for each rank."""
    sums = [0.0] * (max(placement) + 1)
    for rank, value in zip(placement, values, strict=True):
        sums[rank] += value
    return sums
