"""Partitions, which say how many blocks each stage gets. The first stage also has the embedding, the last the head."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, permutations
from typing import Any, NamedTuple

from fullpipe.config import SELECTIVE
from fullpipe.costs.profile import Variant
from fullpipe.errors import FullpipeError
from fullpipe.schedule.families.placements import sum_by_rank


class PassTimes(NamedTuple):
    """The times of a forward (F), an input gradient (B) and a weight gradient (W), in any one unit."""

    forward: float
    backward: float
    weight: float


def check_partition(partition: Sequence[int], blocks: int) -> tuple[int, ...]:
    """Returns the partition as a tuple. Raises FullpipeError unless it is block counts that add up to `blocks`."""
    if not isinstance(partition, list | tuple) or not all(type(count) is int and count >= 0 for count in partition):
        raise FullpipeError(f"partition={partition!r} must be a list of whole numbers of blocks, 0 or more each.")
    if sum(partition) != blocks:
        raise FullpipeError(
            f"partition {list(partition)} adds up to {sum(partition)} blocks, but the model has {blocks}; "
            "make it add up, or leave it out to have the stages balanced."
        )
    return tuple(partition)


def check_stage_count(partition: Sequence[int], stages: int, pp: int) -> None:
    if len(partition) != stages:
        raise FullpipeError(
            f"partition {list(partition)} has {len(partition)} stages, but this schedule at pp={pp} has {stages}; "
            "give one number for each stage."
        )


StageRecompute = int | str  # the most of a stage's first blocks that are recomputed, or SELECTIVE for all of them
Recompute = bool | StageRecompute | Sequence[StageRecompute]


def recompute_by_stage(recompute: Recompute, stages: int, blocks: int) -> tuple[StageRecompute, ...]:
    """Returns the option `recompute` with an entry for each stage."""
    if isinstance(recompute, bool):
        return (blocks * recompute,) * stages
    entries: Any = recompute if isinstance(recompute, list | tuple) else [recompute] * stages
    if len(entries) != stages or not all(each == SELECTIVE or (type(each) is int and each >= 0) for each in entries):
        raise FullpipeError(
            f'recompute={recompute!r} does not fit {stages} stages; use True, "{SELECTIVE}", '
            "a number of blocks per stage, or a list with one of the last two for each stage."
        )
    return tuple(entries)


def limit_recompute(recompute: StageRecompute, blocks: int) -> StageRecompute:
    """Returns what an entry of `recompute` comes to on a stage with this many blocks."""
    if isinstance(recompute, str):
        return recompute if blocks else 0
    return min(recompute, blocks)


def block_variants(recompute: StageRecompute, blocks: int) -> list[Variant]:
    """Returns how each of a stage's blocks is run."""
    if isinstance(recompute, str):
        return [Variant.SELECTIVE] * blocks
    return [Variant.RECOMPUTED if index < recompute else Variant.PLAIN for index in range(blocks)]


def even_partition(blocks: int, stages: int) -> tuple[int, ...]:
    """Returns block counts that differ by at most one, the larger ones first."""
    return tuple(blocks // stages + (stage < blocks % stages) for stage in range(stages))


def balanced_partition(times: Sequence[PassTimes], placement: Sequence[int]) -> tuple[int, ...]:
    """Returns the partition that evens out first the ranks' loads and then the stages'.

    `times` are those of the embedding, each block and the head, and `placement` has each stage's rank.
    """
    return _balanced_partition(tuple(map(sum, times)), tuple(placement))


@lru_cache(maxsize=256)
def _balanced_partition(totals: tuple[float, ...], placement: tuple[int, ...]) -> tuple[int, ...]:
    before = [0.0, *accumulate(totals[1:-1])]  # the cost of the blocks before each cut
    blocks, stages = len(before) - 1, range(len(placement))

    def stage_loads(of_blocks: Sequence[float]) -> list[float]:
        loads = list(of_blocks)
        loads[0] += totals[0]
        loads[-1] += totals[-1]
        return loads

    def unevenness(partition: list[int]) -> tuple[list[float], float]:
        loads = stage_loads([before[stop] - before[start] for start, stop in pairwise([0, *accumulate(partition)])])
        return sorted(sum_by_rank(placement, loads), reverse=True), sum(load * load for load in loads)

    # Deal the blocks out as if they were all alike...
    partition = [0] * len(placement)
    for _ in range(blocks):
        loads = stage_loads([count * before[-1] / blocks for count in partition])
        ranks = sum_by_rank(placement, loads)
        partition[min((ranks[placement[s]], loads[s], partition[s], s) for s in stages)[-1]] += 1
    # ...and where they are not, move one block at a time while that helps.
    best, improved = unevenness(partition), len(set(totals[1:-1])) > 1
    while improved:
        improved = False
        for giver, taker in permutations(stages, 2):
            if partition[giver]:
                moved = partition.copy()
                moved[giver], moved[taker] = moved[giver] - 1, moved[taker] + 1
                if (score := unevenness(moved)) < best:
                    partition, best, improved = moved, score, True
    return tuple(partition)
