"""A matrix in 4 bits, laid out as bitsandbytes does: two codes a byte, and a scale for each block of values."""

import logging
import sys
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from fullpipe.extras import require_extra

BLOCK_SIZE = 64
_CHUNK_NUMEL = (
    BLOCK_SIZE << 12
)  # values that are quantised at once: on a CPU, that takes several times their size to work in


def require_bitsandbytes(feature: str) -> None:
    require_extra("quantize", feature, "bitsandbytes")


@cache
def import_bitsandbytes() -> ModuleType:
    """On some CPUs it would fetch a kernel's code from the hub, unasked, for a layout that fullpipe never uses."""
    require_bitsandbytes("a model in 4 bits")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), cast(ModuleType, None)
    try:
        import bitsandbytes
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
    return cast(ModuleType, bitsandbytes)


def quantized_nbytes(values: int) -> tuple[int, int]:
    """The sizes of the codes and of the scales."""
    return -(-values // 2), 4 * -(-values // BLOCK_SIZE)


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    codes: Tensor
    scales: Tensor
    rows: int  # a linear layer's outputs
    columns: int
    block_size: int = BLOCK_SIZE
    quant_type: str = "nf4"

    @classmethod
    def quantize(cls, weight: Tensor, device: torch.device) -> "QuantizedMatrix":
        flat, quantize = weight.detach().reshape(-1), import_bitsandbytes().functional.quantize_4bit
        codes, scales = (torch.empty(size, dtype=torch.uint8, device=device) for size in quantized_nbytes(len(flat)))
        scales = scales.view(torch.float32)
        for start in range(0, len(flat), _CHUNK_NUMEL):
            part, state = quantize(
                flat[start : start + _CHUNK_NUMEL].to(device), blocksize=BLOCK_SIZE, quant_type="nf4"
            )
            codes[start // 2 : (start + _CHUNK_NUMEL) // 2] = part.view(-1)
            scales[start // BLOCK_SIZE : (start + _CHUNK_NUMEL) // BLOCK_SIZE] = state.absmax
        return cls(codes, scales, *weight.shape)

    def to(self, device: torch.device) -> "QuantizedMatrix":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        import_bitsandbytes()
        shape = self.rows, self.columns
        whole: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            self.codes.view(-1, 1), self.scales, self.block_size, self.quant_type, shape, dtype
        )
        return whole

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """Without gradients. For the few tokens of a decoding step, a GPU's kernel reads only the codes."""
        output: Tensor = import_bitsandbytes().matmul_4bit(input, self.codes.view(-1, 1), self._quant_state, bias=bias)
        return output

    @cached_property
    def _quant_state(self) -> Any:
        functional = import_bitsandbytes().functional
        code, shape = (
            functional.get_4bit_type(self.quant_type, self.codes.device),
            torch.Size((self.rows, self.columns)),
        )
        return functional.QuantState(self.scales, shape, code, self.block_size, self.quant_type, torch.float32)
