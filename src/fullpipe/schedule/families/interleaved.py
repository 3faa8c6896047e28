"""Interleaved 1F1B (Narayanan et al., 2021): v chunks a rank divide the bubble by v, for v times the messages."""

from itertools import pairwise

from fullpipe.schedule import Kind, Op, Schedule, nth_backward_unit
from fullpipe.schedule.families.placements import looped


def interleaved(pp: int, microbatches: int, chunks: int = 2, slices: int = 1) -> Schedule:
    # A group of micro-batches passes through each chunk in turn. With P=2 and chunks a and b, a rank alternates
    #   forwards   a0 a1 b0 b1 a2 a3 b2 b3
    #   backwards  b0 b1 a0 a1 b2 b3 a2 a3
    # In slices a group is whole rows, and the first backward waits for the last slice of the first.
    slots = _groups(-(-pp // slices), microbatches)
    steps = [
        (chunk, None if m is None else m * slices + k)
        for group in slots
        for chunk in range(chunks)
        for m in group
        for k in range(slices)
    ]
    back = [(chunks - 1 - chunk, None if m is None else nth_backward_unit(m, slices)) for chunk, m in steps]
    orders = []
    for rank in range(pp):
        forwards = [(Kind.F, chunk * pp + rank, m) for chunk, m in steps]
        backwards = [(Kind.BW, chunk * pp + rank, m) for chunk, m in back]
        warmup = min(((chunks - 1) * len(slots[0]) + 1) * slices - 1 + 2 * (pp - 1 - rank), len(steps))
        steady = [op for pair in zip(forwards[warmup:], backwards, strict=False) for op in pair]
        order = forwards[:warmup] + steady + backwards[len(steps) - warmup :]
        orders.append(tuple(Op(kind, stage, m) for kind, stage, m in order if m is not None))
    return Schedule(looped(pp, chunks), tuple(orders), "interleaved", slices)


def _groups(pp: int, microbatches: int) -> list[list[int | None]]:
    """Splits the micro-batches into groups of P, with any remainder spread among them, as fewer cannot fill the loop.

    They are padded with None to one size. Leaving work out of a regular order cannot add a deadlock.
    """
    count = max(1, microbatches // pp)
    size = max(pp, -(-microbatches // count))
    edges = [microbatches * group // count for group in range(count + 1)]
    return [[m if m < end else None for m in range(start, start + size)] for start, end in pairwise(edges)]
