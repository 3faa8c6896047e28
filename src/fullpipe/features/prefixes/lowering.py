"""The lowering pass that adds the trunk: the units that hold prefixes which several micro-batches share.

    1F1B, last rank                  F0 B0 F1 B1 F2 B2 F3 B3
    a prefix of all four             F-1 F0 B0 F1 B1 F2 B2 F3 B3 B-1
    one of 0 and 1, one of 2 and 3   F-2 F0 B0 F1 B1 B-2 F-1 F2 B2 F3 B3 B-1

Each of the trunk's ops stands beside its readers' first or last op of that kind on that stage, and so beside an op
that has the same dependencies. Any schedule thus stays free of deadlock, and holds only the trunk more than before.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from fullpipe.schedule import Kind, Op, Program, Schedule, StepSpec
from fullpipe.schedule.ops import FORWARD_KINDS, Trunk

_GOES_FIRST = FORWARD_KINDS | {Kind.T}  # T frees the logits of an S


def in_forward_order(trunk: Iterable[range]) -> Trunk:
    """Sorts units by their readers, so that each comes before those whose readers are among its own."""
    return tuple(sorted(trunk, key=lambda readers: (readers.start, -readers.stop)))


def common_trunk(trunks: Sequence[Trunk]) -> Trunk:
    """Returns the shortest trunk that has a place for the units of each replica's."""
    return in_forward_order(reduce(or_, map(Counter, trunks)).elements())


def place_trunk(own: Trunk, common: Trunk) -> Trunk:
    """Returns the `common` trunk with no readers for the units that a replica with the trunk `own` lacks."""
    left, placed = Counter(own), []
    for readers in common:
        placed.append(readers if left[readers] > 0 else range(0))
        left[readers] -= 1
    return tuple(placed)


def add_trunk(program: Program, step: StepSpec) -> Program:
    if not step.trunk:
        return program
    schedule = replace(program.schedule, trunk=step.trunk)
    orders = tuple(_with_trunk(order, schedule) for order in schedule.orders)
    return Program(replace(schedule, orders=orders), orders)


def _with_trunk(order: tuple[Op, ...], schedule: Schedule) -> tuple[Op, ...]:
    before: dict[Op, list[Op]] = defaultdict(list)
    after: dict[Op, list[Op]] = defaultdict(list)
    for unit, readers in enumerate(schedule.trunk, -len(schedule.trunk)):
        theirs = [op for op in order if op.microbatch // schedule.slices in readers]
        for op in {op[:2]: op for op in reversed(theirs) if op.kind in _GOES_FIRST}.values():
            before[op].append(op._replace(microbatch=unit))
        last = {
            (Kind.B if op.kind is Kind.BW else op.kind, op.stage): op for op in theirs if op.kind not in _GOES_FIRST
        }
        for op in last.values():
            # A stage may fuse some of its backward passes and split others. The trunk does as the last reader does.
            if op.kind is not Kind.W or last[Kind.B, op.stage].kind is Kind.B:
                after[op].insert(0, op._replace(microbatch=unit))
    return tuple(new for op in order for new in (*before.get(op, ()), op, *after.get(op, ())))
