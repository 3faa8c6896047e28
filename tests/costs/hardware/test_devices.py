import pytest

from fullpipe.costs.hardware.devices import NAMES, preset
from fullpipe.errors import FullpipeError


@pytest.mark.parametrize("name", NAMES)
def test_a_preset_is_plausible(name):
    cluster = preset(name.upper())
    assert cluster.name == name and not cluster.measured
    assert cluster.flops > cluster.fp32_flops and cluster.memory_bandwidth > cluster.inside.bandwidth
    assert cluster.between.bandwidth == 50e9
    assert all(0 < s <= 1 for s in (cluster.matmul_efficiency, cluster.memory_efficiency, cluster.link_efficiency))


def test_names_as_people_type_them():
    assert preset("NVIDIA A100 80GB") == preset("a100")
    assert preset("A100_40GB").memory == 40 * 10**9


def test_an_unknown_device_gets_the_nearest():
    with pytest.raises(FullpipeError, match=r"'l40' \(did you mean 'l40s'\?\)"):
        preset("l40")


@pytest.mark.parametrize("typed", ["rtx4090", "RTX 4090", "4090", "NVIDIA GeForce RTX 4090", "rtx_4090"])
def test_a_consumer_card_as_people_type_it(typed):
    assert preset(typed).name == "rtx4090"
