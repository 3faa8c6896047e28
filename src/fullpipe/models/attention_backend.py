"""Sets and checks which of transformers' attention implementations a model uses."""

import re
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fullpipe.errors import FullpipeError, translate_errors
from fullpipe.models import compat

_Model = TypeVar("_Model", bound=nn.Module)


def set_attention(model: Any, name: str) -> None:
    """Switches the model to transformers' attention implementation `name`, or raises FullpipeError."""
    refusal = f"attention={name!r} cannot be used for this {model.config.model_type} model"
    if name.startswith("paged|"):
        raise FullpipeError(f"{refusal}, since it needs transformers' paged cache; use 'auto'.")
    with translate_errors(refusal, "use 'auto', 'fullpipe', 'sdpa' or 'eager'."):
        model.set_attn_implementation(name)
    # transformers may substitute one flash kernel for another, and silently ignores a model that it cannot switch.
    actual = compat.get_attn_implementation(model.config)
    if actual != name and actual in ("sdpa", "eager"):
        raise FullpipeError(
            f"{refusal}, which chose {actual!r} when it was built; use 'auto', "
            f"or pass a model that was loaded with attn_implementation={name!r}."
        )


def use_cpu_attention(model: _Model) -> _Model:
    """Replaces flash attention, FlexAttention and hub kernels by sdpa or eager, in place, and returns the model."""
    submodels = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and re.search("flash|flex|/", compat.get_attn_implementation(config)):
            compat.swap_attn_implementation(config, "sdpa" if all(map(compat.supports_sdpa, submodels)) else "eager")
    return model


def check_attention_runs(model: nn.Module, device: torch.device) -> None:
    """Raises FullpipeError for flash attention on a CPU. The probes cannot tell, since they ran sdpa or eager."""
    name = compat.get_attn_implementation(model.config) if hasattr(model, "config") else ""
    if device.type == "cpu" and name.startswith("flash_attention"):
        raise FullpipeError(f"this model attends with {name!r}, which does not run on a CPU; use attention='sdpa'.")
