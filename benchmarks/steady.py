"""The emulated deep pipeline in steady state, through `fit` with clipping on: `python -m benchmarks.steady`.

A step includes the gradient norm and fused AdamW. Idle time is all of a step that its layers do not sleep for.
"""

import argparse
from functools import partial
from statistics import median

import torch

from benchmarks.sleeping import BACKWARD, FORWARD, WEIGHT, Emulation
from benchmarks.timing import hide_gpus, join, positive, print_table
from fullpipe.launch.launcher import launch
from fullpipe.planner.steps import steady_step_time
from fullpipe.schedule import PIPEDREAM_2BW, simulate

# The schedule, and whether steps may run into each other.
RUNS = {
    "1f1b": ("1f1b", None),
    "zb2p, waiting": ("zb2p", False),
    "zb2p": ("zb2p", True),  # `fit` cannot tell the gain from the sizes of layers that sleep
    PIPEDREAM_2BW: (PIPEDREAM_2BW, None),
}


def measure(emulation: Emulation, runs: dict, steps: int) -> tuple[float, dict[str, float]]:
    join(emulation.ranks)
    seconds = {}
    for name, (schedule, validating) in runs.items():
        pipe = emulation.pipeline(emulation.schedule(schedule))
        optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
        records = list(pipe.fit([emulation.batch()] * (steps + 3), optimizer, 1e3, post_validation=validating))
        assert all(record.grad_norm < 1e3 for record in records)
        seconds[name] = median(record.seconds for record in records[1:-2])
    return emulation.measure_hop(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steady", description=__doc__)
    parser.add_argument("--steps", type=positive, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the costs")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=[*RUNS], help="1f1b always runs")
    args = parser.parse_args()
    runs, emulation = {name: RUNS[name] for name in ("1f1b", *args.runs)}, Emulation(scale=args.scale)
    hide_gpus()
    hop, seconds = launch(partial(measure, emulation, runs, args.steps), emulation.ranks, 1)
    busy, rows = args.scale * emulation.microbatches * (FORWARD + BACKWARD + WEIGHT), []
    for name, (schedule, validating) in runs.items():
        order = emulation.schedule(schedule)
        costs = emulation.costs(order.placement, hop)
        simulated = simulate(order, costs).makespan if validating is False else steady_step_time(order, costs)
        idle = (f"{1 - busy / step:.1%}" for step in (seconds[name], simulated))
        rows.append([name, f"{seconds[name]:.3f} s", *idle, f"{seconds['1f1b'] / seconds[name]:.3f}"])
    print(
        f"Emulated: P={emulation.ranks}, M={emulation.microbatches}, costs × {args.scale:g}, hop {1000 * hop:.2f} ms."
    )
    print_table(["Schedule", "Step", "Idle", "Idle in simulation", "Times 1F1B's throughput"], rows)


if __name__ == "__main__":
    from benchmarks import steady  # ranks find `measure` by its module's name

    steady.main()
