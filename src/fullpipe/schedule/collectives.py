"""Lowering passes for data parallelism and tied weights: add their collectives, and drop the ops that a replica lacks.

Gather 0, AwaitGather 0, Gather 3, F0 ... AwaitGather 3, F3 ... last W3, Reduce 3 ... last W0, Reduce 0,
AwaitReduce 3, AwaitReduce 0, AllReduceTied
"""

from collections import defaultdict
from dataclasses import replace

from fullpipe.errors import FullpipeError
from fullpipe.schedule.instructions import Action, AllReduceTied, Collective, Copy, Instruction, Transfer
from fullpipe.schedule.ops import VOCAB_KINDS, Op, unit_numbers
from fullpipe.schedule.program import Code, Program, StepSpec, index_after_outputs, index_before_inputs, insert_before


def add_replica_collectives(program: Program, step: StepSpec) -> Program:
    """Prefetches each stage's weights one stage ahead, and reduces each stage's gradients after its last op."""

    def with_collectives(code: Code) -> Code:
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for index, op in enumerate(code):
            if isinstance(op, Op):
                first.setdefault(op.stage, index)
                last[op.stage] = index
        additions: dict[int, list[Instruction]] = defaultdict(list)
        if step.reduce_gradients:
            by_finish = sorted(last, key=last.__getitem__)
            for stage in by_finish:
                additions[index_after_outputs(code, last[stage])].append(Collective(Action.REDUCE, stage))
            additions[len(code)] += [Collective(Action.AWAIT_REDUCE, stage) for stage in by_finish]
        if step.all_gather_weights:
            prefetch_at = 0
            for stage, index in first.items():
                additions[prefetch_at].append(Collective(Action.GATHER, stage))
                additions[index].append(Collective(Action.AWAIT_GATHER, stage))
                prefetch_at = index
        return insert_before(code, additions)

    return program.map_ranks(with_collectives) if step.reduce_gradients or step.all_gather_weights else program


def add_tied_all_reduces(program: Program, step: StepSpec) -> Program:
    """Ends each rank's program with the all-reduces of its tied weights' gradients, in one order on all ranks."""
    codes = list(program.instructions)
    for ranks in sorted({tuple(sorted(set(tie))) for tie in step.tied_ranks}):
        for rank in ranks:
            if not 0 <= rank < len(codes):
                raise FullpipeError(f"ranks {ranks} share a weight, but the ranks are 0 to {len(codes) - 1}.")
            codes[rank] += (AllReduceTied(ranks),)
    return replace(program, instructions=tuple(codes))


def add_lockstep(program: Program, step: StepSpec) -> Program:
    """Puts Enter and Leave around each op that runs blocks, so that a replica without the op joins its collectives."""

    def with_brackets(code: Code) -> Code:
        additions: dict[int, list[Instruction]] = defaultdict(list)
        for index, op in enumerate(code):
            if isinstance(op, Op) and op.kind not in VOCAB_KINDS:
                start, stop = index, index + 1
                if step.lockstep_spans_messages:
                    start, stop = index_before_inputs(code, index), index_after_outputs(code, index)
                additions[start].append(Collective(Action.ENTER, op.stage, op))
                additions[stop].append(Collective(Action.LEAVE, op.stage, op))
        return insert_before(code, additions)

    return program.map_ranks(with_brackets) if step.lockstep else program


def drop_microbatches(program: Program, step: StepSpec) -> Program:
    """Drops the micro-batches that this replica lacks. It still joins every collective, in the same order."""
    if step.num_microbatches is None:
        return program
    units = set(unit_numbers(step.own_trunk, step.num_microbatches * program.schedule.slices))

    def is_kept(instruction: Instruction) -> bool:
        if isinstance(instruction, Transfer):
            return instruction.message.microbatch in units
        return not isinstance(instruction, Op | Copy) or instruction.microbatch in units

    program = replace(program, schedule=program.schedule.truncated(step.num_microbatches, step.own_trunk))
    return program.map_ranks(lambda code: filter(is_kept, code))
