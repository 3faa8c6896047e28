"""A cluster as the user describes it: a device, and the figures that differ from that device's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.costs.hardware.devices import DEFAULT_DEVICE, device_name
from fullpipe.costs.hardware.units import parse_bandwidth, parse_flops, parse_seconds, parse_size
from fullpipe.declaring import flag
from fullpipe.errors import FullpipeError
from fullpipe.settings import read_toml_settings

VERSION = 1
_BETWEEN = {"between_bandwidth", "node_bandwidth"}


def _parse_count(value: object, name: str) -> int:
    if type(value) is not int or value < 1:
        raise FullpipeError(f"{name} {value!r} is not possible; use a whole number, 1 or more.")
    return value


def _parse_fraction(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.001 <= value <= 1:
        raise FullpipeError(f"{name} {value!r} is not a share of the peak; use a number from 0.001 to 1, such as 0.7.")
    return float(value)


def _parse_name(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise FullpipeError(f'{name} {value!r} is not a name; write one in quotes, like "{DEFAULT_DEVICE}".')
    return value.strip()


_PARSERS: dict[str, Callable[[object, str], object]] = {
    "name": _parse_name,
    "gpus_per_node": _parse_count,
    **dict.fromkeys(("memory", "host_memory"), parse_size),
    **dict.fromkeys(("flops", "fp32_flops"), parse_flops),
    **dict.fromkeys(("memory_bandwidth", "inside_bandwidth", "host_bandwidth", *sorted(_BETWEEN)), parse_bandwidth),
    **dict.fromkeys(("inside_latency", "between_latency", "op_seconds"), parse_seconds),
    **dict.fromkeys(("matmul_efficiency", "memory_efficiency", "link_efficiency", "unfused"), _parse_fraction),
}


@dataclass(frozen=True)
class ClusterSpec:
    """A device's name, and the figures that the user gave in place of its own."""

    device: str = DEFAULT_DEVICE
    figures: Mapping[str, Any] = field(default_factory=dict)

    def with_flags(self, device: str | None, **flags: object) -> "ClusterSpec":
        """Returns a copy with the flags applied, which are named like the file's keys. None means not given."""
        given = {key: value for key, value in flags.items() if value is not None}
        figures = {key: _PARSERS[key](value, flag(key)) for key, value in given.items()}
        _check_one_link(figures, "--between-bandwidth and --node-bandwidth")
        kept = {key: value for key, value in self.figures.items() if not (key in _BETWEEN and _BETWEEN & set(figures))}
        return ClusterSpec(self.device if device is None else device_name(device), kept | figures)

    def apply(self, base: Cluster) -> Cluster:
        """Returns `base`, the device's preset or measurement, with the user's figures in place of its own."""
        figures = dict(self.figures)
        if "node_bandwidth" in figures:
            gpus = figures.get("gpus_per_node", base.gpus_per_node)
            figures["between_bandwidth"] = figures.pop("node_bandwidth") / gpus
        for side, link in (("inside", base.inside), ("between", base.between)):
            bandwidth = figures.pop(f"{side}_bandwidth", link.bandwidth)
            figures[side] = Link(bandwidth, figures.pop(f"{side}_latency", link.latency))
        return replace(base, **figures)


def _check_one_link(figures: Mapping[str, Any], both: str) -> None:
    """Raises FullpipeError if the bandwidth between nodes was given both per device and per node."""
    if figures.keys() >= _BETWEEN:
        raise FullpipeError(f"{both} are the same link, for a device and for a node; give one of the two.")


def read_cluster(path: Path) -> ClusterSpec:
    """Reads a cluster's TOML file. Raises FullpipeError for an unknown key or an invalid value."""
    table = read_toml_settings(path, ("version", "device", *_PARSERS))
    try:
        if (version := _parse_count(table.pop("version", VERSION), "version")) > VERSION:
            raise FullpipeError(f"version {version} is newer than this fullpipe's {VERSION}; upgrade fullpipe.")
        device = device_name(_parse_name(table.pop("device", DEFAULT_DEVICE), "device"))
        _check_one_link(table, "between_bandwidth and node_bandwidth")
        return ClusterSpec(device, {key: _PARSERS[key](value, key) for key, value in table.items()})
    except FullpipeError as error:
        raise FullpipeError(f"{path}: {error}") from None
