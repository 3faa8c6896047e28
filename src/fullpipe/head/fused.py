"""Cross entropy's two passes over the logits on a GPU. They compute in fp32, with no fp32 copy of the logits.

Each pass is a custom op that runs one compiled kernel. Without a working compiler the same function runs eagerly, on a
few rows at a time. So chunks, memory and collectives are the same on a rank that has fallen back as on the others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from fullpipe.head.scaling import scaled, slope_at
from fullpipe.kernel_guard import Kernel, assert_matches
from fullpipe.models import compat
from fullpipe.models.devices import can_compile_gpu_kernels

_MIN_VOCABULARY = 4096  # a smaller one is not worth a compilation
_EAGER_PARTS = 16  # so that the eager path's fp32 temporaries are small beside the logits
_ROWS_HINT = 1024  # the kernels, and so the order of their sums, must not depend on a run's first batch
_MAX_ELEMENTS = 1 << 30  # of one launch, whose kernel has 32-bit indices
_ALIGNMENT = 8  # this many rows of any width take a multiple of 16 bytes, which Inductor wants of a pointer
_RECOMPILE_LIMIT = 64
_INDUCTOR_OPTIONS = {
    "deterministic": True,  # or Inductor would choose the order of a sum by timing its kernels
    "split_reductions": False,
    "triton.autotune_pointwise": False,  # which would copy the logits, and make the host wait
}
_TRIAL_ROWS = 13

_Pass = Callable[..., Any]


def is_fusable(vocabulary: int, dtype: torch.dtype) -> bool:
    """Returns whether a GPU takes these passes for logits of this dtype. `vocabulary` is the size of all shards."""
    return vocabulary >= _MIN_VOCABULARY and dtype in (torch.bfloat16, torch.float16, torch.float32)


def is_compiled(device: torch.device, width: int, dtype: torch.dtype, capped: bool) -> bool:
    """Returns whether the passes run compiled on logits with `width` columns. The first call tries them."""
    return can_compile_gpu_kernels(device) and _guard(width, dtype, capped).is_usable(device)


@torch.library.custom_op("fullpipe::softmax_statistics", mutates_args=())
def softmax_statistics(logits: Tensor, column: Tensor, scale: float, cap: float | None) -> Tensor:
    """Returns, as [3, rows, 1], each row's largest logit, its sum of exp(logit - largest), and its target's logit.

    The sum leaves out the target, whose `column` is [rows, 1]. If that lies outside these logits, the third is 0.
    """
    return torch.cat([torch.stack(part) for part in _run(_statistics, [logits, column], scale, cap)], 1)


@softmax_statistics.register_fake
def _(logits: Tensor, column: Tensor, scale: float, cap: float | None) -> Tensor:
    return logits.new_empty((3, len(logits), 1), dtype=torch.float32)


@torch.library.custom_op("fullpipe::overwrite_with_gradient", mutates_args=("logits",))
def overwrite_with_gradient(
    logits: Tensor, column: Tensor, shift: Tensor, weight: Tensor, at_target: Tensor, scale: float, cap: float | None
) -> None:
    """Overwrites the logits with `weight * exp(logit - shift)`, or in `column` with `at_target`, all [rows, 1].

    That is a gradient of the scaled and capped logits, so it is multiplied by their derivative.
    """
    _run(_overwrite, [logits, column, shift, weight, at_target], scale, cap)


def _statistics(logits: Tensor, column: Tensor, scale: Tensor, cap: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    largest = scaled(logits.amax(1, keepdim=True), scale, cap)
    others = scaled(logits, scale, cap).sub_(largest).exp_().masked_fill_(_is_target(logits, column), 0)
    inside = column.clamp(0, logits.shape[1] - 1)
    target = scaled(logits.gather(1, inside), scale, cap).masked_fill_(inside != column, 0)
    return largest, others.sum(1, keepdim=True), target


def _overwrite(
    logits: Tensor, column: Tensor, shift: Tensor, weight: Tensor, at_target: Tensor, scale: Tensor, cap: Tensor | None
) -> None:
    result = scaled(logits, scale, cap)
    slope = slope_at(result, scale, cap)
    logits.copy_(torch.where(_is_target(logits, column), at_target, result.sub_(shift).exp_().mul_(weight)).mul_(slope))


def _is_target(logits: Tensor, column: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == column


def _run(function: _Pass, tensors: Sequence[Tensor], scale: float, cap: float | None) -> list[Any]:
    """Runs a pass on the logits and their [rows, 1] tensors. Returns its results for consecutive ranges of rows."""
    device, width = tensors[0].device, tensors[0].shape[1]
    constants = _as_tensors(device, scale, cap)
    max_rows = _MAX_ELEMENTS // width // _ALIGNMENT * _ALIGNMENT
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return [result for part in _split(tensors, max_rows) for result in _run_guarded(function, part, constants)]


def _run_guarded(function: _Pass, tensors: Sequence[Tensor], constants: Sequence[Tensor | None]) -> list[Any]:
    logits = tensors[0]
    kind = logits.shape[1], logits.dtype, constants[1] is not None
    if len(logits) > 1 and is_compiled(logits.device, *kind):  # Dynamo would compile a single row apart
        try:
            return [_run_compiled(function, tensors, constants)]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compiling or loading may raise anything, before the logits are written
            _guard(*kind).reject(logits.device, error)
    return [function(*part, *constants) for part in _split(tensors, math.ceil(len(logits) / _EAGER_PARTS))]


def _split(tensors: Sequence[Tensor], rows: int) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _as_tensors(device: torch.device, *numbers: float | None) -> list[Tensor | None]:
    """Returns the numbers as tensors, so that the kernel that was tried is the one that runs, whatever they are."""
    full = partial(torch.full, (1,), dtype=torch.float32, device=device)
    return [None if number is None else full(number) for number in numbers]


def _run_compiled(function: _Pass, tensors: Sequence[Tensor], constants: Sequence[Tensor | None]) -> Any:
    # Dynamo would guard on a view's base and strides, and Inductor would build other kernels for its alignment.
    tensors = [tensors[0].detach(), *(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors[1:])]
    for tensor in tensors:
        compat.mark_dynamic(tensor, 0, _ROWS_HINT)
    with compat.patch_recompile_limit(_RECOMPILE_LIMIT):
        return _compiled(function)(*tensors, *constants)


@cache
def _compiled(function: _Pass) -> _Pass:
    return torch.compile(function, fullgraph=True, dynamic=False, options=cast(Any, _INDUCTOR_OPTIONS))


def _guard(width: int, dtype: torch.dtype, capped: bool) -> Kernel:
    name = f"fused cross entropy ({width:,} {'capped ' * capped}logits, {str(dtype).removeprefix('torch.')})"
    return Kernel(name, "cross entropy runs unfused, which is slower", _trial, (width, dtype, capped))


def _trial(device: torch.device, width: int, dtype: torch.dtype, capped: bool) -> None:
    """Compares the compiled passes with torch's cross entropy and its gradient."""
    scale, cap = (0.2, 10.0) if capped else (0.7, None)
    logits = torch.randn(_TRIAL_ROWS, width, device=device, dtype=dtype).mul_(4)
    column = torch.randint(width, (_TRIAL_ROWS, 1), device=device)
    weight = torch.rand(_TRIAL_ROWS, 1, device=device, dtype=torch.float32).mul_(1000)  # or fp16 would underflow
    leaf = logits.to(torch.float32, copy=True).requires_grad_()
    final = leaf * scale if cap is None else torch.tanh(leaf * scale) * cap
    losses = torch.nn.functional.cross_entropy(final, column[:, 0], reduction="none")[:, None]
    (gradient,) = torch.autograd.grad(losses, leaf, weight)

    constants = _as_tensors(device, scale, cap)
    with torch.no_grad():
        largest, others, target = _run_compiled(_statistics, [logits, column], constants)
        total = others + (target - largest).exp()
        _run_compiled(_overwrite, [logits, column, largest, weight / total, -weight * others / total], constants)
    assert_matches("the loss", total.log() + largest - target, losses, 1e-5)
    # The targets' gradient is so much larger that it would hide an error in the others.
    tolerance = max(torch.finfo(dtype).eps, 1e-4)
    assert_matches("the targets' gradient", logits.gather(1, column), gradient.gather(1, column), tolerance)
    assert_matches("the other gradients", logits.scatter_(1, column, 0), gradient.scatter_(1, column, 0), tolerance)
