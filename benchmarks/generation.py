"""Time generation at P=2 on requests of mixed lengths, beside transformers' continuous batching."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from importlib import import_module
from statistics import median

import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import fullpipe
from benchmarks.features.scripts.transformers_generate import answer_all
from benchmarks.matmul import same_matmul
from benchmarks.timing import hide_gpus, positive, print_table, ratios, spread, verdict
from fullpipe.generation.offline import OfflineSource
from fullpipe.generation.requests import Request, SamplingParams
from fullpipe.launch.launcher import launch

RANKS = 2
# Each entrant's schedule, and its micro-batches in flight.
OURS = {"line": ("1f1b", 2), "line, 1 in flight": ("1f1b", 1), "V": ("zbv", None), "V, 1 in flight": ("zbv", 1)}
THEIRS, BASELINE = "transformers", "baseline"
GOALS = {
    ("line", BASELINE): 2.0,
    ("line", THEIRS): 1.0,
    ("line", "line, 1 in flight"): 1.4,
    ("V", "V, 1 in flight"): 1.4,
}
WORDS = [
    "the",
    "a",
    "of",
    "and",
    "tide",
    "empire",
    "bread",
    "river",
    "was",
    "is",
    "makes",
    "holds",
    "never",
    "often",
    "old",
    "green",
    "under",
    "with",
    "because",
    "it",
    ".",
    ",",
]


def make_requests(args: argparse.Namespace) -> list[Request]:
    """Lengths are spread evenly on a log scale, and no two prompts start alike."""
    tokenizer, draw = AutoTokenizer.from_pretrained(args.model), random.Random(0)

    def lengths(least: int, most: int) -> list[int]:
        return draw.sample([round(least * (most / least) ** (at / last)) for at in range(last + 1)], last + 1)

    last = max(1, args.prompts - 1)
    return [
        Request(at, tuple(tokenizer.encode(" ".join(draw.choices(WORDS, k=n)))[:n]), new, SamplingParams(), frozenset())
        for at, (n, new) in enumerate(zip(lengths(20, 1000), lengths(10, 200), strict=True))
    ]


def ours(args: argparse.Namespace, name: str, requests: list[Request]) -> tuple[float, list]:
    schedule, in_flight = OURS[name]
    pipe = fullpipe.Pipeline(args.model, pp=RANKS, schedule=schedule, inference=True, dtype=torch.float32)
    pipe.generate([[1, 2, 3]] * 2, 2)
    decoder, source = pipe._engine_core(in_flight, args.cache_tokens), OfflineSource(requests)
    start = time.perf_counter()
    decoder.run(None if pipe.rank else source)
    return time.perf_counter() - start, source.outputs


def theirs(args: argparse.Namespace, requests: list[Request]) -> tuple[float, list]:
    """One process, with the threads of both ranks and the matmul that they use."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    page = 16
    config = ContinuousBatchingConfig(page_size=page, num_blocks=args.cache_tokens // page, max_batch_tokens=args.chunk)
    greedy, threads = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=200), torch.get_num_threads()
    torch.set_num_threads(RANKS * threads)
    batching = model.continuous_batching_context_manager(greedy, continuous_batching_config=config)
    with same_matmul(), batching as manager:
        start = time.perf_counter()
        outputs = answer_all(manager, [(list(one.prompt), one.max_new_tokens) for one in requests])
        seconds = time.perf_counter() - start
    torch.set_num_threads(threads)
    return seconds, outputs


def one_round(args: argparse.Namespace) -> dict:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    requests = make_requests(args)
    runs = {name: ours(args, name, requests) for name in args.only if name in OURS}
    if THEIRS in args.only and (not dist.is_initialized() or dist.get_rank() == 0):
        runs[THEIRS] = theirs(args, requests)
    return runs


def baseline(args: argparse.Namespace) -> list:
    flags = f"--only line --json --rounds 1 --prompts {args.prompts} --cache-tokens {args.cache_tokens}".split()
    command = [sys.executable, "-m", "benchmarks.generation", "--model", args.model, *flags]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": args.baseline})
    return json.loads(output.splitlines()[-1])["line"][0]


def report(runs: dict) -> None:
    speeds = {name: [sum(map(len, outputs)) / seconds for seconds, outputs in own] for name, own in runs.items()}
    expected = runs.get(THEIRS, next(iter(runs.values())))[0][1]
    same = {name: sum(a == b for a, b in zip(own[0][1], expected, strict=True)) for name, own in runs.items()}
    print_table(
        ("Entrant", "New tokens/s: median (quartiles)", "Equal answers"),
        ((name, spread(speeds[name], ".1f"), f"{same[name]} of {len(expected)}") for name in runs),
    )
    gains = {pair: ratios(speeds[pair[0]], speeds[pair[1]]) for pair in GOALS if speeds.keys() >= set(pair)}
    print_table(
        ("Entrant", "Against", "Round by round", "Goal"),
        ((*p, spread(g, ".2f"), f"{GOALS[p]}: {verdict(median(g) > GOALS[p])}") for p, g in gains.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=positive, default=48)
    parser.add_argument("--cache-tokens", type=positive, default=8192)
    parser.add_argument("--chunk", type=positive, default=256, help="transformers' max_batch_tokens")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--only", nargs="+", choices=[*OURS, THEIRS], default=[*OURS, THEIRS])
    parser.add_argument("--baseline", metavar="SRC", help="the src folder of another checkout, to compare with")
    parser.add_argument("--json", action="store_true", help="print each run's seconds and answers")
    args, runs = parser.parse_args(), defaultdict(list)
    if not (on_gpus := torch.cuda.device_count() >= RANKS):
        hide_gpus()
    for _ in range(args.rounds):
        for name, run in launch(partial(one_round, args), RANKS, 1).items():
            runs[name].append(run)
        if args.baseline:
            runs[BASELINE].append(baseline(args))
    print(f"{torch.cuda.get_device_name() if on_gpus else 'CPU'}, {RANKS} ranks × 1 thread, fp32")
    if args.json:
        print(json.dumps(runs))
    else:
        report(runs)


if __name__ == "__main__":
    import_module("benchmarks.generation").main()  # the ranks find `one_round` by its module's name
