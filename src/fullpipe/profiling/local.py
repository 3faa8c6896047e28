"""Measures this machine and a model's segments for `--device local`, and caches the results on disk."""

import hashlib
import json
import math
import os
import platform
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.costs.profile import PassWork, Profile, Segment
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.cost import all_reduce_seconds
from fullpipe.launch.launcher import launch
from fullpipe.planner.plan import Job
from fullpipe.profiling.machine import device_count, memory_per_rank
from fullpipe.profiling.timing import Timing, time_machine, time_segments
from fullpipe.settings import cache_home

VERSION = 3
_FIGURES = ("flops", "fp32_flops", "memory_bandwidth", "bandwidth", "latency", "sharding_slowdown")


def local_cluster(gpus: int, refresh: bool = False) -> Cluster:
    """Returns this machine as a cluster of `gpus` devices, measured now if `refresh` or if nothing is cached."""
    kind = "GPUs" if torch.cuda.is_available() else "cores"
    if gpus > device_count():
        raise FullpipeError(
            f"--device local measures this machine, which has {device_count()} {kind}, not "
            f"{gpus}; use --gpus {device_count()}, or a preset such as --device h100."
        )
    folder = _cache_folder(gpus)
    if refresh:
        shutil.rmtree(folder, ignore_errors=True)
    figures = _read_cache(folder / "machine.json", len(_FIGURES))
    if figures is None:
        measured = launch(partial(time_machine, gpus), gpus)
        figures = [measured[name] for name in _FIGURES]
        _write_cache(folder / "machine.json", figures)
    flops, fp32_flops, memory_bandwidth, bandwidth, latency, slowdown = figures
    link = Link(bandwidth, latency)
    cluster = Cluster("local", memory_per_rank(gpus), flops, fp32_flops, memory_bandwidth, gpus, link, link)
    gpu = torch.cuda.is_available()
    return replace(cluster, sharding_slowdown=slowdown, measured=True, host_memory=None if gpu else 0, gpu=gpu)


def cached_timings(
    job: Job, hf_config: Any, profiles: Mapping[tuple[int, int], Profile], cluster: Cluster
) -> dict[tuple[int, int], Timing]:
    """Returns measured times for the pairs of (tp, rows) in `profiles`, from the cache or by timing them now.

    A pair whose blocks are too large to run here is left out. It keeps its estimate, and fits no plan.
    """
    ranks, config = cluster.gpus_per_node, job.config
    method = job.dtype, config.lora, config.model.attention, config.model.quantize
    model = hf_config.to_json_string(), job.seq_len, config.data.document_length, method
    paths = {pair: _cache_folder(ranks) / f"{_digest(model, pair)}.json" for pair in profiles}
    found = {pair: _read_cache(path, 3 * len(profiles[pair].segments)) for pair, path in paths.items()}
    new = [pair for pair in found if not found[pair] and _memory_for_timing(profiles[pair]) < memory_per_rank(ranks)]
    if new:
        for pair, timing in zip(new, launch(partial(time_segments, job, new, ranks), ranks), strict=True):
            found[pair] = [seconds for segment in timing for seconds in segment]
            _write_cache(paths[pair], found[pair])
    return {pair: [flat[i : i + 3] for i in range(0, len(flat), 3)] for pair, flat in found.items() if flat}


def with_timings(profile: Profile, timing: Timing, model: CostModel) -> Profile:
    """Returns the profile with measured times, each scaled by the share of the tokens that pass the segment.

    Each timed forward includes the prelude, which is the embedding's forward.
    """
    prelude, data = timing[0][0], model.config.data

    def timed(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
        result = []
        for index, (segment, (f, b, w)) in enumerate(zip(segments, timing, strict=True)):
            f = max(f - prelude, f / 2) if index else f
            share = data.head_share if index > profile.blocks else 1 - data.prefix_share
            f, b, w = f * share, b * share, w * share
            redone = model.compute_seconds(segment.backward) - model.compute_seconds(profile.segments[index].backward)
            b += f * max(0.0, redone) / (model.compute_seconds(segment.forward) or 1)
            passes = (replace(work, seconds=seconds) for work, seconds in zip(segment.passes, (f, b, w), strict=True))
            result.append(Segment._make((*passes, *segment[3:])))
        return tuple(result)

    starting = profile.prelude._replace(forward=PassWork(seconds=prelude))
    return replace(profile.map_variants(timed), prelude=starting)


def scale_timing(timing: Timing, timed: Profile, other: Profile, model: CostModel) -> Timing:
    """Returns the times of `other`, as those of the profile that was `timed` times the ratio of their estimates.

    Compiled blocks are priced like this, since compiling them for each layout of a search would take many minutes.
    """

    def estimates(segment: Segment) -> list[float]:
        passes = (replace(work, seconds=None) for work in segment.passes)
        return [model.compute_seconds(work) + all_reduce_seconds(model, work) for work in passes]

    by_segment = zip(timing, map(estimates, timed.segments), map(estimates, other.segments), strict=True)
    return [[t * new / old if old > 0 else t for t, old, new in zip(*rows, strict=True)] for rows in by_segment]


def _memory_for_timing(profile: Profile) -> int:
    """Returns the bytes for timing a few blocks, the embedding and the head, with room for other sizes of tp."""
    sizes = sorted(weight.master_bytes + weight.copy_bytes + weight.grad_bytes for weight in profile.weights)
    return 2 * sum(sizes[-5:]) + sum(sorted({s.forward_peak + 3 * s.activations for s in profile.segments})[-2:])


def _cache_folder(ranks: int) -> Path:
    """Returns the folder for measurements with this machine, number of ranks and library versions."""
    cpu = platform.machine(), os.environ.get("OMP_NUM_THREADS")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    software = [found.version for name in ("fullpipe", "torch", "transformers") for found in distributions(name=name)]
    return cache_home() / "profiles" / _digest(platform.node(), device, device_count(), ranks, software)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _read_cache(path: Path, count: int) -> list[float] | None:
    """Returns a cached list of `count` numbers, or None if it is missing, broken or of another version."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        numbers = [float(number) for number in stored["numbers"]]
        if stored["version"] == VERSION and len(numbers) == count and all(0 <= n < math.inf for n in numbers):
            return numbers
    return None


def _write_cache(path: Path, numbers: object) -> None:
    with suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": VERSION, "numbers": numbers}))
