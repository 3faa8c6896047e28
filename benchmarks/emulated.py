"""An emulated deep pipeline: layers sleep for their costs while real ranks send real tensors.

    python -m benchmarks.emulated

Messages are not delayed. The orders are built for the paper's costs, its 0.527 ms a hop included, and the simulator
then times them with the hop that is measured between these ranks. Both count the processor time of an op, as measured
beforehand under 1F1B. A step has no optimizer.
"""

import argparse
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import torch_schedules
from benchmarks.sleeping import HOP, Emulation
from benchmarks.timing import hide_gpus, join, positive, print_table, ratios, spread, time_steps, verdict
from fullpipe.launch.launcher import launch
from fullpipe.schedule import Schedule, peak_memory, simulate
from fullpipe.schedule import families as schedules

TOLERANCE, ZBV_GAIN = 0.05, 1.2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.emulated", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the costs; at 1 a step takes 2 to 3 s")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--ranks", type=positive, default=Emulation.ranks)
    parser.add_argument("--microbatches", type=positive, default=Emulation.microbatches)
    parser.add_argument("--width", type=positive, default=Emulation.width, help="fp32 numbers in a message")
    parser.add_argument("--schedules", nargs="+", choices=schedules.NAMES, default=schedules.NAMES)
    parser.add_argument("--torch", nargs="*", choices=torch_schedules.SCHEDULES, default=[*torch_schedules.SCHEDULES])
    args = parser.parse_args()
    if not args.scale > 0 or args.ranks < 2:
        parser.error(f"--scale {args.scale} must be above 0, and --ranks {args.ranks} at least 2")
    hide_gpus()
    emulation = Emulation(args.ranks, args.microbatches, args.scale, args.width)
    emulation = replace(emulation, op=launch(emulation.measure_op, emulation.ranks, 1))
    orders = {name: emulation.schedule(name) for name in args.schedules}
    hop, seconds = launch(partial(measure, emulation, orders, args.torch, args.rounds), emulation.ranks, 1)
    print(
        f"Emulated: layers sleep for the 6.2B model's costs × {args.scale:g}. P={args.ranks}, M={args.microbatches}, "
        f"{args.rounds} rounds, messages of {4 * args.width} bytes.\nMessages are not delayed: the simulator is given "
        f"the measured hop of {1000 * hop:.3f} ms in place of the paper's {1000 * HOP * args.scale:.3f} ms, "
        f"and {1000 * emulation.op:.3f} ms for an op."
    )
    _report(emulation, orders, hop, seconds)


def measure(
    emulation: Emulation, orders: dict[str, Schedule], peers: list[str], rounds: int
) -> tuple[float, dict[str, list[float]]]:
    join(emulation.ranks)
    batch = emulation.batch()
    steps = {name: partial(emulation.pipeline(order).train_step, batch) for name, order in orders.items()}
    steps |= {f"torch {name}": partial(emulation.torch_backward(name), *batch) for name in peers}
    seconds = time_steps(steps, rounds)
    return emulation.measure_hop(), seconds


def _report(emulation: Emulation, orders: dict[str, Schedule], hop: float, seconds: dict[str, list[float]]) -> None:
    rows, memory = [], {}
    for name, order in orders.items():
        costs = emulation.costs(order.placement, hop)
        simulated, memory[name] = simulate(order, costs).makespan, max(peak_memory(order, costs))
        error = median(seconds[name]) / simulated - 1
        figures = spread(seconds[name], ".0f", 1000), f"{1000 * simulated:.0f}", f"{error:+.1%}"
        rows.append((name, f"{memory[name]:.3g}", *figures, verdict(abs(error) <= TOLERANCE)))
    columns = "Peak micro-batches", "Step in ms: median (quartiles)", "Simulated", "Off by", f"Within {TOLERANCE:.0%}"
    print_table(("Schedule (emulated)", *columns), rows)

    rows = []
    for name in (name for name in torch_schedules.SCHEDULES if f"torch {name}" in seconds):
        like, theirs = name if name in schedules.NAMES else "zbv", seconds[f"torch {name}"]
        ratio = f"{spread(ratios(theirs, seconds[like]), '.3f')} of {like}" if like in seconds else ""
        rows.append((name, spread(theirs, ".0f", 1000), ratio))
    if rows:
        print_table(("torch's schedule (emulated)", "Step in ms: median (quartiles)", "Over our step"), rows)

    if {"zbv", "1f1b"} <= orders.keys():
        gains = ratios(seconds["1f1b"], seconds["zbv"])
        met = median(gains) >= ZBV_GAIN and memory["zbv"] <= memory["1f1b"] + 1e-9
        print(
            f"\nEmulated: ZBV gives {spread(gains, '.3f')} times 1F1B's throughput, holding {memory['zbv']:.3g} "
            f"micro-batches against {memory['1f1b']:.3g}. Goal {ZBV_GAIN} at equal memory: {verdict(met)}."
        )


if __name__ == "__main__":
    from benchmarks import emulated  # ranks find `measure` by its module's name

    emulated.main()
