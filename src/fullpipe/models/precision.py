"""Mixed precision: the optimizer holds fp32 master weights, and the model computes on bf16 copies of them.

A compute copy keeps no gradient. Each micro-batch's gradient goes straight to the master, and accumulates in fp32.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.models import compat

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

_MASTER = "fullpipe_master"


def choose_dtype(name: str | None, device: torch.device | None = None) -> torch.dtype:
    """Returns the dtype called `name`. None gives bf16 if `device`, or else this rank's GPU, has it, and else fp32."""
    if name is None:
        on_gpu = device.type == "cuda" if device else torch.cuda.is_available()
        native = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    if name not in DTYPES:
        raise FullpipeError(f"dtype {name!r} is not supported; use {' or '.join(DTYPES)}.")
    return DTYPES[name]


def weight_dtypes(
    model: nn.Module, state: Mapping[str, Tensor], dtype: torch.dtype | None
) -> tuple[dict[str, torch.dtype], dict[str, torch.dtype]]:
    """Returns two maps by weight name: the master dtype, in which it is stored, and the compute dtype."""
    if dtype is not None and dtype not in DTYPES.values():
        raise FullpipeError(f"dtype={dtype!r} is not supported; use torch.float32, torch.bfloat16 or None.")
    master = {name: tensor.dtype for name, tensor in state.items()}
    compute = dict(master)
    fp32_patterns = compat.fp32_patterns(model)
    for name, tensor in state.items():
        if dtype and tensor.is_floating_point():
            compute[name] = torch.float32 if any(re.search(pattern, name) for pattern in fp32_patterns) else dtype
            # The weights under an adapter are neither trained nor saved, so they need no master.
            under_adapter = hasattr(model, "peft_config") and not tensor.requires_grad
            master[name] = compute[name] if under_adapter else torch.float32
    return master, compute


def make_compute_copy(master: Tensor, dtype: torch.dtype, value: Tensor | None = None) -> Tensor:
    """Returns the copy of `master` in `dtype` that the model computes with, whose gradient flows to `master`.

    That is `master` itself if it has this dtype. If `value` is given, it becomes the copy's data.
    """
    if master.dtype == dtype and value is None:
        return master
    compute_copy = master.detach().to(dtype) if value is None else value
    if isinstance(master, nn.Parameter):
        compute_copy = nn.Parameter(compute_copy)
        compute_copy.register_post_accumulate_grad_hook(_move_grad_to_master)
        compute_copy.requires_grad_(master.requires_grad)
    setattr(compute_copy, _MASTER, master)
    return compute_copy


def get_master(weight: Tensor) -> Tensor:
    """Returns the master weight of a compute copy, and any other tensor itself."""
    return getattr(weight, _MASTER, weight)


def sync_from_master(weight: Tensor) -> None:
    """Copies the master's values and `requires_grad` into a compute copy."""
    if (master := get_master(weight)) is not weight:
        weight.data.copy_(master.detach())  # through `.data`, as the graph of a step in flight may have saved it
        weight.requires_grad_(master.requires_grad)


def add_gradient(weight: Tensor, gradient: Tensor) -> None:
    """Adds `gradient` to the `.grad` of the weight's master. The tensor may become that `.grad`: do not reuse it."""
    master = get_master(weight)
    if master.grad is None:
        master.grad = gradient.to(master.dtype).contiguous()
    else:
        master.grad.add_(gradient)


def _move_grad_to_master(weight: Tensor) -> None:
    if weight.grad is not None:
        add_gradient(weight, weight.grad)
        weight.grad = None
