"""GPipe (Huang et al., 2019): all forwards, then all backwards. Every rank holds all M micro-batches."""

from fullpipe.schedule import Kind, Op, Schedule
from fullpipe.schedule.families.placements import looped


def gpipe(pp: int, microbatches: int) -> Schedule:
    # rank 0  F0 F1 F2 .. .. B0 B1 B2
    # rank 1  .. F0 F1 F2 B0 B1 B2 ..
    orders = (tuple(Op(kind, rank, m) for kind in (Kind.F, Kind.BW) for m in range(microbatches)) for rank in range(pp))
    return Schedule(looped(pp), tuple(orders), "gpipe")
