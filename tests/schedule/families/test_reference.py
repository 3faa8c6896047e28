"""The search against the schedulers of the papers' authors, as recorded in schedules.json."""

import json
from pathlib import Path
from statistics import mean

import pytest

from fullpipe.schedule import Costs, peak_memory, simulate
from fullpipe.schedule.families import build

SETTINGS = json.loads((Path(__file__).with_name("schedules.json")).read_text())["settings"]
CASES = [
    pytest.param(one, id=one["name"], marks=[pytest.mark.sweep] if one["pp"] * one["microbatches"] > 768 else [])
    for one in SETTINGS
]


def measure(name, setting):
    def price(placement):
        return Costs.uniform(placement, *setting["costs"], setting["w_memory"])

    schedule = build(name, setting["pp"], setting["microbatches"], price=price)
    costs = price(schedule.placement)
    return simulate(schedule, costs).makespan, max(peak_memory(schedule, costs))


def idle_saved(setting):
    """The share of the idle time of the authors' best at 1F1B's memory that auto does without."""
    makespan, peak = measure("auto", setting)
    limit = setting["results"]["1f1b"]["peak_memory"]
    assert peak <= limit
    theirs = min(result["makespan"] for result in setting["results"].values() if result["peak_memory"] <= limit)
    return (theirs - makespan) / (theirs - setting["microbatches"] * sum(setting["costs"][:3]))


@pytest.mark.parametrize("setting", CASES)
@pytest.mark.parametrize(("name", "ranks_worth"), [("zb1p", 1), ("zb2p", 2), ("zbv", 1)])
def test_zero_bubble_is_within_half_a_percent(name, ranks_worth, setting):
    makespan, peak = measure(name, setting)
    assert makespan <= 1.005 * setting["results"][name]["makespan"]
    assert peak <= ranks_worth * setting["pp"]


@pytest.mark.parametrize("setting", CASES)
@pytest.mark.parametrize("name", ["v-half", "v-min"])
def test_the_frugal_schedules_are_within_three_percent_at_no_more_memory(name, setting):
    makespan, peak = measure(name, setting)
    assert makespan <= 1.03 * setting["results"][name]["makespan"]
    assert peak <= setting["results"][name]["peak_memory"]


@pytest.mark.parametrize("setting", CASES)
def test_auto_is_never_behind(setting):
    assert idle_saved(setting) >= -1e-9


@pytest.mark.sweep
def test_auto_idles_a_quarter_less_on_average():
    assert mean(map(idle_saved, SETTINGS)) >= 0.25
