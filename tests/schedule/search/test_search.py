"""What holds for any costs: schedules run, keep to their memory, and lie between the bound and the named ones."""

import os
import subprocess
import sys
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.lowering import lower
from fullpipe.schedule import Costs, StepSpec, peak_memory, simulate
from fullpipe.schedule.families import NAMES, build, default_limit, lower_bound
from fullpipe.schedule.families.placements import looped, v_shaped

SEARCHED = ("zb1p", "zb2p", "zbv", "v-half", "v-min", "auto")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@st.composite
def prices(draw):
    """Costs that differ by stage and by placement. Some stages take no time or no memory."""
    seed, comm = draw(st.integers(0, 999)), draw(st.sampled_from([0, 0.05, 0.5, 4]))
    w_memory, scales = draw(st.sampled_from([0, 0.4, 1])), draw(st.sampled_from([[1], [0.8, 1, 1.3], [0, 0.1, 1, 3]]))

    def price(placement):
        random, share = Random(f"{seed} {placement}"), 1 / placement.count(0)
        f, b, w, memory = (tuple(share * random.choice(scales) for _ in placement) for _ in range(4))
        return Costs((*f[:-1], f[-1] + 0.2), b, w, memory, comm, w_memory)

    return price


def measure(schedule, price):
    costs = price(schedule.placement)
    return simulate(schedule, costs).makespan, max(peak_memory(schedule, costs))


@pytest.mark.sweep
@seeded
@given(st.integers(1, 5), st.integers(1, 12), prices())
def test_every_schedule_runs_within_its_limit_and_above_the_bound(pp, microbatches, price):
    results = {}
    for name in NAMES:
        schedule = build(name, pp, microbatches, price=price)
        costs = price(schedule.placement)
        lower(StepSpec(schedule, costs))
        makespan, peak = results[name] = measure(schedule, price)
        assert schedule.microbatches == microbatches
        assert lower_bound(schedule.placement, microbatches, costs, peak) <= makespan * (1 + 1e-7), name
        assert lower_bound(schedule.placement, microbatches, costs) <= makespan * (1 + 1e-9), name
        if name in SEARCHED:
            assert peak <= default_limit(name, pp, microbatches, price), name
    limit = default_limit("auto", pp, microbatches, price)
    assert results["auto"][0] <= min(makespan for makespan, peak in results.values() if peak <= limit) * (1 + 1e-8)


@pytest.mark.sweep
@seeded
@given(st.integers(1, 5), st.integers(1, 12), prices(), st.floats(3, 12))
def test_a_given_limit_is_kept_and_auto_makes_the_most_of_it(pp, microbatches, price, limit):
    limit = round(limit, 3)
    results = {name: measure(build(name, pp, microbatches, None, price, limit), price) for name in SEARCHED}
    assert all(peak <= limit for _, peak in results.values())
    others = [*results.values(), *(measure(build(name, pp, microbatches, None, price), price) for name in NAMES[:-1])]
    assert results["auto"][0] <= min(makespan for makespan, peak in others if peak <= limit) * (1 + 1e-8)


@pytest.mark.parametrize("name", SEARCHED)
def test_one_microbatch_of_memory_is_enough(name):
    assert measure(build(name, 3, 5, memory_limit=1), Costs.uniform)[1] == 1


@pytest.mark.parametrize("placement", [looped(3), looped(3, 2), v_shaped(3), v_shaped(3, 3), looped(3, 4)])
@pytest.mark.parametrize("microbatches", [1, 2, 7])
def test_auto_keeps_the_only_placement_that_has_a_price(placement, microbatches):
    schedule = build("auto", 3, microbatches, price=lambda place: Costs.uniform(place) if place == placement else None)
    assert schedule.placement == placement


@pytest.mark.parametrize("chunks", [1, 2, 3, 6])
def test_auto_keeps_pinned_chunks(chunks):
    assert build("auto", 3, 6, chunks).stages == 3 * chunks


def test_ties_go_to_fewer_chunks():
    assert build("auto", 1, 4).orders == build("1f1b", 1, 4).orders
    assert build("auto", 4, 1, price=lambda place: Costs.uniform(place, 1, 1, 0)).stages == 4


def test_slow_links_call_for_fewer_chunks():
    assert build("auto", 4, 8).stages == 16
    assert build("auto", 4, 8, price=lambda place: Costs.uniform(place, comm=5)).stages == 4


def test_every_process_finds_the_same_schedule():
    code = (
        "from fullpipe.schedule import Costs; from fullpipe.schedule.families import NAMES, build\n"
        "price = lambda place: Costs.uniform(place, 5, 6, 2, 1)\n"
        "print([build(name, 3, 10, price=price) for name in NAMES[::{}]][::{}])"
    )
    # The order of the calls differs too, since they share a cache.
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", code.format(step, step)], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed, step in (("1", 1), ("2", -1))
    ]
    assert outputs[0] == outputs[1]
