"""The interface of a fused attention kernel. All tensors are [rows, length, heads, ...]."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, BackwardInputs


class FusedKernel(ABC):
    """Attends within a tile, where each query sees all keys or, if it is causal, those up to its own position.

    Kernels are called below their autograd functions, since sinks and slices give the backward another output and
    log-sum-exp than the forward's own.
    """

    name: str

    @abstractmethod
    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        """Returns whether the kernel is installed, and is meant to run this attention on this device."""

    def takes(self, length: int) -> bool:
        """Returns whether the kernel suits documents that all have this length. 0 asks about any packing."""
        return True

    @abstractmethod
    def forward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the log-sum-exp. It applies neither the window nor dropout."""

    @abstractmethod
    def backward_tile(self, inputs: BackwardInputs, params: AttentionParams, causal: bool) -> Sequence[Tensor]:
        """Returns the gradients of query, key and value."""

    def __repr__(self) -> str:
        return type(self).__name__  # a part of the key under which the kernel's verdict is stored


def major_capability(device: torch.device) -> int:
    """Returns 8 for Ampere and Ada, 9 for Hopper, 10 or 11 for Blackwell in data centres, and 12 for its RTX cards."""
    return torch.cuda.get_device_capability(device)[0]
