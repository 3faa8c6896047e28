"""The lines that `fullpipe check` prints about a GPU machine. They name no host, address or home folder."""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import torch

from fullpipe.checking.links import LinkResult
from fullpipe.distributed.mesh import Mesh
from fullpipe.formatting import format_bytes
from fullpipe.kernel_guard import VERDICTS
from fullpipe.kernel_guard.environment import describe_device, package_versions, source_digest

_SETTING = re.compile(r"(TORCH_)?NCCL_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|CUDA_LAUNCH_BLOCKING|TORCH_COMPILE_DISABLE")
_SAFE_TO_SHOW = re.compile(r"NCCL_(ALGO|PROTO|NET|DEBUG|\w+_LEVEL)|\w+_ALLOC_CONF")


def environment_lines(mesh: Mesh) -> list[str]:
    """Returns the software, the cards and NCCL's settings, with the ranks named where they differ. Collective."""
    versions = {**package_versions(), "Python": platform.python_version(), "CUDA": torch.version.cuda}
    if mesh.comm_device.type == "cuda":
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    memory = torch.cuda.get_device_properties(mesh.device).total_memory
    lines = [
        "software  "
        + ", ".join(f"{name} {version}" for name, version in versions.items())
        + f"; source {source_digest()[:8]}",
        f"gpu       {describe_device(mesh.device)}, {memory / 2**30:.0f} GiB",
    ]
    settings = [_setting(name, value) for name, value in sorted(os.environ.items()) if _SETTING.fullmatch(name)]
    return _merge(mesh.all_gather_object(lines + ["settings  " + ", ".join(settings)] * bool(settings)))


def kernel_lines(mesh: Mesh) -> list[str]:
    """Returns the verdict of each kernel that a rank has asked for. Collective."""
    lines = [
        f"kernel    FAILED {kernel.name}, so {kernel.fallback}: {failure}" if failure else f"kernel    ok {kernel.name}"
        for kernel, failure, _ in VERDICTS.known.values()
    ]
    return _merge(mesh.all_gather_object([line.replace(f"{Path.home()}/", "~/") for line in lines]))


def link_lines(results: Sequence[LinkResult], size: int, backend: str) -> Iterator[str]:
    """Yields a line for each operation: the ranks between which it corrupted data, or else its slowest link."""
    for operation in dict.fromkeys(result.operation for result in results):
        own = [result for result in results if result.operation == operation]
        what = f"{operation} of {format_bytes(size)} over {backend}"
        if corrupt := dict.fromkeys(result.ranks for result in own if not result.intact):
            where = " and ".join(map(_name_ranks, corrupt))
            yield f"link      CORRUPT {what}: wrong values between {where}; try NCCL_P2P_DISABLE=1"
        else:
            slowest = max(own, key=lambda result: result.seconds)
            yield f"link      ok {what}: {slowest.seconds * 1e3:.1f} ms at most, between {_name_ranks(slowest.ranks)}"


def _setting(name: str, value: str) -> str:
    """Returns NAME=value, without the value if it might be a host, an address or a path."""
    return f"{name}={value if value.isdecimal() or _SAFE_TO_SHOW.fullmatch(name) else '(set)'}"


def _merge(lines_of_ranks: Sequence[Sequence[str]]) -> list[str]:
    """Returns each line once, followed by its ranks unless all have it."""
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, lines in enumerate(lines_of_ranks):
        for line in dict.fromkeys(lines):
            ranks_of[line].append(rank)
    everywhere = len(lines_of_ranks)
    return [line + f" [{_name_ranks(ranks)}]" * (len(ranks) < everywhere) for line, ranks in ranks_of.items()]


def _name_ranks(ranks: Iterable[int]) -> str:
    """Returns "rank 3", or "ranks 0-3, 8"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    return "rank" + "s" * (len(ordered) > 1) + " " + ", ".join(str(r[0]) + f"-{r[-1]}" * (len(r) > 1) for r in runs)
