"""Where to cut a row so that its slices cost the same. Later tokens attend to more, so later slices are shorter."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fullpipe.limits import MIN_SLICE_TOKENS

Array = Any


class SliceShares(NamedTuple):
    """Of each slice of a row."""

    tokens: tuple[float, ...]  # as a part of the row's
    skew: tuple[tuple[float, float, float], ...]  # as `Costs` takes it


@dataclass(frozen=True)
class TokenCosts:
    """What training costs the whole model, in any one unit."""

    token: float
    label: float  # on top, for a token that passes the head
    pairs: tuple[tuple[int | None, float], ...] = ()  # for each window, the cost of one query meeting one key

    def attention(self, seen: Array) -> Array:
        """For tokens that have `seen` tokens of their document up to and with themselves."""
        return sum((cost * np.minimum(seen, window or seen) for window, cost in self.pairs), np.zeros(seen.shape))

    def slice_bounds(self, seen: Array, labelled: Array, slices: int, first: int = 0) -> list[int]:
        """The column at which each slice begins, and then the length. Both arrays are [rows, length].

        The first slice takes at least `first` columns. There must be room for the others.
        """
        length, work = seen.shape[1], (self.token + self.label * labelled + self.attention(seen)).sum(0)
        middles, cuts = work.cumsum() - work / 2, [0]
        for index, even in enumerate(middles.searchsorted(work.sum() * np.arange(1, slices) / slices), start=1):
            earliest, latest = max(cuts[-1] + MIN_SLICE_TOKENS, first), length - MIN_SLICE_TOKENS * (slices - index)
            cuts.append(min(max(int(even), earliest), latest))
        return [*cuts, length]

    @lru_cache(maxsize=64)  # noqa: B019  a planner has one
    def slice_shares(self, length: int, document: int, slices: int) -> SliceShares:
        """For a row of like documents. Attention takes twice as long in B as in F, and has no part in W."""
        seen = 1 + np.arange(length := max(length, MIN_SLICE_TOKENS * slices))[None] % max(1, document)
        cuts = self.slice_bounds(seen, np.ones(seen.shape), slices)
        linear, attention = (
            np.diff(cuts) * (self.token + self.label),
            np.add.reduceat(self.attention(seen)[0], cuts[:-1]),
        )
        f, b, w = ((work / work.mean()).tolist() for work in (linear + attention, linear + 2 * attention, linear))
        return SliceShares(tuple((np.diff(cuts) / length).tolist()), tuple(zip(f, b, w, strict=True)))
