"""The table of named schedules. Each is a fixed order, or a placement and a memory limit to search in."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fullpipe.schedule import PIPEDREAM_2BW, Schedule
from fullpipe.schedule.families.dualpipev import dualpipev
from fullpipe.schedule.families.gpipe import gpipe
from fullpipe.schedule.families.interleaved import interleaved
from fullpipe.schedule.families.naive import naive
from fullpipe.schedule.families.one_f_one_b import one_f_one_b
from fullpipe.schedule.families.placements import looped, v_shaped
from fullpipe.schedule.families.sliced import sliced


class FixedFamily(NamedTuple):
    """A named schedule whose order of ops follows from the sizes alone."""

    order: Callable[..., Schedule]  # from pp, microbatches and, if `any_chunks`, chunks and slices
    in_flight: Callable[[int, int], float]  # from pp and chunks, about how many micro-batches the fullest rank holds
    place: Callable[[int, int], tuple[int, ...]] = looped
    chunks: int = 1
    any_chunks: bool = False
    splits_backward: bool = False  # whether it runs any W apart from its B
    weight_versions: int = 1

    def build(self, pp: int, microbatches: int, chunks: int, slices: int = 1) -> Schedule:
        if self.any_chunks:
            return self.order(pp, microbatches, chunks, slices)
        return sliced(partial(self.order, pp), microbatches, slices)


class SearchedFamily(NamedTuple):
    """A named schedule whose order of ops is searched for, from the costs and within a memory limit."""

    in_flight: Callable[[int, int], float]  # from pp and chunks, the micro-batches that a rank may hold by default
    place: Callable[[int, int], tuple[int, ...]] = looped
    chunks: int = 1
    any_chunks: bool = False
    ignores_spare_memory: bool = False  # whether it keeps to its default when it is given more memory
    weight_versions: int = 1


FAMILIES: dict[str, FixedFamily | SearchedFamily] = {
    "naive": FixedFamily(naive, lambda pp, _: 1),
    "gpipe": FixedFamily(gpipe, lambda pp, _: math.inf),
    "1f1b": FixedFamily(one_f_one_b, lambda pp, _: pp),
    "interleaved": FixedFamily(interleaved, lambda pp, v: pp + (pp - 1) / v, chunks=2, any_chunks=True),
    # Zero Bubble Pipeline Parallelism (Qi et al., 2024)
    "zb1p": SearchedFamily(lambda pp, _: pp),
    "zb2p": SearchedFamily(lambda pp, _: 2 * pp),
    "zbv": SearchedFamily(lambda pp, _: pp, v_shaped, 2),
    # Pipeline Parallelism with Controllable Memory (Qi et al., 2024)
    "v-half": SearchedFamily(lambda pp, _: pp // 2 + 1, v_shaped, 2, ignores_spare_memory=True),
    "v-min": SearchedFamily(lambda pp, _: 1.5 if pp == 2 else (pp + 4) // 3, v_shaped, 2, ignores_spare_memory=True),
    "dualpipev": FixedFamily(dualpipev, lambda pp, _: pp + 0.5, v_shaped, 2, splits_backward=True),
    # Memory-Efficient Pipeline-Parallel DNN Training (Narayanan et al., 2021). Within a step its order is 1F1B's.
    PIPEDREAM_2BW: FixedFamily(one_f_one_b, lambda pp, _: pp, weight_versions=2),
}
SYNCHRONOUS = {name: family for name, family in FAMILIES.items() if family.weight_versions == 1}


def family_of(name: str) -> FixedFamily | SearchedFamily:
    """Returns a named schedule's traits. "auto" and a user's own schedule are taken to be like ZB-1p."""
    return FAMILIES.get(name, FAMILIES["zb1p"])
