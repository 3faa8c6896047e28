"""The extension of a fixed order to sequence slices. For 1F1B this is Seq1F1B (Sun et al., 2024).

A row's first backward needs the forward of its last slice. So the order is made for K - 1 more slices than there are,
and the last forwards and the first backwards are left out: every backward then runs K - 1 forwards later.

    1F1B, last rank    F0 B0 F1 B1 F2 B2 F3 B3 F4 B4
    with K = 2         F0    F1 B1 F2 B0 F3 B3    B2
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fullpipe.schedule import Kind, Op, Schedule, nth_backward_unit


def sliced(order_for: Callable[[int], Schedule], microbatches: int, slices: int) -> Schedule:
    """Turns the schedule that `order_for(count)` builds into one in which each micro-batch has `slices` slices.

    In that schedule each stage must take its micro-batches in order. Leaving work out cannot add a deadlock.
    """
    units, lag = microbatches * slices, slices - 1
    longer = order_for(units + lag)

    def kept(order: tuple[Op, ...]) -> Iterator[Op]:
        for op in order:
            if op.kind is Kind.F and op.microbatch < units:
                yield op
            elif op.kind is not Kind.F and op.microbatch >= lag:
                yield Op(op.kind, op.stage, nth_backward_unit(op.microbatch - lag, slices))

    return replace(longer, orders=tuple(map(tuple, map(kept, longer.orders))), slices=slices) if lag else longer
