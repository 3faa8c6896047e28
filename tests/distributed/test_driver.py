"""A machine whose GPUs torch cannot use never trains on the CPU unasked."""

import pytest
import torch

from fullpipe.distributed import backend, driver
from fullpipe.errors import FullpipeError


@pytest.fixture
def machine(monkeypatch):
    def describe(build, supported, status=0):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(driver, "driver_version", lambda: supported)
        monkeypatch.setattr(driver, "_start_driver", lambda: status)

    return describe


@pytest.mark.always
@pytest.mark.parametrize(
    ("supported", "status", "message"),
    [((12, 8), 0, "supports only CUDA 12.8; update the driver"), ((13, 0), 803, r"CUDA error 803\); see what")],
)
def test_an_unusable_driver_is_refused_unless_the_gpus_are_hidden(machine, monkeypatch, supported, status, message):
    machine("13.0", supported, status)
    with pytest.raises(FullpipeError, match=message):
        backend.select_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert backend.select_device().type == "cpu"


@pytest.mark.always
@pytest.mark.parametrize(("supported", "status"), [(None, 0), ((12, 8), 100), ((13, 0), 34)])
def test_a_machine_without_a_gpu_uses_the_cpu(machine, caplog, supported, status):
    machine("13.0", supported, status)
    assert backend.select_device().type == "cpu"
    assert not caplog.records


def test_the_cpu_build_says_that_it_leaves_the_gpu_idle(machine, caplog):
    machine(None, (13, 0))
    driver._warn_of_cpu_build.cache_clear()
    assert backend.select_device().type == "cpu"
    assert "built without CUDA" in caplog.text
