"""The comparison that every kernel's trial makes."""

import torch
from torch import Tensor


class KernelMismatchError(Exception):
    """A kernel ran, and its result is not the plain path's."""


def assert_matches(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raises KernelMismatchError unless `actual` is within `tolerance` of `expected`, relative to that one's norm."""
    if actual.shape != expected.shape:
        raise KernelMismatchError(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    error = relative_error(actual, expected)
    if not error <= tolerance:
        raise KernelMismatchError(f"{what} is off by {error:.1e} of its norm, where {tolerance:.1e} is allowed")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns ‖actual − expected‖ / ‖expected‖. It is the only place where a trial reads values from the device."""
    expected = expected.detach().float()
    norm = expected.norm().clamp(min=torch.finfo(torch.float32).tiny)
    return float((actual.detach().float() - expected).norm() / norm)
