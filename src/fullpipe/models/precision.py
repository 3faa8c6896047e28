"""Mixed precision: the optimizer holds fp32 masters, and the model computes on bf16 working copies of them.

A working copy has no gradient of its own. Each micro-batch's goes straight to the master, and is added up in fp32.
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
    """By default bf16 on GPUs that have it, and fp32 elsewhere. Without a `device`, it is the one that a rank gets."""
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
    """For each weight, the type in which it is kept and the type in which it is used."""
    if dtype is not None and dtype not in DTYPES.values():
        raise FullpipeError(f"dtype={dtype!r} is not supported; use torch.float32, torch.bfloat16 or None.")
    kept = {name: tensor.dtype for name, tensor in state.items()}
    used = dict(kept)
    exempt = compat.fp32_patterns(model)
    for name, tensor in state.items():
        if dtype and tensor.is_floating_point():
            used[name] = torch.float32 if any(re.search(pattern, name) for pattern in exempt) else dtype
            # The weights under an adapter are neither trained nor saved, so they need no master.
            under_adapter = hasattr(model, "peft_config") and not tensor.requires_grad
            kept[name] = used[name] if under_adapter else torch.float32
    return kept, used


def make_compute_copy(master: Tensor, dtype: torch.dtype, value: Tensor | None = None) -> Tensor:
    if master.dtype == dtype and value is None:
        return master
    working = master.detach().to(dtype) if value is None else value
    if isinstance(master, nn.Parameter):
        working = nn.Parameter(working)
        working.register_post_accumulate_grad_hook(_move_grad_to_master)
        working.requires_grad_(master.requires_grad)
    setattr(working, _MASTER, master)
    return working


def master_of(weight: Tensor) -> Tensor:
    return getattr(weight, _MASTER, weight)


def sync_from_master(working: Tensor) -> None:
    """Bring a working copy up to date with its master."""
    if (master := master_of(working)) is not working:
        working.data.copy_(master.detach())  # not a change that autograd counts: a step may be under way on it
        working.requires_grad_(master.requires_grad)


def add_gradient(weight: Tensor, gradient: Tensor) -> None:
    """Takes `gradient` over: it may become the master's `.grad`."""
    master = master_of(weight)
    if master.grad is None:
        master.grad = gradient.to(master.dtype).contiguous()
    else:
        master.grad.add_(gradient)


def _move_grad_to_master(working: Tensor) -> None:
    if working.grad is not None:
        add_gradient(working, working.grad)
        working.grad = None
