import pytest

from fullpipe.costs.hardware.devices import preset_for

GPUS = {
    "NVIDIA GeForce RTX 4090": "rtx4090",
    "NVIDIA GeForce RTX 4090 Laptop GPU": None,
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": "rtx-pro-6000",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": None,
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA A100-PCIE-40GB": "a100",
    "NVIDIA L40S": "l40s",
    "NVIDIA H100 PCIe": None,
    "NVIDIA RTX A1000": None,
}


@pytest.mark.parametrize("gpu", GPUS)
def test_a_gpu_is_matched_by_name(gpu):
    assert preset_for(gpu) == GPUS[gpu]
