"""The relative errors of a pipeline's loss and gradients against the unsplit model's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
LOSS = "the loss"

# A gradient is an fp32 sum over the batch's 64 or so tokens, whose roundings add up like a random walk.
_SUM_ROUNDING = math.sqrt(64) * torch.finfo(torch.float32).eps

Gradients = Mapping[str, Tensor | None]


class StepResult(NamedTuple):
    """The loss and gradients of one step, on one rank or on the unsplit model."""

    loss: float
    gradients: Gradients
    in_fp32: Gradients | None = None  # the unsplit model's, if the pipeline's kernels round differently


class Comparison(NamedTuple):
    errors: dict[str, float]  # relative to the unsplit model; of the loss and of each parameter, at its worst copy
    tolerance: float

    @property
    def worst(self) -> tuple[str, float]:
        return max(self.errors.items(), key=lambda item: item[1])

    @property
    def mismatched(self) -> list[str]:
        return [name for name, error in self.errors.items() if error > self.tolerance]


def compare(ranks: Iterable[StepResult], expected: StepResult, dtype: torch.dtype) -> Comparison:
    """Compares every rank's loss, and every copy of every gradient, with the unsplit model's.

    An error is |actual - expected| / |expected| in the 2-norm. NaN, and a parameter that only one side has, count as
    infinite. A gradient that is zero in exact arithmetic, such as a key bias's, holds nothing but rounding. So the
    denominator has a floor, at which the tolerance allows each element the rounding of a typical gradient element.
    Another attention kernel rounds otherwise, and may be as far from the unsplit model as that is from itself in fp32.
    """
    tolerance = TOLERANCES[dtype]
    floors = {name: rounding / tolerance for name, rounding in _rounding_noise(expected.gradients, dtype).items()}
    for name, exact in (expected.in_fp32 or {}).items():
        rounded = expected.gradients.get(name)
        if exact is not None and rounded is not None:
            floors[name] = max(floors[name], _root_mean_square([rounded - exact]) / tolerance)
    found: dict[str, list[float]] = {name: [] for name in (LOSS, *expected.gradients)}
    for rank in ranks:
        found[LOSS].append(_safe_ratio(abs(rank.loss - expected.loss), abs(expected.loss)))
        for name, gradient in rank.gradients.items():
            error = _relative_error(gradient, expected.gradients[name], floors[name]) if name in floors else math.inf
            found.setdefault(name, []).append(error)
    return Comparison({name: max(errors, default=math.inf) for name, errors in found.items()}, tolerance)


def _rounding_noise(gradients: Gradients, dtype: torch.dtype) -> dict[str, float]:
    """Returns, for each gradient, the rounding error to expect in one of its elements.

    A scalar's terms may cancel by chance in one block, so the same parameter in the other blocks sets its scale.
    """
    kinds = {name: re.sub(r"\d+", "", name) for name in gradients}
    scalars: dict[str, list[Tensor]] = defaultdict(list)
    for name, gradient in gradients.items():
        if gradient is not None and gradient.numel() == 1:
            scalars[kinds[name]].append(gradient)
    typical = _root_mean_square(gradients.values()) * max(_SUM_ROUNDING, torch.finfo(dtype).eps)
    return {name: max(typical, _root_mean_square(scalars[kind]) * _SUM_ROUNDING) for name, kind in kinds.items()}


def _root_mean_square(gradients: Iterable[Tensor | None]) -> float:
    present = [gradient.double().flatten() for gradient in gradients if gradient is not None]
    return float(torch.cat(present).square().mean().sqrt()) if present else 0.0


def _relative_error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None:
        # An expert that no token chose has no gradient or a zero one.
        return math.inf if any(side is not None and bool(side.any()) for side in (actual, expected)) else 0.0
    if actual.shape != expected.shape:
        return math.inf
    size = max(float(expected.double().norm()), floor * math.sqrt(expected.numel()))
    return _safe_ratio(float((actual.double() - expected.double()).norm()), size)


def _safe_ratio(difference: float, size: float) -> float:
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf
