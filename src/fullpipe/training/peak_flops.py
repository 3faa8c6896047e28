"""The FLOP/s against which MFU is taken."""

import math
import time

import torch

from fullpipe.costs.hardware import devices

_SECONDS = 0.1


def peak_flops(device: torch.device, dtype: torch.dtype, local_ranks: int) -> tuple[float, str]:
    """This rank's share, and where the figure is from. All ranks call it at once, since they may share a device."""
    if device.type == "cuda" and (name := devices.preset_for(torch.cuda.get_device_name(device))):
        sheet, sharing = devices.preset(name), math.ceil(local_ranks / torch.cuda.device_count())
        return (sheet.fp32_flops if dtype == torch.float32 else sheet.flops) / sharing, f"the {name}'s peak"
    return _matmul_rate(device, dtype), "a measured matmul rate"


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _SECONDS:  # the first call sets the library up
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
