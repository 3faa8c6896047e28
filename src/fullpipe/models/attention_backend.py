"""Let a copy of a model run on the CPU, whatever kernel the model itself attends with."""

from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fullpipe.errors import FullpipeError
from fullpipe.models import compat

_Model = TypeVar("_Model", bound=nn.Module)


def use_cpu_attention(copy: _Model) -> _Model:
    """In place. Flash attention, FlexAttention and hub kernels give way to what transformers would choose by itself."""
    owners = [module for module in copy.modules() if isinstance(module, PreTrainedModel)]
    for module in copy.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and _needs_gpu(compat.attention_of(config)):
            compat.swap_attention(config, "sdpa" if all(map(compat.supports_sdpa, owners)) else "eager")
    return copy


def check_attention_runs(model: nn.Module, device: torch.device) -> None:
    """The probes ran a plain copy, so they cannot tell."""
    name = compat.attention_of(model.config) if hasattr(model, "config") else ""
    if device.type == "cpu" and name.startswith("flash_attention"):
        raise FullpipeError(f"this model attends with {name!r}, which does not run on a CPU; use attention='sdpa'.")


def _needs_gpu(name: str) -> bool:
    return any(mark in name for mark in ("flash", "flex", "/"))
