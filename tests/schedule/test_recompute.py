"""R: recomputation while a gradient is on its way, and the memory of recomputed stages."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.lowering import lower
from fullpipe.schedule import BlockMemory, Costs, Kind, Rebuild, Recompute, StepSpec, peak_memory, simulate, verify
from fullpipe.schedule.families import NAMES, build
from fullpipe.schedule.memory import levels_and_peaks
from fullpipe.schedule.recompute import blocks_ahead, memory_over_time

BLOCKS = 12  # of a rank


def recomputed(placement, input_share=1 / 16, comm=0.0, memory_limit=0.0):
    """F, the recomputation, B and W each take a rank 1."""
    costs, stages = Costs.uniform(placement, backward=2.0, comm=comm), len(placement)
    blocks = BLOCKS * (max(placement) + 1) // stages
    block = BlockMemory(input_share / BLOCKS, 0.75 / BLOCKS, (1 - input_share) / BLOCKS)
    rebuilds = (Rebuild.of([block] * blocks),) * stages
    memory = (blocks * block.held,) * stages
    return replace(costs, memory=memory, recompute=costs.forward, rebuilds=rebuilds, memory_limit=memory_limit)


def within_b(costs):
    return replace(costs, rebuilds=tuple(rebuild._replace(blocks=0) for rebuild in costs.rebuilds))


def test_with_memory_to_spare_the_way_back_through_the_pipeline_holds_no_recomputation():
    schedule = build("1f1b", 4, 8)
    costs = recomputed(schedule.placement, memory_limit=2.0)
    assert simulate(schedule, within_b(costs)).makespan == 4 * (8 + 3)
    timeline = simulate(schedule, costs)
    assert timeline.makespan == 4 * 8 + 3 * 3
    assert [event.op.kind for event in timeline.events[0][-2:]] == [Kind.R, Kind.BW]
    assert max(level for _, level in memory_over_time(timeline, costs)[0]) == pytest.approx(4 / 16 + 11 / 12 * 15 / 16)
    assert Kind.R not in {event.op.kind for event in timeline.events[-1]}  # the last stage waits for no gradient


def test_without_it_one_block_runs_ahead_and_more_as_the_pipeline_drains():
    schedule = build("1f1b", 4, 6)
    ahead = blocks_ahead(schedule, recomputed(schedule.placement))
    assert [blocks for op, blocks in ahead.items() if op.stage == 0] == [1, 1, 1, 1, 2, 3]


def test_a_stage_whose_last_block_is_kept_has_no_room_for_another_at_its_peak():
    schedule = build("1f1b", 2, 4)
    rebuild = Rebuild.of([BlockMemory(0.05, 0.4, 0.45), BlockMemory(0.5, 0.4)])
    costs = replace(Costs.uniform((0, 1)), memory=(0.55, 0.55), recompute=(0.5, 0.5), rebuilds=(rebuild, rebuild))
    assert [op.microbatch for op in blocks_ahead(schedule, costs)] == [3]


def test_what_b_leaves_to_w_counts():
    costs = recomputed((0,))
    fused, split = (max(peak_memory(build(name, 1, 1), costs)) for name in ("1f1b", "zb1p"))
    assert (fused, split) == pytest.approx((1 / 16, 1 / 16 + 11 / 12 * (0.75 - 1 / 16)))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from(NAMES),
    st.integers(1, 4),
    st.integers(1, 7),
    st.sampled_from([1 / 16, 0.5]),
    st.sampled_from([0.0, 0.3]),
    st.booleans(),
)
def test_r_delays_nothing_raises_no_peak_and_is_lowered(name, pp, microbatches, input_share, comm, validates):
    def price(placement):
        return recomputed(placement, input_share, comm)

    schedule = build(name, pp, microbatches, price=price)
    costs = price(schedule.placement)
    timeline, plain = simulate(schedule, costs), simulate(schedule, within_b(costs))
    assert timeline.makespan <= plain.makespan + 1e-9
    assert timeline.busy == pytest.approx(plain.busy)
    ahead = blocks_ahead(schedule, costs)
    for order, peak in zip(schedule.orders, peak_memory(schedule, costs), strict=True):
        for op, (level, _) in zip(order[1:], levels_and_peaks(order, costs), strict=False):
            assert op not in ahead or level + (ahead[op] - 1) * costs.rebuilds[op.stage].size <= peak + 1e-6
    program = lower(StepSpec(schedule, costs, post_validation=validates))
    found = {each.op[1:]: each.blocks for code in program.instructions for each in code if isinstance(each, Recompute)}
    assert found == {op[1:]: blocks for op, blocks in ahead.items()}


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(2, 4), st.integers(1, 9), st.sampled_from([1 / 16, 0.5]), st.sampled_from([0.0, 0.1]))
def test_auto_holds_no_more_than_a_recomputed_1f1b_and_is_no_slower(pp, microbatches, input_share, comm):
    def outcome(name):
        schedule = build(name, pp, microbatches, price=lambda placement: recomputed(placement, input_share, comm))
        costs = recomputed(schedule.placement, input_share, comm)
        return simulate(schedule, costs).makespan, max(peak_memory(schedule, costs))

    assert all(ours <= theirs + 1e-6 for ours, theirs in zip(outcome("auto"), outcome("1f1b"), strict=True))


def test_at_that_memory_a_deep_pipeline_gains_over_a_fifth():
    plain, found = (build(name, 8, 24, price=recomputed) for name in ("1f1b", "auto"))
    slow = simulate(plain, within_b(recomputed(plain.placement))).makespan
    assert slow / simulate(found, recomputed(found.placement)).makespan > 1.2


@pytest.mark.parametrize("name", ["zb1p", "zbv", "auto"])
@pytest.mark.parametrize("limit", [0.8, 1.5])
def test_a_memory_limit_holds(name, limit):
    schedule = build(name, 4, 8, price=recomputed, memory_limit=limit)
    assert max(peak_memory(schedule, recomputed(schedule.placement))) <= limit


def test_a_limit_with_no_room_for_what_b_leaves_to_w_is_refused():
    with pytest.raises(FullpipeError, match=r"memory_limit=0.3 cannot hold one micro-batch; use 0.6928 or more"):
        build("zb1p", 4, 8, price=recomputed, memory_limit=0.3)


def test_verify_refuses_an_r_that_is_apart_from_its_b():
    schedule = build("1f1b", 2, 2)
    program = lower(StepSpec(schedule, recomputed(schedule.placement)))
    moved = program.map_ranks(lambda code: sorted(code, key=lambda each: not isinstance(each, Recompute)))
    with pytest.raises(FullpipeError, match=r"R\(stage 0, micro-batch 0\) .* must come right before its B"):
        verify(moved)
