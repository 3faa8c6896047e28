"""The bubble and memory formulas of schedules.json are the oracle."""

import json
from itertools import product
from math import ceil
from pathlib import Path

import pytest
from pytest import approx

from fullpipe.schedule import Costs, dataflow, peak_memory, simulate
from fullpipe.schedule.families import build

SETTINGS = json.loads((Path(__file__).with_name("schedules.json")).read_text())["settings"]
SIZES = list(product((1, 2, 3, 4, 5), (1, 2, 3, 4, 5, 6, 7, 9, 12)))
COSTS = [(1, 1, 1), (3, 4, 2), (4, 3, 1)]


def timeline(schedule, *costs):
    return simulate(schedule, Costs.uniform(schedule.placement, *costs))


def in_flight(schedule):
    return peak_memory(schedule, Costs.uniform(schedule.placement, w_memory=1.0))


@pytest.mark.parametrize("c", [0, 0.5, 7])
def test_naive_gpipe_and_1f1b(c):
    for (p, m), (f, b, w) in product(SIZES, COSTS):
        t = f + b + w
        forms = {
            "naive": (m * (p * t + 2 * (p - 1) * c), [1] * p),
            "gpipe": ((m + p - 1) * t + 2 * (p - 1) * c, [m] * p),
            "1f1b": ((m + p - 1) * t + 2 * c * (p + m - 2 - ceil((m - 1) / p)), [min(m, p - r) for r in range(p)]),
        }
        for name, (makespan, peaks) in forms.items():
            schedule = build(name, p, m)
            assert timeline(schedule, f, b, w, c).makespan == approx(makespan), (name, p, m)
            assert in_flight(schedule) == approx(peaks), (name, p, m)


@pytest.mark.parametrize("v", [1, 2, 3, 4])
def test_interleaved(v):
    for (p, m), costs in product(SIZES, COSTS):
        schedule = build("interleaved", p, m, v)
        if m >= p:
            assert timeline(schedule, *costs).makespan == approx((m + (p - 1) / v) * sum(costs)), (p, m)
        if m % p == 0:
            assert in_flight(schedule) == approx([min(v * m, (v - 1) * p + 2 * (p - 1 - r) + 1) / v for r in range(p)])


def searched(name, p, m, *costs):
    return timeline(build(name, p, m, price=lambda placement: Costs.uniform(placement, *costs)), *costs).makespan


@pytest.mark.parametrize(("f", "b", "w"), [*COSTS, (1, 2, 5), (2, 2, 0)])
def test_zb1p_is_no_longer_than_zb_h1(f, b, w):
    for p, m in SIZES:
        if m >= p:
            assert searched("zb1p", p, m, f, b, w) <= m * (f + b + w) + (p - 1) * max(f + b - w, f, b), (p, m)


@pytest.mark.parametrize(("f", "b", "w"), COSTS)
def test_zb2p_is_no_longer_than_zb_h2(f, b, w):
    for p, m in SIZES:
        if m >= 2 * p - 1:
            assert searched("zb2p", p, m, f, b, w) <= m * (f + b + w) + (p - 1) * max(f, f + b - 2 * w), (p, m)


@pytest.mark.parametrize("p", range(1, 9))
def test_zbv(p):
    for m in range(p, 2 * p + 3):
        assert searched("zbv", p, m, 2, 2, 2) == 6 * m + p - 1, m


@pytest.mark.parametrize("p", range(2, 7))
def test_dualpipev(p):
    schedule = build("dualpipev", p, 3 * p)
    assert timeline(schedule, 2, 2, 2).makespan == 6 * 3 * p + p - 1
    assert max(in_flight(schedule)) == p + 0.5


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: setting["name"])
def test_1f1b_equals_the_published_figures(setting):
    schedule = build("1f1b", setting["pp"], setting["microbatches"])
    costs = Costs.uniform(schedule.placement, *setting["costs"], setting["w_memory"])
    result, expected = simulate(schedule, costs), setting["results"]["1f1b"]
    assert result.makespan == expected["makespan"]
    assert result.span_bubble == approx(expected["span_bubble"], abs=5e-5)
    assert max(peak_memory(schedule, costs)) == expected["peak_memory"]


def test_bubble_measures():
    assert timeline(build("naive", 4, 32)).bubble == approx(0.75)
    assert timeline(build("1f1b", 4, 32)).bubble == approx(3 / 35)
    assert timeline(build("1f1b", 4, 32)).bubble_overhead == approx(3 / 32)
    assert timeline(build("interleaved", 4, 32)).bubble_overhead == approx(3 / 64)


def test_two_chunks_about_double_the_messages():
    def messages(schedule):
        return sum(len(dataflow(schedule).outgoing(op)) for order in schedule.orders for op in order)

    assert (messages(build("1f1b", 4, 32)), messages(build("interleaved", 4, 32))) == (2 * 3 * 32, 2 * 7 * 32)
