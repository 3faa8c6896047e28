"""Lowering passes for programs that do not stop between steps.

Each rank posts its part of a step's totals (norm, loss) as it finishes that step, and goes on. `CommitUpdate`, within the
next step's program, is where it waits for them. They depend on nothing in that program, so the wait cannot deadlock.
"""

from collections.abc import Sequence
from dataclasses import replace

from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import dataflow, needs_committed_weights
from fullpipe.schedule.instructions import (
    Action,
    AllReduceTied,
    AwaitReceive,
    Collective,
    CommitUpdate,
    FreeSend,
    Instruction,
    Message,
    Program,
    Receive,
    Send,
)
from fullpipe.schedule.lower import lower
from fullpipe.schedule.ops import Kind, Op, Schedule
from fullpipe.schedule.verify import verify, verify_part


def add_validation(program: Program) -> Program:
    """Post-validation: run forwards on weights that may yet be taken back, as far as that can be called off.

    A posted receive cannot be withdrawn, so none stands before a rank's `CommitUpdate` unless its send does too.
    """
    codes, stages = program.instructions, program.schedule.stages
    cuts = [next((i for i, one in enumerate(c) if needs_committed_weights(one, stages)), len(c)) for c in codes]
    while True:
        sent = {one.message for code, cut in zip(codes, cuts, strict=True) for one in code[:cut] if type(one) is Send}
        earlier = [
            next((i for i, one in enumerate(code[:cut]) if type(one) is Receive and one.message not in sent), cut)
            for code, cut in zip(codes, cuts, strict=True)
        ]
        if earlier == cuts:
            break
        cuts = earlier
    ranks = ((*c[:cut], CommitUpdate(_finishing(c[cut:], sent)), *c[cut:]) for c, cut in zip(codes, cuts, strict=True))
    return Program(program.schedule, tuple(ranks))


def _finishing(rest: Sequence[Instruction], sent: set[Message]) -> tuple[Instruction, ...]:
    """What it takes to finish the messages that are under way."""
    kinds = (Receive, AwaitReceive, FreeSend)
    return tuple(one for kind in kinds for one in rest if isinstance(one, kind) and one.message in sent)


def window(
    schedule: Schedule, costs: Costs, own: int, begun: bool, ties: Sequence[tuple[int, ...]]
) -> tuple[tuple[Instruction, ...], ...]:
    """One step of a 1F1B that never flushes, verified. `schedule` is 1F1B over the step's `own` micro-batches and the
    first few of the next. If `begun`, the step before has run this one's warm-up in the same way.

        rank 0   F0 F1 | F2 B0 F3 B1 Settle F4 B2 F5 B3 | ...         own = 4
        rank 1      F0 | F1 B0 F2 B1 F3 B2 Settle F4 B3 | ...
        rank 2         | F0 B0 F1 B1 F2 B2 F3 B3 Settle | ...

    A message ends in the window in which it starts, so between two windows nothing is under way.
    """

    def part(op: Op) -> int:
        lead = {Kind.F: schedule.pp - 1 - op.stage, Kind.E: schedule.pp - 1}.get(op.kind, 0)
        return 0 if begun and op.microbatch < min(lead, own) else 1 if op.microbatch < own + lead else 2

    def part_of(instruction: Instruction) -> int:
        if isinstance(instruction, Op):
            return part(instruction)
        return part(flow.producer(instruction.message))  # type: ignore[union-attr]

    flow = dataflow(schedule)
    codes = tuple(tuple(sorted(code, key=part_of)) for code in lower(schedule, costs).instructions)
    whole = Program(replace(schedule, orders=tuple(tuple(sorted(own, key=part)) for own in schedule.orders)), codes)
    verify(whole)
    ranks = []
    for rank, all_parts in enumerate(whole.instructions):
        code = [one for one in all_parts if part_of(one) == 1]
        ahead = next((i for i, one in enumerate(code) if isinstance(one, Op) and one.microbatch >= own), len(code))
        sums = [Collective(Action.REDUCE, rank), Collective(Action.AWAIT_REDUCE, rank)]
        tied = [AllReduceTied(tie) for tie in sorted(ties) if rank in tie]
        ranks.append((*code[:ahead], CommitUpdate(None), *code[ahead:], *sums, *tied))
    verify_part(Program(schedule, tuple(ranks)))
    return tuple(ranks)
