from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.features.experts.lowering import find_pairs
from fullpipe.lowering import lower, lower_unverified
from fullpipe.schedule import Costs, PairedOps, StepSpec, simulate, verify
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families.custom import resolve_schedule


def paired_step(schedule, comm=0.0, gain=0.2):
    costs = Costs.uniform(schedule.placement, comm=comm)
    return StepSpec(schedule, costs, all_gather_weights=True, reduce_gradients=True, lockstep=True, overlap_gain=gain)


def pairs_in(program):
    return [pair for code in program.instructions for pair in code if isinstance(pair, PairedOps)]


def with_first_pair(program, change):
    """The program with rank 0's first pair replaced by the instructions that `change` gives for it."""
    code = list(program.instructions[0])
    index = list(map(type, code)).index(PairedOps)
    code[index : index + 1] = change(code[index])
    return replace(program, instructions=(tuple(code), *program.instructions[1:]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(schedules.NAMES), st.integers(1, 4), st.integers(1, 10), st.sampled_from([0.0, 0.1]), st.data())
def test_pairs_and_idle_replicas_never_deadlock(name, pp, microbatches, comm, data):
    schedule = resolve_schedule(name, pp, microbatches)
    gain = data.draw(st.sampled_from([0.0, 0.1, 0.5]))
    step = paired_step(schedule, comm, gain)
    assert find_pairs(schedule, step.costs, gain).makespan <= simulate(schedule, step.costs).makespan + 1e-6
    fewer = lower(replace(step, num_microbatches=data.draw(st.integers(0, microbatches))))
    assert list(map(str, pairs_in(fewer))) == list(map(str, pairs_in(lower_unverified(step))))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pair: [PairedOps(pair.backward, pair.forward)], "must pair an F with a B, W or BW"),
        (lambda pair: [PairedOps(pair.forward[:-1], pair.backward)], "must be Enter, its op and Leave"),
        (lambda pair: [PairedOps(pair.forward[::2], pair.backward)], "stands where the schedule has F"),
        (lambda pair: [pair, pair], "stands where the schedule has"),
    ],
)
def test_a_malformed_pair_is_refused(change, cause):
    with pytest.raises(FullpipeError, match=cause):
        verify(with_first_pair(lower(paired_step(resolve_schedule("dualpipev", 2, 6))), change))


def test_a_forward_cannot_be_paired_with_its_own_backward():
    program = lower(replace(paired_step(resolve_schedule("1f1b", 1, 1)), all_gather_weights=False, overlap_gain=None))
    (code,) = program.instructions
    with pytest.raises(FullpipeError, match="of which it is independent"):
        verify(replace(program, instructions=((PairedOps(code[:3], code[3:6]), *code[6:]),)))


def test_replicas_that_pair_differently_deadlock():
    """Unpaired, the two ops' all-to-alls come one op after the other, and paired they alternate."""
    paired = lower(paired_step(resolve_schedule("1f1b", 1, 3)))
    unpaired = with_first_pair(paired, lambda pair: pair.backward + pair.forward)
    verify(unpaired)
    with pytest.raises(FullpipeError, match=r"deadlocks.* beside .*replica 0.*Enter BW.*replica 1"):
        verify(paired, unpaired)


def test_dualpipev_pairs_most_of_its_ops_and_1f1b_few():
    def share(name, pp):
        schedule = resolve_schedule(name, pp, 16)
        return len(find_pairs(schedule, Costs.uniform(schedule.placement), 0.2).pairs) / (16 * schedule.stages)

    assert share("1f1b", 1) == 15 / 16
    assert share("dualpipev", 4) > 0.7 and share("1f1b", 4) < 0.4
