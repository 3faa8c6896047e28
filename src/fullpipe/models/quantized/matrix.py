"""A 4-bit matrix in bitsandbytes' layout: two codes per byte, and one scale for each block of values."""

import logging
import sys
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from fullpipe.extras import require_extra
from fullpipe.kernel_guard import Kernel, assert_matches

BLOCK_SIZE = 64
_CHUNK_NUMEL = BLOCK_SIZE << 12  # quantized at once; on a CPU that needs several times as much scratch memory


def require_bitsandbytes(feature: str) -> None:
    require_extra("quantize", feature, "bitsandbytes")


@cache
def import_bitsandbytes() -> ModuleType:
    """Imports bitsandbytes with `kernels` hidden. On some CPUs it would fetch an unneeded kernel from the hub."""
    require_bitsandbytes("a model in 4 bits")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), cast(ModuleType, None)
    try:
        import bitsandbytes
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
    return cast(ModuleType, bitsandbytes)


def quantized_nbytes(numel: int) -> tuple[int, int]:
    """Returns the bytes of the codes and the bytes of the scales of a 4-bit matrix with `numel` values."""
    return -(-numel // 2), 4 * -(-numel // BLOCK_SIZE)


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    codes: Tensor
    scales: Tensor
    rows: int  # the linear layer's out_features
    columns: int
    block_size: int = BLOCK_SIZE
    quant_type: str = "nf4"

    @classmethod
    def quantize(cls, weight: Tensor, device: torch.device) -> "QuantizedMatrix":
        """Quantizes `weight` to NF4 on `device`, a chunk at a time."""
        return cls._quantize_on(weight, device if has_kernels(device) else torch.device("cpu")).to(device)

    @classmethod
    def _quantize_on(cls, weight: Tensor, device: torch.device) -> "QuantizedMatrix":
        flat, quantize = weight.detach().reshape(-1), import_bitsandbytes().functional.quantize_4bit
        codes, scales = (torch.empty(size, dtype=torch.uint8, device=device) for size in quantized_nbytes(len(flat)))
        scales = scales.view(torch.float32)
        for start in range(0, len(flat), _CHUNK_NUMEL):
            chunk = flat[start : start + _CHUNK_NUMEL].to(device)
            part, state = quantize(chunk, blocksize=BLOCK_SIZE, quant_type="nf4")
            codes[start // 2 : (start + _CHUNK_NUMEL) // 2] = part.view(-1)
            scales[start // BLOCK_SIZE : (start + _CHUNK_NUMEL) // BLOCK_SIZE] = state.absmax
        return cls(codes, scales, *weight.shape)

    def to(self, device: torch.device) -> "QuantizedMatrix":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self._dequantize_fused(dtype) if has_kernels(self.codes.device) else self._dequantize_plain(dtype)

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """Returns `F.linear` with this weight, without autograd. For a few tokens, the GPU kernel reads only codes."""
        if has_kernels(self.codes.device):
            return self._linear_fused(input, bias)
        return torch.nn.functional.linear(input, self._dequantize_plain(input.dtype), bias)

    def _dequantize_plain(self, dtype: torch.dtype) -> Tensor:
        numel = self.rows * self.columns
        indices = torch.stack([self.codes >> 4, self.codes & 15], 1).view(-1)[:numel].int()
        scales = self.scales[:, None].expand(-1, self.block_size).reshape(-1)[:numel]
        levels = _levels(self.quant_type, self.codes.device)
        return levels.index_select(0, indices).mul_(scales).to(dtype).view(self.rows, self.columns)

    def _dequantize_fused(self, dtype: torch.dtype) -> Tensor:
        import_bitsandbytes()
        shape = self.rows, self.columns
        whole: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            self.codes.view(-1, 1), self.scales, self.block_size, self.quant_type, shape, dtype
        )
        return whole

    def _linear_fused(self, input: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = import_bitsandbytes().matmul_4bit(input, self.codes.view(-1, 1), self._quant_state, bias=bias)
        return output

    @cached_property
    def _quant_state(self) -> Any:
        functional, code = import_bitsandbytes().functional, _levels(self.quant_type, self.codes.device)
        shape = torch.Size((self.rows, self.columns))
        return functional.QuantState(self.scales, shape, code, self.block_size, self.quant_type, torch.float32)


@cache
def _levels(quant_type: str, device: torch.device) -> Tensor:
    """Returns the 16 values that the codes stand for."""
    levels: Tensor = import_bitsandbytes().functional.get_4bit_type(quant_type, device)
    return levels


@cache
def has_kernels(device: torch.device) -> bool:
    """Returns whether bitsandbytes' kernels work on the device. Its wheel may lack those for a card or a CUDA."""
    if device.type != "cuda":
        return True
    return Kernel("bitsandbytes' 4-bit kernels", "weights are dequantized in plain torch", _trial).is_usable(device)


def _trial(device: torch.device) -> None:
    weight = torch.randn(384, 512)
    matrix = QuantizedMatrix._quantize_on(weight, device)
    assert_matches("a quantized weight", matrix._dequantize_plain(torch.float32), weight.to(device), 0.12)  # NF4's 9%
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    for dtype in (torch.float32, torch.bfloat16)[: 1 + has_bf16]:
        plain = matrix._dequantize_plain(dtype)
        assert_matches("a dequantized weight", matrix._dequantize_fused(dtype), plain, 4e-3)
        for tokens in (1, 5):
            input = torch.randn(tokens, 512).to(device, dtype)
            assert_matches("a product", matrix._linear_fused(input, None), input @ plain.t(), 2e-2)
