"""The search against the schedulers of the papers' authors, and its speed: python benchmarks/search.py [NAME]"""

import json
import sys
from functools import partial
from pathlib import Path
from statistics import mean
from time import process_time

from fullpipe.schedule import Costs, simulate
from fullpipe.schedule import families as schedules
from fullpipe.schedule.search.shortest import search

SETTINGS = json.loads((Path(__file__).parents[1] / "tests" / "schedule" / "families" / "schedules.json").read_text())[
    "settings"
]
SEARCHED = ("zb1p", "zb2p", "zbv", "v-half", "v-min")


def pricing(costs, w_memory):
    return lambda placement: Costs.uniform(placement, *costs, w_memory)


def timed(function):
    search.cache_clear()
    start = process_time()
    return function(), process_time() - start


def compare(setting):
    """Print one row, and return the share of the authors' idle time that auto saves."""
    pp, microbatches, results = setting["pp"], setting["microbatches"], setting["results"]
    price = pricing(setting["costs"], setting["w_memory"])
    build = partial(schedules.build, pp=pp, microbatches=microbatches, price=price)
    auto, seconds = timed(partial(build, "auto"))
    spans = {s.name: simulate(s, price(s.placement)).makespan for s in (auto, *map(build, SEARCHED))}
    limit, work = schedules.default_limit("auto", pp, microbatches, price), microbatches * sum(setting["costs"][:3])
    theirs = min(result["makespan"] for result in results.values() if result["peak_memory"] <= limit)
    saved = 1 - (spans["auto"] - work) / (theirs - work)
    bound = schedules.lower_bound(auto.placement, microbatches, price(auto.placement), limit)
    cells = [f"{spans[name] / results[name]['makespan'] - 1:+.2%}" for name in SEARCHED]
    shape = "looped" if auto.placement[:pp] * (auto.stages // pp) == auto.placement else "V"
    cells += [f"{saved:.1%}", f"{shape} {auto.stages // pp}", f"{spans['auto'] / bound - 1:.2%}", f"{seconds:.2f}"]
    print("|", " | ".join([setting["name"], *cells]), "|", flush=True)
    return saved


def times():
    price = pricing((100, 120, 80, 4), 0.5)
    small = partial(schedules.build, pp=4, microbatches=32, price=price)
    print(f"auto at P=4, M=32: {timed(partial(small, 'auto'))[1]:.2f} s")
    print(f"all schedules at P=4, M=32: {timed(lambda: list(map(small, schedules.NAMES)))[1]:.2f} s")
    for microbatches in (128, 512):
        schedule = schedules.build("interleaved", 64, microbatches)
        seconds = timed(partial(simulate, schedule, price(schedule.placement)))[1]
        print(f"simulating interleaved at P=64, M={microbatches}, v=2: {seconds:.2f} s")


if __name__ == "__main__":
    columns = ["Setting", *SEARCHED, "auto: idle saved", "placement", "over bound", "seconds"]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))
    wanted = sys.argv[1:] or [""]
    savings = [compare(setting) for setting in SETTINGS if any(part in setting["name"] for part in wanted)]
    print(f"\nidle time saved by auto, on average: {mean(savings):.1%}")
    times()
