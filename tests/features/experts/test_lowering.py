from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.features.experts.lowering import adjacent, find_pairs, join_pairs
from fullpipe.schedule import (
    Costs,
    Kind,
    PairedOps,
    add_collectives,
    add_lockstep,
    first_microbatches,
    lower,
    simulate,
    verify,
)
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families.custom import resolve


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(schedules.NAMES), st.integers(1, 4), st.integers(1, 10), st.sampled_from([0.0, 0.1]), st.data())
def test_pairs_and_idle_replicas_never_deadlock(name, pp, microbatches, comm, data):
    schedule = resolve(name, pp, microbatches)
    gain = data.draw(st.sampled_from([0.0, 0.1, 0.5]))
    pairing = find_pairs(schedule, costs := Costs.uniform(schedule.placement, comm=comm), gain)
    assert pairing.makespan <= simulate(schedule, costs).makespan + 1e-6
    program = add_collectives(lower(schedule, costs, pairing=pairing), gather=True, reduce=True)
    pairs, fullest = adjacent(program, pairing.pairs), add_lockstep(program, wide=False)
    verify(fullest, fewer := first_microbatches(fullest, data.draw(st.integers(0, microbatches))))
    for replica in (fullest, fewer):
        joined = [one for code in join_pairs(replica, pairs).instructions for one in code if isinstance(one, PairedOps)]
        assert len(joined) == len(pairs)
        assert all(one.forward[0].op.kind is Kind.F and max(len(one.forward), len(one.backward)) <= 3 for one in joined)


def test_dualpipev_pairs_most_of_its_ops_and_1f1b_few():
    def share(name, pp):
        schedule = resolve(name, pp, 16)
        return len(find_pairs(schedule, Costs.uniform(schedule.placement), 0.2).pairs) / (16 * schedule.stages)

    assert share("1f1b", 1) == 15 / 16
    assert share("dualpipev", 4) > 0.7 and share("1f1b", 4) < 0.4
