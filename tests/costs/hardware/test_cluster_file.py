from dataclasses import replace

import pytest

from fullpipe.costs.hardware.cluster import Link
from fullpipe.costs.hardware.cluster_file import read_cluster
from fullpipe.costs.hardware.devices import preset
from fullpipe.errors import FullpipeError


def read(tmp_path, text):
    (tmp_path / "cluster.toml").write_text(text)
    return read_cluster(tmp_path / "cluster.toml")


def test_the_file_overrides_the_device_and_flags_the_file(tmp_path):
    text = 'version = 1\ndevice = "A100"\nmemory = "70GB"\nlink_efficiency = 1\n[between]\nbandwidth = "200Gbps"'
    spec = read(tmp_path, text).with_flags(None, memory="60GB", flops=None)
    base = preset(spec.device)
    assert base.name == "a100"
    assert spec.apply(base) == replace(base, memory=60e9, link_efficiency=1, between=Link(25e9, base.between.latency))
    assert spec.with_flags("h200").device == "h200"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "version 2 is newer"),
        ('device = "h10"', "did you mean 'h100'"),
        ("device = 100", "device 100 is not a name"),
        ("memory = 80", "memory 80 has no unit"),
        ("gpus_per_node = true", "whole number"),
        ("matmul_efficiency = 70", "70 is not a share"),
        ("matmul_efficiency = nan", "nan is not a share"),
        ('[inside]\nbandwith = "1GB/s"', "did you mean 'inside_bandwidth'"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(FullpipeError, match=f"cluster.toml.*{message}"):
        read(tmp_path, text)


def test_a_nodes_link_is_shared_by_its_devices(tmp_path):
    (path := tmp_path / "cluster.toml").write_text('device = "RTX 4090"\nnode_bandwidth = "100Gbps"\ngpus_per_node = 4')
    spec = read_cluster(path)
    assert spec.apply(preset(spec.device)).between.bandwidth == 100e9 / 8 / 4
    assert spec.with_flags(None, between_bandwidth="1GB/s").apply(preset(spec.device)).between.bandwidth == 1e9
    with pytest.raises(FullpipeError, match="give one of the two"):
        spec.with_flags(None, between_bandwidth="1GB/s", node_bandwidth="1GB/s")
