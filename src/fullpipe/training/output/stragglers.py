"""Find the ranks that take longer over their ops than the prediction gives them, beside the others."""

from collections.abc import Iterable, Sequence
from statistics import median

from fullpipe.schedule import Timeline

_SLOWER = 1.3  # the estimated costs of two stages can be apart by a quarter
_FEWEST_STEPS = 3


def describe_stragglers(
    busy: Iterable[Sequence[float]], predicted: Timeline, rows: Sequence[int], hosts: Sequence[str]
) -> list[str]:
    """A sentence for each. `busy` has each step's seconds by global rank, and `rows` each replica's in a step."""
    steps, pp = list(busy), len(predicted.events)
    if len(steps) < _FEWEST_STEPS:
        return []
    width = len(hosts) // pp
    ratios = {}
    for rank, seconds in enumerate(zip(*steps, strict=True)):
        cost = sum(end - start for _, start, end in predicted.events[rank // width])
        if cost := cost * rows[rank % width * len(rows) // width]:
            ratios[rank] = median(seconds) / cost
    lines = []
    for rank, ratio in ratios.items():
        usual = median([other for peer, other in ratios.items() if peer != rank] or [ratio])
        if usual and ratio >= _SLOWER * usual:
            cut = ", or its stage cost more than was estimated; try --partition" * (pp > 1)
            lines.append(
                f"Rank {rank} on {hosts[rank]} is slower than predicted: beside the other ranks, its ops took "
                f"{ratio / usual:.1f} times as long. Its device may be slow or shared{cut}."
            )
    return lines
