"""Cross entropy on a GPU in two compiled kernels, which compute in fp32 but read and overwrite the bf16 logits.

The plain path holds an fp32 copy beside them, so in the same memory a fused chunk has three times as many rows.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import summarize_error
from fullpipe.models import compat
from fullpipe.models.devices import can_compile_gpu_kernels

ROWS_FACTOR = 3
_CHECK_ROWS = 256  # Inductor shapes its kernels for the first size that it sees
_RECOMPILE_LIMIT = 64


def cross_entropy_rows(logits: Tensor, target: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each row's loss in fp32, and whether no logit is above its target's. All but the logits are [rows, 1].

    Given `weights`, the logits are overwritten with the gradient of the losses' weighted sum.
    """
    target_logit = logits.gather(1, target).float()
    with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
        largest, log_sum = _run_compiled(_max_and_log_sum_exp, logits)
        if weights is not None:
            _run_compiled(_overwrite_with_gradient, logits, largest, log_sum, target.clone(), weights.clone())
    return largest - target_logit + log_sum, target_logit >= largest


@cache
def is_available(device: torch.device, vocabulary: int) -> bool:
    """Returns whether the kernels compile for this vocabulary size and match torch's cross entropy on the device."""
    if not can_compile_gpu_kernels(device):
        return False
    try:
        _compare_with_torch(device, vocabulary)
    except Exception as error:  # the compiler may raise anything
        logging.getLogger("fullpipe").warning(f"Cross entropy runs unfused, which is slower: {summarize_error(error)}.")
        return False
    return True


def _compare_with_torch(device: torch.device, vocabulary: int) -> None:
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(_CHECK_ROWS, vocabulary, generator=generator, device=device, dtype=torch.bfloat16).mul_(4)
    target = torch.randint(vocabulary, (_CHECK_ROWS, 1), generator=generator, device=device)
    weights = torch.rand(_CHECK_ROWS, 1, generator=generator, device=device, dtype=torch.float32)
    checked = slice(None, None, 37)  # a few rows, so that the check takes no more memory than a chunk
    log_probs = logits[checked].float().log_softmax(1)
    gradient = (log_probs.exp() * weights[checked]).scatter_add_(1, target[checked], -weights[checked])
    losses, _ = cross_entropy_rows(logits, target, weights)
    torch.testing.assert_close(losses[checked], -log_probs.gather(1, target[checked]), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(logits[checked].float(), gradient, rtol=2**-7, atol=1e-6)


def _max_and_log_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor]:
    upcast = logits.float()
    largest = upcast.amax(1, keepdim=True)
    return largest, (upcast - largest).exp().sum(1, keepdim=True).log()


def _overwrite_with_gradient(logits: Tensor, largest: Tensor, log_sum: Tensor, target: Tensor, weights: Tensor) -> None:
    is_target = torch.arange(logits.shape[1], device=logits.device) == target
    logits.copy_(((logits.float() - largest - log_sum).exp() - is_target.float()) * weights)


def _run_compiled(function: Callable[..., Any], *tensors: Tensor) -> Any:
    for tensor in tensors:
        compat.mark_dynamic(tensor, 0)
    with compat.patch_recompile_limit(_RECOMPILE_LIMIT):
        return _compiled(function)(*tensors)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without `deterministic`, Inductor would choose the order of a sum by timing its kernels.
    # It splits rows this long, and then warns that it cannot use its online softmax.
    return torch.compile(function, fullgraph=True, options={"deterministic": True, "online_softmax": False})
