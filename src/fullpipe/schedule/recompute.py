"""Recomputation in idle time (Liu et al., Mario, 2025): an R rebuilds activations while their gradient is on its way.

    without R   [ F ]    waits    [ recompute, B ]
    with R      [ F ]    [ R ][ B ]

An R stands right before the wait for its B's gradient, so it delays nothing. It rebuilds the stage's blocks from the
last one back, as many as fit within the peak that its rank has anyway, or within the user's memory limit. One always
fits if the stage's last block is recomputed, as B would start with it. More do as the pipeline drains.
"""

import math

from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import dataflow
from fullpipe.schedule.instructions import Recompute
from fullpipe.schedule.memory import levels_and_peaks
from fullpipe.schedule.ops import Kind, Op, Schedule
from fullpipe.schedule.program import Code, Program, StepSpec, index_before_inputs, insert_before
from fullpipe.schedule.timeline import Timeline

_ROUNDING = 1e-9  # lets a block fit a gap of just its size


def blocks_ahead(schedule: Schedule, costs: Costs) -> dict[Op, int]:
    """Returns how many blocks an R rebuilds ahead of each B or BW that has one. It depends on no time."""
    if not any(rebuild.blocks for rebuild in costs.rebuilds):
        return {}
    flow, found = dataflow(schedule), {}
    waits = [bool(flow.incoming(Op(Kind.B, stage, 0))) for stage in range(schedule.stages)]
    for order in schedule.orders:
        ops = [op for op in order if op.microbatch >= 0]  # the trunk of shared prefixes has a size of its own
        levels = list(levels_and_peaks(ops, costs))
        budget = max([costs.memory_limit, *(peak for _, peak in levels)])
        for op, (level, _) in zip(ops[1:], levels, strict=False):
            if op.kind in (Kind.B, Kind.BW) and waits[op.stage]:
                rebuild = costs.rebuilds[op.stage]
                fitting = math.floor((budget - level) / rebuild.size + _ROUNDING) if rebuild.size else rebuild.blocks
                found[op] = min(rebuild.blocks, rebuild.free_blocks + fitting)
    return {op: blocks for op, blocks in found.items() if blocks}


def memory_over_time(timeline: Timeline, costs: Costs) -> tuple[tuple[tuple[float, float], ...], ...]:
    """Returns each rank's (time, memory) after each op. Memory rises as F or R starts, and falls as B or W ends."""
    orders = tuple(tuple(event.op for event in events) for events in timeline.events)
    rebuilt = {}
    for op, blocks in blocks_ahead(Schedule(timeline.placement, orders), costs).items():
        rebuild = costs.rebuilds[op.stage]
        if blocks > rebuild.free_blocks:
            rebuilt[op._replace(kind=Kind.R)] = (blocks - rebuild.free_blocks) * rebuild.size
    return tuple(
        tuple(
            (start if op.kind in (Kind.F, Kind.R) else end, level + rebuilt.get(op, 0.0))
            for (op, start, end), (level, _) in zip(events, levels_and_peaks(order, costs), strict=True)
        )
        for events, order in zip(timeline.events, orders, strict=True)
    )


def add_recompute(program: Program, step: StepSpec) -> Program:
    """Puts each R before the wait for its B's gradient. Under lockstep or a `Window`, B recomputes all by itself."""
    ahead = {} if step.lockstep or step.window else blocks_ahead(program.schedule, step.costs)

    def with_recompute(code: Code) -> Code:
        waiting = ((index, op) for index, op in enumerate(code) if isinstance(op, Op) and op in ahead)
        added = {index_before_inputs(code, at): [Recompute(op._replace(kind=Kind.R), ahead[op])] for at, op in waiting}
        return insert_before(code, added)

    return program.map_ranks(with_recompute) if ahead else program
