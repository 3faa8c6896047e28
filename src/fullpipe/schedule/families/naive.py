"""Naive model parallelism: one micro-batch at a time, so only one rank ever works."""

from fullpipe.schedule import Kind, Op, Schedule
from fullpipe.schedule.families.placements import looped


def naive(pp: int, microbatches: int) -> Schedule:
    # rank 0  F0 .. .. B0 F1 .. .. B1
    # rank 1  .. F0 B0 .. .. F1 B1 ..
    orders = (tuple(Op(kind, rank, m) for m in range(microbatches) for kind in (Kind.F, Kind.BW)) for rank in range(pp))
    return Schedule(looped(pp), tuple(orders), "naive")
