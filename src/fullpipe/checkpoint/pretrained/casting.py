"""The types in which tensors are saved."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError
from fullpipe.models import compat


class DtypeCaster:
    """Casts to `dtype`, or else to a tensor's type in the source, but rounds nothing that transformers keeps in fp32.

    Those are tensors such as a router's biases, whose differences are below bf16's precision.
    """

    def __init__(self, model: Any, dtype: torch.dtype | None, advice: str = "save the model in") -> None:
        self._model, self.dtype, self._advice = model, dtype, advice

    def __call__(
        self, key: str, tensor: Tensor, stored: torch.dtype | None = None, names: Iterable[str] = ()
    ) -> Tensor:
        """`names` are the tensor's in the model, where those differ from `key`. Integers and 8-bit floats stay."""
        dtype = self.dtype or stored
        if dtype is None or not tensor.is_floating_point() or tensor.element_size() == 1:
            return tensor
        patterns = compat.fp32_patterns(self._model, dtype)
        if dtype.itemsize < 4 and any(re.search(pattern, name) for pattern in patterns for name in (key, *names)):
            return tensor.float()
        result = tensor.to(dtype)
        if dtype == torch.float16 and (result.isinf() & tensor.isfinite()).any():
            raise FullpipeError(f"{key} has values too large for fp16; {self._advice} bf16 or fp32.")
        return result
