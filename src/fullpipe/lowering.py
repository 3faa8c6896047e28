"""The one ordered list of passes that turns a schedule into the program that the executor runs. Imports no torch.

Each pass is a pure function of a program and a `StepSpec`, and returns the program unchanged where it does not apply.
The last pass verifies, so the program that runs is the very one that was proved free of deadlock. Generation has no
end, and so no whole program: it repeats a pattern of its own, of which `lower_prebuilt` verifies the first rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fullpipe.features.experts.lowering import join_pairs, pair_ops
from fullpipe.features.offload.lowering import add_offload_copies
from fullpipe.features.prefixes.lowering import add_trunk
from fullpipe.schedule import Costs, Program, StepSpec, verify
from fullpipe.schedule.collectives import add_lockstep, add_replica_collectives, add_tied_all_reduces, drop_microbatches
from fullpipe.schedule.cross_step import add_post_validation, cut_window
from fullpipe.schedule.messages import add_messages, add_timing, drop_backward
from fullpipe.schedule.recompute import add_recompute

LoweringPass = Callable[[Program, StepSpec], Program]


def verify_step(program: Program, step: StepSpec) -> Program:
    """Verifies the program, beside that of the fullest replica if this replica has fewer micro-batches."""
    fullest = [] if step.num_microbatches is None else [lower_unverified(replace(step, num_microbatches=None))]
    verify(program, *fullest)
    return program


PASSES: tuple[LoweringPass, ...] = (
    add_trunk,
    drop_backward,
    add_timing,
    pair_ops,
    add_messages,
    add_offload_copies,
    cut_window,
    add_replica_collectives,
    add_tied_all_reduces,
    add_lockstep,
    drop_microbatches,
    add_post_validation,
    add_recompute,
    join_pairs,
    verify_step,
)


def lower(step: StepSpec) -> Program:
    """Returns the verified program of a step. Raises FullpipeError if the schedule is faulty."""
    return _apply(PASSES, Program(step.schedule, step.schedule.orders), step)


def lower_unverified(step: StepSpec) -> Program:
    """Returns the program that `lower` would, without the time that verifying takes. It is to inspect, not to run."""
    return _apply(PASSES[:-1], Program(step.schedule, step.schedule.orders), step)


def lower_prebuilt(program: Program) -> Program:
    """Runs the passes that follow `add_messages` on a program that has its own messages, as generation's does."""
    step = StepSpec(program.schedule, Costs.uniform(program.schedule.placement))
    return _apply(PASSES[PASSES.index(add_messages) + 1 :], program, step)


def _apply(passes: Sequence[LoweringPass], program: Program, step: StepSpec) -> Program:
    for lowering_pass in passes:
        program = lowering_pass(program, step)
    return program
