"""Keeps cuDNN's attention, which torch prefers on H100 and B200, away from shapes that vary.

It builds a plan for each new shape, in about half a second, and has corrupted decoding (pytorch/pytorch#193893).
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends import cuda


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Disables cuDNN's attention for a `with` block, unless the caller has disabled the math kernel, its fallback."""
    before = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(before and not cuda.math_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)
