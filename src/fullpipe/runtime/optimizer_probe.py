"""Probes of whether an optimizer updates the shards of a model as it would update the whole.

A new optimizer of the same class and options takes a few steps on small tensors, whole and in parts.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from fullpipe.features.objectives.dry_run import dry_run

# Each element's update follows from that element's gradients alone.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adagrad, optim.Adadelta, optim.ASGD),
)
# Apart from LBFGS, the optimizers of these libraries step each tensor by itself.
_TENSORWISE = ("torch.optim.", "transformers.optimization", "bitsandbytes.")
# By the number of dimensions. A half is large enough for 8-bit state, and is no whole number of its blocks.
_SHAPES = {0: (), 1: (8580,), 2: (130, 66), 3: (6, 22, 66)}
_STEPS = 8

Group = Mapping[str, Any]


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Returns whether the optimizer is one of torch's elementwise ones, or a subclass that inherits its `step`."""
    cls = type(optimizer)  # torch wraps each class's `step` in the code that calls the hooks
    return any(issubclass(cls, kind) and inspect.unwrap(cls.step) is inspect.unwrap(kind.step) for kind in _ELEMENTWISE)


def updates_tensors_independently(optimizer: optim.Optimizer, group: Group, like: Tensor) -> bool | None:
    """Returns whether a tensor's update is the same without the other tensors, or None if the probe fails to run."""
    if type(optimizer).__module__.startswith(_TENSORWISE):
        return not isinstance(optimizer, optim.LBFGS)
    run = partial(_run_steps, optimizer, group)
    return _updates_match(like, lambda values: run(values, 30 * values.flip(0)), run)


def updates_shards_independently(optimizer: optim.Optimizer, group: Group, like: Tensor, dim: int) -> bool | None:
    """Returns whether a tensor's halves along `dim` get the updates of the whole, or None if the probe fails to run."""
    run = partial(_run_steps, optimizer, group)
    return _updates_match(like, run, lambda values: torch.cat([run(half) for half in values.chunk(2, dim + 1)], dim))


def _updates_match(like: Tensor, whole: Callable[[Tensor], Tensor], parts: Callable[[Tensor], Tensor]) -> bool | None:
    """Returns whether `whole` and `parts` give the same updates on random data, or None if either raises.

    Both take an initial value and each step's gradient, stacked, and return the sum of the updates.
    """
    shape = _SHAPES.get(like.ndim) or (*_SHAPES[3], *[2] * (like.ndim - 3))[: like.ndim]
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1 + _STEPS, *shape, generator=generator, device="cpu") + 1
    # Rows and columns differ in scale, and steps too, so that a statistic of a part is not that of the whole.
    for dim, size in enumerate(values.shape):
        values *= torch.linspace(0.1, 1, size, device="cpu").view(size, *[1] * (len(shape) - dim))
    values = values.to(like.device)
    try:
        with dry_run():
            first, repeated, joined = whole(values), whole(values), parts(values)
    except Exception:  # a user's class raises what it likes
        return None
    noise = (first - repeated).norm()  # of an optimizer that draws random numbers
    return bool((first - joined).norm() <= 1e-4 * first.norm() + 2 * noise)


def _run_steps(optimizer: optim.Optimizer, group: Group, *tensors: Tensor) -> Tensor:
    """Steps a fresh optimizer like `optimizer`, and returns the first weight's total update.

    Each of `tensors` stacks a weight's initial value and its gradient for each step.
    """
    weights = [nn.Parameter(values[0].clone(memory_format=torch.contiguous_format)) for values in tensors]
    options = copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})
    if options.get("lr") is not None:
        options["lr"] = max(float(options["lr"]), 0.01)  # a warm-up starts at 0
    named = inspect.signature(type(optimizer)).parameters
    # Some keep options outside `defaults`, as bitsandbytes keeps `optim_bits` in `args`.
    attributes = vars(optimizer) | getattr(getattr(optimizer, "args", None), "__dict__", {})
    known = {key: value for key, value in attributes.items() if isinstance(value, int | float | str)}
    arguments: dict[str, Any] = {key: value for key, value in (known | optimizer.defaults).items() if key in named}
    fresh = type(optimizer)([options | {"params": weights}], **arguments)
    for step in range(1, 1 + _STEPS):
        for weight, values in zip(weights, tensors, strict=True):
            weight.grad = values[step].clone(memory_format=torch.contiguous_format)
        fresh.step()
    return weights[0].detach() - tensors[0][0]
