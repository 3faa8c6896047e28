"""Tokens a second, MFU and peak memory on one GPU, beside plain transformers and TRL at their good settings.

All entrants start from the same weights, compute in bf16, and take fused AdamW steps on the same packed chats.
The model comes from a config, so nothing is downloaded. `--device cpu` runs the same code on a tiny model.
"""

import argparse
import gc
import math
import re
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median

import torch
from torch import nn

from benchmarks.gpu_entrants import Batch, Entrant, entrants
from benchmarks.gpu_jobs import JOBS, Job
from benchmarks.timing import hide_gpus, positive, print_kernels, print_table
from fullpipe.training.peak_flops import peak_flops

_ANSWER = 0.4  # the labelled end of a document
_LOSS_TOLERANCE, _NORM_TOLERANCE = 2e-3, 3e-2  # bf16's rounding


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["dense"])
    parser.add_argument("--only", default="", metavar="REGEX", help="the entrants to time")
    parser.add_argument("--steps", type=positive, default=5, help="timed steps of each entrant")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take most of one more step")
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which no entrant is started")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if arguments.device == "cpu":
        hide_gpus()
    elif not torch.cuda.is_available():
        print("no GPU to time; --device cpu runs the same code on a tiny model")
        return
    sound = [report(name, arguments, deadline) for name in arguments.jobs]
    if not all(sound):
        raise SystemExit(1)


def report(job_name: str, arguments: argparse.Namespace, deadline: float) -> bool:
    """Whether fullpipe ran, and all that ran agree. An entrant that fails does not cost the others their figures."""
    device, cuda = torch.device(arguments.device), arguments.device == "cuda"
    job = JOBS[job_name] if cuda else JOBS[job_name].tiny()
    batches = [_batch(job, step) for step in range(2 + arguments.steps)]
    peak, source = peak_flops(device, torch.bfloat16, 1)
    tokens, flops = batches[0]["input_ids"].numel(), median(map(job.flops, batches[2:]))
    where = torch.cuda.get_device_name() if cuda else "CPU"
    print(f"\n{job_name} on {where}: {tokens} tokens a step; MFU is against {source}")
    rows, expected, sound = [], None, True
    for name, build in entrants(cuda).items():
        if not re.search(arguments.only, name):
            continue
        if time.monotonic() > deadline:
            rows.append((name, "not started: out of time", "", "", "", ""))
            continue
        try:
            with job.unpatching() if "Liger" in name else nullcontext():
                measured = _measure(partial(build, job, device), batches, device, arguments.profile)
        except Exception as error:
            rows.append((name, f"failed: {error!r:.300}", "", "", "", ""))
            sound &= not name.startswith("fullpipe")
        else:
            (loss, norm), seconds, memory = measured
            expected = expected or (loss, norm)
            agrees = abs(loss / expected[0] - 1) <= _LOSS_TOLERANCE and abs(norm / expected[1] - 1) <= _NORM_TOLERANCE
            sound &= agrees
            speed = f"{tokens / seconds:,.0f}", f"{flops / seconds / peak:.1%}"
            rows.append((name, *speed, memory, f"{loss:.4f}", f"{norm:.4f}" + " (differs)" * (not agrees)))
        print(*rows[-1], sep="  ", flush=True)  # in case the time runs out
    print_table(("Entrant", "Tokens/s", "MFU", "Peak GiB", "First loss", "First gradient norm"), rows)
    return sound


def _measure(
    build: Callable[[], Entrant], batches: list[Batch], device: torch.device, profile: bool
) -> tuple[tuple[float, float], float, str]:
    """The first step's loss and gradient norm, and after two steps the median seconds and the peak memory."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    backward, weights = build()
    gc.collect()
    optimizer, cuda, seconds = torch.optim.AdamW(weights, lr=1e-5, fused=True), device.type == "cuda", []
    for step, batch in enumerate(batches):
        if cuda and step == 2:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = backward(batch)
        if step == 0:
            first = float(loss), float(nn.utils.get_total_norm([weight.grad for weight in weights]))
        optimizer.step()
        optimizer.zero_grad()
        if cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    memory = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if cuda else "–"
    if profile:
        print_kernels(lambda: (backward(batches[-1]), optimizer.step()))
    return first, median(seconds[2:]), memory


def _batch(job: Job, seed: int) -> Batch:
    """Documents have log-normal lengths around a fifth of a row, and end in their answer."""
    generator, rows, lengths = torch.Generator().manual_seed(seed), job.microbatches * job.microbatch_size, []
    while sum(lengths) < rows * job.seq_len:
        drawn = int(job.seq_len / 5 * (0.7 * torch.randn(1, generator=generator)).exp())
        lengths.append(min(job.seq_len - sum(lengths) % job.seq_len, max(4, drawn)))
    ids = torch.randint(job.config["vocab_size"], (rows, job.seq_len), generator=torch.Generator().manual_seed(seed))
    positions = torch.cat([torch.arange(length) for length in lengths]).view_as(ids)
    answers = torch.cat([torch.arange(length) >= max(1, (1 - _ANSWER) * length) for length in lengths]).view_as(ids)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(~answers, -100)}


if __name__ == "__main__":
    main()
