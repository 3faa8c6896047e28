"""Run the benchmark, and print its results as Markdown tables."""

import argparse
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from statistics import median

import torch

from benchmarks import chats
from benchmarks.entrants import OURS, Builder, entrants, variants
from benchmarks.goals import GOALS, LIMIT
from benchmarks.measure import Measurement, measure
from benchmarks.timing import hide_gpus, positive, print_table, ratios, spread, verdict
from benchmarks.workloads import WORKLOADS
from fullpipe.launch.launcher import launch
from fullpipe.models.matmul import prefers_onednn

_GOAL_COLUMNS = ("Work", "Against", "Which is", "Round by round: median (quartiles)", "Goal")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time a step beside other libraries.")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, "chats"],
        default=["small", "vocab", "recompute", "smollm2", "chats"],
    )
    parser.add_argument("--rounds", type=positive, default=12, help="timed steps of each entrant")
    parser.add_argument(
        "--entrants", nargs="+", metavar="PATTERN", help="time just these beside ours, and drop none: 'torch zbv*'"
    )
    parser.add_argument("--as-installed", action="store_true", help="leave the peers on torch's own CPU matmul")
    args = parser.parse_args()
    fields = {name: _field(parser, name, args.entrants) for name in args.workloads if name in WORKLOADS}
    on_gpus = torch.cuda.device_count() >= max(WORKLOADS.get(name, chats.CHATS).ranks for name in args.workloads)
    if not on_gpus:
        hide_gpus()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "deepspeed") if find_spec(name))
    kernel = "torch's matmul for all" if not prefers_onednn() else f"oneDNN for {OURS if args.as_installed else 'all'}"
    device = torch.cuda.get_device_name() if on_gpus else f"CPU, {kernel}"
    print(f"{device}, {libraries}, {args.rounds} rounds", flush=True)
    rows = [row for name, field in fields.items() for row in _run(name, field, args)]
    if len(fields) > 1:
        print_table(_GOAL_COLUMNS, rows)
    if fields:
        print("\nA ratio is the peer's step over ours. The limit is one process's step divided by the number of ranks.")
    if "chats" in args.workloads:
        chats.report(args.rounds)


def _field(parser: argparse.ArgumentParser, workload: str, patterns: list[str] | None) -> dict[str, Builder]:
    field = entrants(WORKLOADS[workload])
    if patterns:
        known = field | variants()
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in known):
                parser.error(f"{pattern!r} matches no entrant of {workload}; use one of: {'; '.join(known)}")
        field = {name: known[name] for name in known if any(fnmatchcase(name, p) for p in (OURS, *patterns))}
    if any(name.startswith("deepspeed") for name in field) and not find_spec("deepspeed"):
        parser.error("DeepSpeed is not installed; run `make bench`, or leave it out: --entrants 'torch *' 'one *'")
    return field


def _run(name: str, field: dict[str, Builder], args: argparse.Namespace) -> list[tuple[str, ...]]:
    workload = WORKLOADS[name]
    print(
        f"\n{name}: {workload.microbatches} micro-batches of {workload.microbatch_size}×{workload.seq_len} tokens, "
        f"{workload.ranks} ranks × {workload.threads} thread",
        flush=True,
    )
    job = partial(measure, workload, field, None if args.entrants else GOALS[name], args.rounds, args.as_installed)
    results, resident = launch(job, workload.ranks, workload.threads)
    print_table(
        ("Entrant", "Step in ms: median (quartiles)", "Over ours", "Largest gradient error"),
        (_entrant_row(entrant, result, results[OURS]) for entrant, result in results.items()),
    )
    rows = list(_goal_rows(name, results))
    print_table(_GOAL_COLUMNS, rows)
    print(f"\nThe ranks' peak resident memory: {resident / 1e9:.1f} GB in all.", flush=True)
    return rows


def _entrant_row(name: str, result: Measurement, mine: Measurement) -> tuple[str, ...]:
    label, error = f"{name} ({result.note})" if result.note else name, f"{result.gradient_error:.1e}"
    if not result.seconds:
        return label, f"dropped after a trial of {1000 * result.trial:.0f}", "", error
    return label, spread(result.seconds, ".0f", 1000), spread(ratios(result.seconds, mine.seconds), ".3f"), error


def _goal_rows(workload: str, results: dict[str, Measurement]) -> Iterator[tuple[str, ...]]:
    timed = {name: result.seconds for name, result in results.items() if result.seconds}
    for goal in GOALS[workload]:
        if peers := goal.peers(timed):
            peer = min(peers, key=lambda name: median(timed[name]))
            form, scale = (".1%", 1 / WORKLOADS[workload].ranks) if goal.pattern == LIMIT.pattern else (".3f", 1)
            values = [scale * ratio for ratio in ratios(timed[peer], timed[OURS])]
            reach = f"{goal.reach:{form}}: {verdict(median(values) >= goal.reach)}" if goal.reach else ""
            yield workload, goal.against, peer, spread(values, form), reach


if __name__ == "__main__":
    main()
