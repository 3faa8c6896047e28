"""Start the ranks, time steps in turn, and word the results."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median, quantiles

import torch
import torch.distributed as dist

from fullpipe.config import ParallelConfig
from fullpipe.distributed.mesh import Mesh


def hide_gpus() -> None:
    """Call it before the ranks start."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def join(ranks: int) -> torch.device:
    """Start the process group, on NCCL where each rank has a GPU, and return this rank's device."""
    return Mesh(ParallelConfig(pp=ranks)).device


def gather(value: object) -> list:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def rank_seconds(step: Callable[[], object]) -> list[float]:
    """How long each rank takes, from a common start."""
    dist.barrier()
    _synchronize()
    start = time.perf_counter()
    step()
    _synchronize()
    seconds = time.perf_counter() - start
    dist.barrier()  # so that no rank pickles while another is still timed
    return gather(seconds)


def alternate(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """A round is one step of each, so that a change in the machine's load hits all."""
    names = list(timers)
    seconds = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(timers[name]())
    return seconds


def time_steps(steps: Mapping[str, Callable[[], object]], rounds: int, warm_ups: int = 1) -> dict[str, list[float]]:
    timers = {name: lambda step=step: max(rank_seconds(step)) for name, step in steps.items()}
    alternate(timers, warm_ups)
    return alternate(timers, rounds)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def spread(values: Sequence[float], form: str, scale: float = 1.0) -> str:
    """The median, and the quartiles if there are any."""
    middle = format(scale * median(values), form)
    if len(values) < 2:
        return middle
    low, _, high = quantiles(values, n=4, method="inclusive")
    return f"{middle} ({scale * low:{form}}–{scale * high:{form}})"


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    print("", *lines, sep="\n", flush=True)


def print_kernels(step: Callable[[], object], most: int = 25) -> None:
    """List the GPU's kernels by the time that they take in one call of `step`."""
    with torch.profiler.profile() as profile:
        step()
        _synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    kernels = [one for one in profile.key_averages() if one.device_type == on_gpu and not one.is_user_annotation]
    kernels.sort(key=lambda one: -one.device_time_total)
    total, launches = sum(one.device_time_total for one in kernels), sum(one.count for one in kernels)
    rows = [(f"{one.device_time_total / 1e3:.1f}", one.count, one.key[:170]) for one in kernels[:most]]
    print_table(("ms", "Launches", "Kernel"), [(f"{total / 1e3:.1f}", launches, "all"), *rows])


def positive(text: str) -> int:
    """A type for argparse."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
