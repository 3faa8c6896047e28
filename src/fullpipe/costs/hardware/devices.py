"""Presets for common GPUs. docs/planner.md gives the source of each figure."""

import re
from typing import NamedTuple

from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.errors import FullpipeError
from fullpipe.settings import did_you_mean

DEFAULT_DEVICE = "h100"
LOCAL = "local"  # not a preset: it is measured


class _Datasheet(NamedTuple):
    """A GPU's published figures. Gigabytes are read as decimal, which leaves headroom for the CUDA context."""

    gigabytes: int
    bf16_teraflops: float  # dense
    fp32_teraflops: float  # without TF32, as torch computes by default
    memory_gigabytes_per_second: float
    inside: Link
    host: Link


# Latencies are those of one ring step in NCCL's tuning model. Vendors quote both directions of a link added up.
_NVLINK_3, _NVLINK_4, _NVLINK_5 = (Link(bandwidth, 3.4e-6) for bandwidth in (300e9, 450e9, 900e9))
_PCIE_4 = Link(32e9, 5.7e-6)
_PCIE_5 = Link(64e9, 5.7e-6)
# GeForce cards cannot write to each other, so a message crosses PCIe twice, through the host.
_THROUGH_HOST_4, _THROUGH_HOST_5 = (Link(link.bandwidth / 2, link.latency) for link in (_PCIE_4, _PCIE_5))
_INFINIBAND = Link(400e9 / 8, 9.6e-6)
_GPUS_PER_NODE = 8

_DATASHEETS = {
    "a100": _Datasheet(80, 312, 19.5, 2039, _NVLINK_3, _PCIE_4),
    "a100-40gb": _Datasheet(40, 312, 19.5, 1555, _NVLINK_3, _PCIE_4),
    "h100": _Datasheet(80, 989, 67, 3350, _NVLINK_4, _PCIE_5),
    "h200": _Datasheet(141, 989, 67, 4800, _NVLINK_4, _PCIE_5),
    "b200": _Datasheet(180, 2250, 75, 8000, _NVLINK_5, _PCIE_5),
    "l40s": _Datasheet(44, 362, 91.6, 864, _PCIE_4, _PCIE_4),  # sold as 48 GB, of which torch sees 44.4 GiB
    # With sums in fp32, as torch has them. GeForce cards are advertised at twice that, with sums in fp16.
    "rtx3090": _Datasheet(24, 71, 35.6, 936, _THROUGH_HOST_4, _PCIE_4),
    "rtx4090": _Datasheet(24, 165.2, 82.6, 1008, _THROUGH_HOST_4, _PCIE_4),
    "rtx5090": _Datasheet(32, 209.5, 104.8, 1792, _THROUGH_HOST_5, _PCIE_5),
    "rtx-pro-6000": _Datasheet(96, 503.8, 126, 1792, _PCIE_5, _PCIE_5),
}

# The matmuls' share is fitted on A100 runs by benchmarks/published.py. The other two shares are assumed.
_MATMUL_EFFICIENCY = 0.72
_MEMORY_EFFICIENCY = _LINK_EFFICIENCY = 0.8

_ALIASES = {"a100-80gb": "a100", "h100-80gb": "h100", "rtxpro6000": "rtx-pro-6000"}

NAMES = tuple(_DATASHEETS)


def device_name(text: str) -> str:
    """Returns the preset's name, or "local", for a device as the user typed it. Raises FullpipeError if unknown."""
    name = re.sub(r"[\s_]+", "-", text.strip().lower()).removeprefix("nvidia-")
    name = re.sub(r"^(?:geforce-)?(?:rtx-?)?(?=\d{4}$)", "rtx", name).removesuffix("-blackwell")
    name = _ALIASES.get(name, name)
    if name not in (valid := (*NAMES, LOCAL)):
        raise FullpipeError(
            f"unknown device {text!r}{did_you_mean(name, valid)}; use one of {', '.join(valid)}, "
            "or give its figures in a cluster file."
        )
    return name


def preset_for(gpu: str) -> str | None:
    """Returns the preset's name for a GPU such as "NVIDIA H100 80GB HBM3", or None if unknown or a slower variant."""
    words = set(re.sub(r"rtx (?=\d)", "rtx", gpu.lower()).replace("-", " ").replace("rtx pro ", "rtx-pro-").split())
    name = next((name for name in NAMES if name in words), None)
    slower = {"pcie", "nvl"} if name in ("h100", "h200") else {"laptop", "max", "d", "ti"}
    return None if words & slower else name


def preset(name: str) -> Cluster:
    """Returns a cluster of the named GPU, with eight to a node and InfiniBand between nodes."""
    name = device_name(name)
    if name == LOCAL:
        raise FullpipeError(f"the device {LOCAL!r} is measured, and has no preset; use one of {', '.join(NAMES)}.")
    sheet = _DATASHEETS[name]
    return Cluster(
        name=name,
        memory=sheet.gigabytes * 10**9,
        flops=sheet.bf16_teraflops * 1e12,
        fp32_flops=sheet.fp32_teraflops * 1e12,
        memory_bandwidth=sheet.memory_gigabytes_per_second * 1e9,
        gpus_per_node=_GPUS_PER_NODE,
        inside=sheet.inside,
        between=_INFINIBAND,
        matmul_efficiency=_MATMUL_EFFICIENCY,
        memory_efficiency=_MEMORY_EFFICIENCY,
        link_efficiency=_LINK_EFFICIENCY,
        host_bandwidth=sheet.host.bandwidth,
    )
