"""1F1B (PipeDream-Flush; Narayanan et al., 2021): GPipe's bubble, with at most P - r micro-batches on rank r."""

from fullpipe.schedule import Kind, Op, Schedule
from fullpipe.schedule.families.placements import looped


def one_f_one_b(pp: int, microbatches: int) -> Schedule:
    # rank 0  F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
    # rank 1  .. F0 F1 .. B0 F2 B1 F3 B2 .. B3 ..
    # rank 2  .. .. F0 B0 F1 B1 F2 B2 F3 B3 .. ..
    orders = []
    for rank in range(pp):
        warmup = min(pp - 1 - rank, microbatches)
        order = [Op(Kind.F, rank, m) for m in range(warmup)]
        for m in range(warmup, microbatches):
            order += [Op(Kind.F, rank, m), Op(Kind.BW, rank, m - warmup)]
        order += [Op(Kind.BW, rank, m) for m in range(microbatches - warmup, microbatches)]
        orders.append(tuple(order))
    return Schedule(looped(pp), tuple(orders), "1f1b")
