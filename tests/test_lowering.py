"""The list of lowering passes."""

import subprocess
import sys
from dataclasses import replace

import pytest

from fullpipe import lowering
from fullpipe.errors import FullpipeError
from fullpipe.schedule import Action, Collective, Costs, StepSpec
from fullpipe.schedule.families import build


def step_of(name="zbv", **options):
    schedule = build(name, 2, 4)
    return StepSpec(schedule, Costs.uniform(schedule.placement), **options)


def test_a_fault_of_the_last_rewriting_pass_is_caught(monkeypatch):
    def drop_first_instruction(program, step):
        return program.map_ranks(lambda code: code[1:])

    *rewrites, last = lowering.PASSES
    monkeypatch.setattr(lowering, "PASSES", (*rewrites, drop_first_instruction, last))
    with pytest.raises(FullpipeError, match="rank 0"):
        lowering.lower(step_of())


def test_a_prebuilt_program_is_verified_and_left_as_it_is():
    program = lowering.lower(step_of(forward_only=True))
    assert lowering.lower_prebuilt(program) == program
    with pytest.raises(FullpipeError, match="rank 0 never runs"):
        lowering.lower_prebuilt(replace(program, instructions=(program.instructions[0][:-1], program.instructions[1])))


def test_a_replica_without_microbatches_only_gathers():
    program = lowering.lower(step_of(forward_only=True, all_gather_weights=True, num_microbatches=0))
    actions = Action.GATHER, Action.AWAIT_GATHER
    assert program.instructions[0] == tuple(Collective(action, stage) for stage in (0, 3) for action in actions)


def test_a_features_pass_can_be_imported_first_and_needs_no_torch():
    code = "import sys, fullpipe.features.offload.lowering, fullpipe.lowering; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
