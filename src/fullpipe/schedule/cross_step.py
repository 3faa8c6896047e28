"""Lowering passes for programs that do not stop between steps: post-validation, and PipeDream-2BW's window.

Each rank starts the all-reduce of a step's gradient norm and loss as it finishes that step, and goes on. It waits for
the result at `CommitUpdate`, within the next step's program. The result depends on nothing in that program, so the wait
cannot deadlock.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fullpipe.schedule.dataflow import dataflow, needs_committed_weights
from fullpipe.schedule.instructions import (
    Action,
    AwaitReceive,
    Collective,
    CommitUpdate,
    FreeSend,
    Instruction,
    Receive,
    Send,
    Transfer,
)
from fullpipe.schedule.ops import Kind, Op
from fullpipe.schedule.program import Code, Program, StepSpec

_PROLOGUE, _WINDOW, _EPILOGUE = range(3)


def add_post_validation(program: Program, step: StepSpec) -> Program:
    """Puts each rank's `CommitUpdate` as late as the forwards before it can still be abandoned on a rollback.

    A posted receive cannot be withdrawn, so none stands before a rank's `CommitUpdate` unless its send does too.
    """
    if not step.post_validation:
        return program

    def lacks_its_send(instruction: Instruction) -> bool:
        return isinstance(instruction, Receive) and instruction.message not in sent

    needs_commit = partial(needs_committed_weights, stages=program.schedule.stages)
    prefixes = [_take_until(code, needs_commit) for code in program.instructions]
    while True:
        sent = {send.message for prefix in prefixes for send in prefix if isinstance(send, Send)}
        shorter = [_take_until(prefix, lacks_its_send) for prefix in prefixes]
        if shorter == prefixes:
            break
        prefixes = shorter
    codes = []
    for prefix, code in zip(prefixes, program.instructions, strict=True):
        rest = code[len(prefix) :]
        # A rollback only completes the messages that have been sent.
        unfinished = [later for later in rest if isinstance(later, Transfer) and later.message in sent]
        drain = tuple(end for kind in (Receive, AwaitReceive, FreeSend) for end in unfinished if type(end) is kind)
        codes.append((*prefix, CommitUpdate(drain), *rest))
    return replace(program, instructions=tuple(codes))


def cut_window(program: Program, step: StepSpec) -> Program:
    """Cuts one PipeDream-2BW step out of a 1F1B over that step's micro-batches and the first few of the next step.

        rank 0   F0 F1 | F2 B0 F3 B1 Commit F4 B2 F5 B3 | ...         4 micro-batches a step
        rank 1      F0 | F1 B0 F2 B1 F3 B2 Commit F4 B3 | ...
        rank 2         | F0 B0 F1 B1 F2 B2 F3 B3 Commit | ...

    A message ends in the window in which it starts, so between two windows none is in flight. Each window ends with
    the reduction of its gradients, even on a rank that runs no op in it.
    """
    if step.window is None:
        return program
    num_microbatches, is_warmed_up = step.window
    schedule = program.schedule
    flow = dataflow(schedule)

    def part_of(instruction: Instruction) -> int:
        op = flow.producer(instruction.message) if isinstance(instruction, Transfer) else instruction
        assert isinstance(op, Op)
        warmup = {Kind.F: schedule.pp - 1 - op.stage, Kind.E: schedule.pp - 1}.get(op.kind, 0)
        if is_warmed_up and op.microbatch < min(warmup, num_microbatches):
            return _PROLOGUE
        return _WINDOW if op.microbatch < num_microbatches + warmup else _EPILOGUE

    def select(part: int) -> tuple[Code, ...]:
        return tuple(tuple(kept for kept in code if part_of(kept) == part) for code in program.instructions)

    windows = []
    for rank, code in enumerate(select(_WINDOW)):
        prefix = _take_until(code, lambda op: isinstance(op, Op) and op.microbatch >= num_microbatches)
        reduction = Collective(Action.REDUCE, rank), Collective(Action.AWAIT_REDUCE, rank)
        windows.append((*prefix, CommitUpdate(None), *code[len(prefix) :], *reduction))
    schedule = replace(schedule, orders=tuple(tuple(sorted(order, key=part_of)) for order in schedule.orders))
    return Program(schedule, tuple(windows), prologue=select(_PROLOGUE), epilogue=select(_EPILOGUE))


def _take_until(code: Code, is_end: Callable[[Instruction], bool]) -> Code:
    return code[: next((index for index, instruction in enumerate(code) if is_end(instruction)), len(code))]
