"""Checks that a schedule holds every op once, on the right rank, after the ops that it follows there."""

from collections import Counter

from fullpipe.errors import FullpipeError
from fullpipe.schedule.dataflow import first_stages
from fullpipe.schedule.ops import FORWARD_KINDS, VOCAB_KINDS, Kind, Op, Schedule, unit_numbers

# The life of one micro-batch on one stage is F, BW or F, B, W.
_FOLLOWS = {Kind.F: None, Kind.B: Kind.F, Kind.BW: Kind.F, Kind.W: Kind.B}


def validate(schedule: Schedule) -> None:
    """Raises a FullpipeError that names the first faulty op. Cycles across ranks are left to `simulate`.

    Any placement is legal, and so is a schedule of forward passes alone.
    """
    if not schedule.pp:
        raise FullpipeError("the schedule has no ranks; give one order of ops for each rank.")
    for stage, rank in enumerate(schedule.placement):
        if not 0 <= rank < schedule.pp:
            raise FullpipeError(f"stage {stage} is placed on rank {rank}; use ranks 0 to {schedule.pp - 1}.")

    latest: dict[tuple[int, int], Kind] = {}
    stages, placement = schedule.stages, schedule.placement
    for rank, order in enumerate(schedule.orders):
        for position, op in enumerate(order):
            kind, stage, microbatch = op
            if kind in VOCAB_KINDS:
                continue
            if not 0 <= stage < stages or microbatch < -len(schedule.trunk) or kind not in _FOLLOWS:
                raise FullpipeError(
                    f"rank {rank} runs {op}, which does not exist; "
                    f"use kinds F, B, W and BW, stages 0 to {stages - 1}, and micro-batches from 0."
                )
            if placement[stage] != rank:
                raise FullpipeError(f"rank {rank} runs {op}, but stage {stage} is placed on rank {placement[stage]}.")
            if latest.get((stage, microbatch)) != _FOLLOWS[kind]:
                raise FullpipeError(f"rank {rank} runs {op} {_fault(order, position)}.")
            if schedule.slices > 1 and microbatch >= 0 and (fault := _slice_fault(op, schedule.slices, latest)):
                raise FullpipeError(f"rank {rank} runs {op} {fault}.")
            if microbatch < 0 and (fault := _trunk_fault(op, schedule, latest)):
                raise FullpipeError(f"rank {rank} runs {op} {fault}.")
            latest[stage, microbatch] = kind
    _check_complete(schedule, latest)
    if schedule.vocab_parallel:
        _check_vocabulary(schedule)


def _slice_fault(op: Op, slices: int, latest: dict[tuple[int, int], Kind]) -> str:
    """Says how `op` breaks the order of its row's slices, or returns "". `latest` has each unit's last op so far.

    A slice reads the keys and values of those before it, and gives them their gradients.
    """
    kind, stage, unit = op
    first = unit - unit % slices
    row = f"with {slices} slices, {first} to {first + slices - 1} are the slices of one micro-batch"
    if kind is Kind.F and unit > first and (stage, unit - 1) not in latest:
        return f"before the F of {unit - 1}; {row}, and go forward in that order"
    if kind in (Kind.B, Kind.BW) and unit < first + slices - 1 and latest.get((stage, unit + 1), Kind.F) is Kind.F:
        return f"before the backward of {unit + 1}; {row}, and go backward from the last to the first"
    return ""


def _trunk_fault(op: Op, schedule: Schedule, latest: dict[tuple[int, int], Kind]) -> str:
    """Says how an op of the trunk breaks the order between a prefix and its readers, or returns ""."""
    kind, stage, unit = op
    own, slices = schedule.trunk[unit], schedule.slices
    inner = [later for later in range(unit + 1, 0) if schedule.trunk[later] and {*schedule.trunk[later]} <= {*own}]
    readers = [latest.get((stage, reader)) for reader in (*inner, *range(own.start * slices, own.stop * slices))]
    if kind is Kind.F and any(readers):
        return "after the F of a micro-batch that may read it"
    if kind in (Kind.B, Kind.BW) and any(last in (None, Kind.F) for last in readers):
        return "before the backward of a micro-batch that may read it"
    return ""


def _check_vocabulary(schedule: Schedule) -> None:
    """Checks that each rank has each of its vocabulary ops once. A fault in their order is left to `simulate`."""
    if len(stages := first_stages(schedule.placement)) < schedule.pp:
        raise FullpipeError("under vocabulary parallelism every rank needs a stage.")
    kinds = [kind for kind in VOCAB_KINDS if kind is not Kind.C and (schedule.trains or kind in FORWARD_KINDS)]
    units = list(unit_numbers(schedule.trunk, schedule.units))
    for rank, home in enumerate(stages):
        op_keys = [(kind, home) for kind in kinds] + [(Kind.C, schedule.stages - 1)] * (rank == schedule.placement[-1])
        wanted = Counter(Op(kind, stage, index) for index in units for kind, stage in op_keys)
        found = Counter(op for op in schedule.orders[rank] if op.kind in VOCAB_KINDS)
        for op in found - wanted:
            where = "twice" if op in wanted else f"but C is the last stage's, and E, S, T and G are stage {home}'s here"
            raise FullpipeError(f"rank {rank} runs {op} {where}.")
        for op in wanted - found:
            raise FullpipeError(f"rank {rank} is missing {op}.")


def _fault(order: tuple[Op, ...], position: int) -> str:
    """Says why the op at `position` is out of place: it is repeated, or the op that it follows has not run."""
    op, earlier = order[position], order[:position]
    if op in earlier:
        return "twice"
    rival = op._replace(kind=Kind.B if op.kind == Kind.BW else Kind.BW)
    if op.kind != Kind.F and rival in earlier:
        return f"as well as {rival}; use either BW, or B and then W"
    needed = op._replace(kind=Kind.B if op.kind == Kind.W else Kind.F)
    return f"before {needed}" if needed in order else f"without {needed}"


def _check_complete(schedule: Schedule, latest: dict[tuple[int, int], Kind]) -> None:
    """Checks that every micro-batch has finished on every stage. `latest` has the kind of its last op there."""
    finished = (Kind.BW, Kind.W) if schedule.trains else (Kind.F,)
    for microbatch in unit_numbers(schedule.trunk, schedule.units):
        for stage, rank in enumerate(schedule.placement):
            kind = latest.get((stage, microbatch))
            if kind in finished:
                continue
            if kind == Kind.F:
                missing = f"{Op(Kind.BW, stage, microbatch)}, or {Op(Kind.B, stage, microbatch)} and its W"
            else:
                missing = str(Op(Kind.F if kind is None else Kind.W, stage, microbatch))
            raise FullpipeError(f"rank {rank} is missing {missing}.")
