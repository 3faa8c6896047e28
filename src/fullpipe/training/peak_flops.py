"""The peak FLOP/s that MFU is relative to."""

import math
import time

import torch

from fullpipe.costs.hardware import devices
from fullpipe.models import matmul

_MEASURE_SECONDS = 0.1


def peak_flops(device: torch.device, dtype: torch.dtype, local_ranks: int) -> tuple[float, str]:
    """Returns this rank's share of its device's peak FLOP/s, and a phrase for where that figure comes from.

    All ranks must call it at the same time, since they may share a device.
    """
    if device.type == "cuda" and (name := devices.preset_for(torch.cuda.get_device_name(device))):
        preset, ranks_per_gpu = devices.preset(name), math.ceil(local_ranks / torch.cuda.device_count())
        return (preset.fp32_flops if dtype == torch.float32 else preset.flops) / ranks_per_gpu, f"the {name}'s peak"
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _MEASURE_SECONDS:  # the first call sets the library up
        start = time.perf_counter()
        matmul.mm(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times), "a measured matmul rate"
