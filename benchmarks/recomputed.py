"""Recomputation in an emulated deep pipeline: 1F1B beside `auto` at the same memory. See benchmarks/emulated.py.

python -m benchmarks.recomputed
"""

import argparse
from dataclasses import replace
from functools import partial
from unittest import mock

from benchmarks.sleeping import Emulation
from benchmarks.timing import hide_gpus, join, positive, print_table, ratios, spread, time_steps
from fullpipe.launch.launcher import launch
from fullpipe.schedule import Schedule, peak_memory, recompute, simulate

PLAIN = "1f1b, recomputing within B"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recomputed", description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--ranks", type=positive, default=Emulation.ranks)
    parser.add_argument("--microbatches", type=positive, default=Emulation.microbatches)
    args = parser.parse_args()
    hide_gpus()
    emulation = Emulation(args.ranks, args.microbatches)
    emulation = replace(emulation, op=launch(emulation.measure_op, emulation.ranks, 1), recompute=True)
    orders = {PLAIN: emulation.schedule("1f1b")} | {name: emulation.schedule(name) for name in ("1f1b", "auto")}
    seconds, rows = launch(partial(measure, emulation, orders, args.rounds), emulation.ranks, 1), []
    for name, order in orders.items():
        costs = emulation.costs(order.placement)
        if name == PLAIN:
            costs = replace(costs, rebuilds=tuple(each._replace(blocks=0) for each in costs.rebuilds))
        simulated, memory = simulate(order, costs).makespan, max(peak_memory(order, costs))
        gain = spread(ratios(seconds[PLAIN], seconds[name]), ".3f")
        rows.append((name, order.chunks, f"{memory:.2f}", spread(seconds[name], ".2f"), f"{simulated:.2f}", gain))
    print(f"P={args.ranks}, M={args.microbatches}, {args.rounds} rounds, {1000 * emulation.op:.2f} ms for an op.")
    print_table(("Schedule", "Chunks", "Micro-batches held", "Step, s", "Simulated", "Times as fast"), rows)


def measure(emulation: Emulation, orders: dict[str, Schedule], rounds: int) -> dict[str, list[float]]:
    join(emulation.ranks)
    steps = {name: partial(emulation.pipeline(order).train_step, emulation.batch()) for name, order in orders.items()}
    with mock.patch.object(recompute, "blocks_ahead", lambda *_: {}):
        steps[PLAIN]()  # the first step lowers the program
    return time_steps(steps, rounds)


if __name__ == "__main__":
    from benchmarks import recomputed  # ranks find `measure` by its module's name

    recomputed.main()
