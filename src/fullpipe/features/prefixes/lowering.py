"""The lowering pass that adds the trunk: the units that hold prefixes which several micro-batches share.

    1F1B, last rank     F0 B0 F1 B1 F2 B2
    with two units      F-2 F-1 F0 B0 F1 B1 F2 B2 B-1 B-2

Each of the trunk's ops stands beside the first or the last op of its kind on its stage, and so beside an op that has
the same dependencies. Any schedule thus stays free of deadlock, and holds only the trunk more than before.
"""

from collections import defaultdict
from dataclasses import replace

from fullpipe.schedule import Kind, Op, Program, StepSpec
from fullpipe.schedule.ops import FORWARD_KINDS

_GOES_FIRST = FORWARD_KINDS | {Kind.T}  # T frees the logits of an S


def add_trunk(program: Program, step: StepSpec) -> Program:
    if not step.trunk:
        return program
    orders = tuple(_with_trunk(order, range(-step.trunk, 0)) for order in program.schedule.orders)
    return Program(replace(program.schedule, orders=orders, trunk=step.trunk), orders)


def _with_trunk(order: tuple[Op, ...], units: range) -> tuple[Op, ...]:
    first = {op[:2]: op for op in reversed(order)}
    last = {(Kind.B if op.kind is Kind.BW else op.kind, op.stage): op for op in order}
    before = {op: [op._replace(microbatch=unit) for unit in units] for op in first.values() if op.kind in _GOES_FIRST}
    after: dict[Op, list[Op]] = defaultdict(list)
    for op in last.values():
        # A stage may fuse some of its backward passes and split others. The trunk does as the last one does.
        is_fused = op.kind is Kind.W and last[Kind.B, op.stage].kind is Kind.BW
        if op.kind not in _GOES_FIRST and not is_fused:
            after[op] += (op._replace(microbatch=unit) for unit in reversed(units))
    return tuple(new for op in order for new in (*before.get(op, ()), op, *after.get(op, ())))
