from dataclasses import replace
from math import inf, nan

import pytest

from fullpipe.errors import FullpipeError
from fullpipe.schedule import Costs
from fullpipe.schedule.families import NAMES, build, default_limit, placement


def priced(*costs):
    return lambda place: Costs.uniform(place, *costs)


@pytest.mark.parametrize("name", NAMES)
def test_a_schedule_is_what_was_asked_for(name):
    schedule = build(name, 3, 5)
    assert (schedule.name, schedule.pp, schedule.microbatches) == (name, 3, 5)
    assert name == "auto" or schedule.placement == placement(name, 3)


def test_placements():
    assert placement("1f1b", 3) == (0, 1, 2)
    assert placement("interleaved", 2) == (0, 1, 0, 1)
    assert placement("interleaved", 2, 3) == (0, 1, 0, 1, 0, 1)
    assert placement("zbv", 3, 2) == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("interleave", 2, 4), "unknown schedule 'interleave' .did you mean 'interleaved'.*naive, gpipe"),
        (("ZB-V", 2, 4), "did you mean 'zbv'"),
        (("", 2, 4), "unknown schedule ''; use one of"),
        (("1f1b", 0, 4), "pp=0"),
        (("1f1b", 2, 0), "microbatches=0"),
        (("1f1b", 2, 2.5), "microbatches=2.5"),
        (("interleaved", 2, 4, 0), "chunks=0"),
        (("1f1b", 2, 4, 2), "chunks=2 .* use chunks=1"),
        (("zbv", 2, 4, 3), "chunks=3 .* use chunks=2"),
        (("auto", 2, 4, 0), "chunks=0"),
        (("auto", 10**9, 4), "pp=1000000000 is too large"),
        (("1f1b", 64, 10**6), "keep their product at 333,333 or less"),
        (("auto", 2, 4, None, priced(-1, 1, 1)), "forward cost is -1"),
        (("zbv", 2, 4, None, priced(1, nan, 1)), "backward cost is nan"),
        (("1f1b", 2, 4, None, priced(1, 1, 1, inf)), "comm cost is inf"),
        (("zb1p", 2, 4, None, priced(1e308, 1, 1)), "too large"),
        (("auto", 2, 4, None, priced(0, 0, 0, 1)), "all 0"),
        (("auto", 2, 4, None, priced(1, 1, 1, 0, 1.5)), "w_memory=1.5"),
        (("auto", 2, 4, None, lambda place: None), "no placement"),
        (("auto", 2, 4, None, None, 0.9), "memory_limit=0.9 .* use 1 or more"),
        (("zb1p", 2, 4, None, None, nan), "memory_limit=nan"),
        (("gpipe", 2, 4, None, None, 3), "gpipe holds 4 micro-batches, over memory_limit=3"),
    ],
)
def test_refusals_are_one_line(arguments, message):
    with pytest.raises(FullpipeError, match=message) as error:
        build(*arguments)
    assert "\n" not in str(error.value)


def test_default_limits():
    limits = {"zb1p": 8, "zb2p": 16, "zbv": 8, "v-half": 5, "v-min": 4, "auto": 8, "1f1b": None}
    assert {name: default_limit(name, 8, 24) for name in limits} == limits
    assert default_limit("auto", 8, 3) == 3


def test_default_limits_follow_the_stages_memory():
    def price(place):
        return replace(Costs.uniform(place), memory=(0.25, 1.75)) if place == (0, 1) else None

    assert default_limit("auto", 2, 8, price) == 1.75
    assert default_limit("zb1p", 2, 8, price) == 3.5
