"""Lowering passes for a pipeline that has replicas: add their collectives, and drop the work that one replica lacks.

Gather 0, AwaitGather 0, Gather 3, F0 ... AwaitGather 3, F3 ... last W3, Reduce 3 ... last W0, Reduce 0,
AwaitReduce 3, AwaitReduce 0, SumTied
"""

from collections import defaultdict
from collections.abc import Sequence

from fullpipe.schedule.instructions import (
    Action,
    AllReduceTied,
    AwaitReceive,
    Collective,
    CommitUpdate,
    Copy,
    Instruction,
    PairedOps,
    Program,
    Send,
)
from fullpipe.schedule.ops import VOCAB_KINDS, Op


def add_collectives(program: Program, gather: bool, reduce: bool) -> Program:
    """With `gather`, fetch each stage's weights one stage ahead. With `reduce`, reduce after its last op."""
    return Program(program.schedule, tuple(_add(code, gather, reduce) for code in program.instructions))


def add_lockstep(program: Program, wide: bool) -> Program:
    """Put Enter and Leave around each op that runs blocks. If `wide`, around its messages too, to overlap those."""

    def around(code: Sequence[Instruction]) -> tuple[Instruction, ...]:
        before: dict[int, list[Instruction]] = defaultdict(list)
        for index, op in enumerate(code):
            if isinstance(op, Op) and op.kind not in VOCAB_KINDS:
                start = index
                while wide and start and isinstance(code[start - 1], AwaitReceive):
                    start -= 1
                before[start].append(Collective(Action.ENTER, op.stage, op))
                before[_after_sends(code, index) if wide else index + 1].append(Collective(Action.LEAVE, op.stage, op))
        return _inserted(code, before)

    return Program(program.schedule, tuple(map(around, program.instructions)))


def first_microbatches(program: Program, count: int) -> Program:
    """The program of a replica that has fewer micro-batches. It still joins every collective, in the same order."""
    units = count * program.schedule.slices

    def kept(instruction: Instruction) -> bool:
        if isinstance(instruction, Collective | AllReduceTied | CommitUpdate | PairedOps):
            return True
        return (instruction if isinstance(instruction, Op | Copy) else instruction.message).microbatch < units

    return Program(program.schedule.truncated(count), tuple(tuple(filter(kept, code)) for code in program.instructions))


def _add(code: Sequence[Instruction], gather: bool, reduce: bool) -> tuple[Instruction, ...]:
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for index, op in enumerate(code):
        if isinstance(op, Op):
            first.setdefault(op.stage, index)
            last[op.stage] = index
    before: dict[int, list[Instruction]] = defaultdict(list)
    if reduce:
        for stage in sorted(last, key=last.__getitem__):
            before[_after_sends(code, last[stage])].append(Collective(Action.REDUCE, stage))
        end = len(code) - sum(isinstance(instruction, AllReduceTied) for instruction in code)
        before[end] += [Collective(Action.AWAIT_REDUCE, stage) for stage in sorted(last, key=last.__getitem__)]
    if gather:
        due = 0
        for stage, index in first.items():
            before[due].append(Collective(Action.GATHER, stage))
            before[due := index].append(Collective(Action.AWAIT_GATHER, stage))
    return _inserted(code, before)


def _after_sends(code: Sequence[Instruction], index: int) -> int:
    """A peer is waiting for an op's message, so that goes first."""
    index += 1
    while index < len(code) and isinstance(code[index], Send):
        index += 1
    return index


def _inserted(code: Sequence[Instruction], before: dict[int, list[Instruction]]) -> tuple[Instruction, ...]:
    return tuple(new for index in range(len(code) + 1) for new in (*before[index], *code[index : index + 1]))
