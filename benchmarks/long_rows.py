"""What slices buy on long rows: speed on one row, the first rank's memory, and idle time in a deep pipeline."""

import argparse
import gc
from dataclasses import replace
from functools import partial
from statistics import median

from torch import Tensor, nn

import fullpipe
from benchmarks import sleeping
from benchmarks.entrants import ours, torch_pipelining
from benchmarks.measure import check_errors, relative_errors
from benchmarks.timing import gather, hide_gpus, join, positive, print_table, ratios, spread, time_steps, verdict
from benchmarks.workloads import WORKLOADS, Workload, llama
from fullpipe.launch.launcher import launch
from tests.live_bytes import LiveBytes

SPEEDUP, MEMORY, IDLE = 1.5, 0.5, 0.2
ROW = replace(WORKLOADS["small"], microbatches=1, microbatch_size=1, seq_len=4096)
ROWS = Workload(llama(hidden=128, mlp=352, blocks=8, heads=2, kv_heads=1, vocabulary=2048), 6, 1, 4096, ranks=4)
DEEP = Workload(llama(hidden=8, mlp=8, blocks=8, heads=1, kv_heads=1, vocabulary=16), 4, 1, seq_len=64, ranks=8)
_WHOLE, _TORCH = "fullpipe without slices", "torch gpipe"  # its 1F1B needs a micro-batch a stage
_SCALE = 16  # of the emulated costs, so that eight ranks leave each other time on few cores


def main() -> None:
    parts = {"speed": speed, "memory": memory, "idle": idle}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_rows", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=positive, default=6)
    parser.add_argument("--slices", type=positive, default=8)
    parser.add_argument("--seq-len", type=positive, default=ROW.seq_len)
    args = parser.parse_args()
    hide_gpus()
    for name in args.parts:
        parts[name](args)


def speed(args: argparse.Namespace) -> None:
    print(f"\nOne row of {args.seq_len} tokens a step, on {ROW.ranks} ranks", flush=True)
    seconds, notes = launch(partial(_speed, _long(ROW, args.seq_len), args.slices, args.rounds), ROW.ranks, 1)
    rows = []
    for name, own in seconds.items():
        gains = [ratios(seconds[peer], own) for peer in (_TORCH, _WHOLE)]
        met = verdict(min(map(median, gains)) >= SPEEDUP) if name not in (_TORCH, _WHOLE) else ""
        rows.append((name, notes[name], spread(own, ".0f", 1000), *(spread(gain, ".2f") for gain in gains), met))
    print_table(("Entrant", "Gradient error", "Step in ms", "Times torch", "Times unsliced", f"{SPEEDUP}"), rows)


def _long(workload: Workload, length: int) -> Workload:
    return replace(workload, seq_len=length, config=workload.config | {"max_position_embeddings": length})


def _speed(workload: Workload, slices: int, rounds: int) -> tuple[dict[str, list[float]], dict[str, str]]:
    device, tokens, model = join(workload.ranks), workload.tokens(0), workload.model()
    model(tokens, labels=tokens).loss.backward()
    expected, steps, notes = {name: weight.grad for name, weight in model.named_parameters()}, {}, {}
    builders = {
        _TORCH: partial(torch_pipelining, schedule="gpipe", partition=workload.even_partition(workload.ranks)),
        _WHOLE: ours,
        f"{slices} slices": partial(ours, slices=slices),
        f"{2 * slices} slices": partial(ours, slices=2 * slices),
    }
    for name, build in builders.items():
        entrant, found = build(workload, device), {}

        def note(*_: object, weights: dict = entrant.parameters, found: dict = found) -> None:
            found.update({key: weight.grad.clone() for key, weight in weights.items()})

        with entrant.optimizer.register_step_pre_hook(note):
            entrant.step(tokens)
        error = check_errors(name, relative_errors(entrant.whole(found), expected), expected)
        steps[name], notes[name] = partial(entrant.step, tokens), f"{error:.1e} {entrant.note}"
    return time_steps(steps, rounds), notes


def memory(args: argparse.Namespace) -> None:
    print(f"\n{ROWS.microbatches} rows of {args.seq_len} tokens under 1F1B, on {ROWS.ranks} ranks", flush=True)
    whole, sliced = (launch(partial(_memory, _long(ROWS, args.seq_len), k), ROWS.ranks, 1) for k in (1, args.slices))
    print_table(
        ("Rank", "Activations in MB (planned)", f"In {args.slices} slices", "Ratio", f"{MEMORY}"),
        (
            (rank, *map("{0[0]:.0f} ({0[1]:.0f})".format, pair), f"{share:.3f}", verdict(share <= MEMORY) * (not rank))
            for rank, pair in enumerate(zip(whole, sliced, strict=True))
            for share in [pair[1][0] / pair[0][0]]
        ),
    )


def _memory(workload: Workload, slices: int) -> list[tuple[float, float]]:
    """All that a step allocates once the gradients exist, message buffers included."""
    join(workload.ranks)
    tokens, ranks = workload.tokens(0), workload.ranks
    layout = {"schedule": "1f1b", "microbatches": len(tokens), "partition": workload.even_partition(ranks)}
    pipe = fullpipe.Pipeline(workload.model(), ranks, slices=slices, microbatch_shape=(1, workload.seq_len), **layout)
    pipe.train_step({"input_ids": tokens[:1, :64], "labels": tokens[:1, :64]})
    gc.collect()
    with LiveBytes() as live:
        pipe.train_step({"input_ids": tokens, "labels": tokens})
    planned = pipe._engine.layout.peak_memory()[pipe.rank]
    return gather((live.peak / 1e6, (planned.activations + planned.logits + planned.buffers) / 1e6))


def idle(args: argparse.Namespace) -> None:
    print(f"\nEmulated: a tiny Llama whose blocks sleep, at P={DEEP.ranks} and M={DEEP.microbatches}", flush=True)
    cases = [("1f1b", 1), ("1f1b", args.slices), ("1f1b", 2 * args.slices), ("zb1p", args.slices)]
    seconds, bubbles = launch(partial(_idle, cases, min(args.rounds, 3)), DEEP.ranks, 1)
    busy = _SCALE * DEEP.microbatches * (sleeping.FORWARD + sleeping.BACKWARD + sleeping.WEIGHT)
    print_table(
        ("Schedule", "Slices", "Step in ms", "Not in a sleep", "Idle: in no op", f"{IDLE:.0%}"),
        (
            (
                *case,
                spread(own, ".0f", 1000),
                f"{1 - busy / median(own):.1%}",
                f"{share:.1%}",
                verdict(share <= IDLE) * (case[1] > 1),
            )
            for (case, own), share in zip(seconds.items(), bubbles, strict=True)
        ),
    )


def _idle(cases: list[tuple[str, int]], rounds: int) -> tuple[dict, list[float]]:
    """An op is its sleep and the tiny model's own work, for which the ranks may have to share cores."""
    join(DEEP.ranks)
    tokens, steps, pipes = DEEP.tokens(0), {}, []
    for schedule, slices in cases:
        model, sleeper = DEEP.model(), sleeping.Sleeper()
        for block in model.model.layers:
            times = (_SCALE * cost / slices for cost in (sleeping.FORWARD, sleeping.BACKWARD, sleeping.WEIGHT))
            layer = sleeping.SleepingLayer(model.config.hidden_size, *times, sleeper, deferred=True, first=False)
            block.register_forward_hook(partial(_sleep, layer))
        layout = {"schedule": schedule, "microbatches": DEEP.microbatches, "partition": [1] * DEEP.ranks}
        pipes.append(pipe := fullpipe.Pipeline(model, DEEP.ranks, slices=slices, **layout))
        steps[schedule, slices] = partial(pipe.train_step, {"input_ids": tokens, "labels": tokens})
    return time_steps(steps, rounds), [pipe.timeline().bubble for pipe in pipes]


def _sleep(layer: nn.Module, block: nn.Module, args: tuple, hidden: Tensor) -> Tensor:
    return layer(hidden) if hidden.shape[0] == DEEP.microbatch_size else hidden  # the probe has more rows


if __name__ == "__main__":
    from benchmarks import long_rows  # the ranks find their functions by this name

    long_rows.main()
