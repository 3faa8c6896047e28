"""Frozen linear layers with 4-bit weights. Forward and backward each dequantize the weight, and neither keeps it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.models import compat
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap


def install_quantized_linears(model: nn.Module, matrices: Mapping[str, QuantizedMatrix]) -> None:
    for name, matrix in matrices.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        wrap(layer, _QuantizedLinear(matrix))


def is_quantized(layer: nn.Module) -> bool:
    return find_wrapper(layer, _QuantizedLinear) is not None


class _QuantizedLinear(Wrapper):
    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._matrix = matrix

    def forward(self, input: Tensor) -> Any:
        matrix, bias = self._matrix, self.module.bias
        if torch.compiler.is_compiling():
            layout = matrix.rows, matrix.columns, matrix.block_size, matrix.quant_type
            return _product(input, bias, matrix.codes, matrix.scales, *layout, False)
        return _linear(input, bias, matrix) if torch.is_grad_enabled() else matrix.linear(input, bias)


class _DequantizingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, matrix: QuantizedMatrix) -> Tensor:
        ctx.matrix = matrix
        return nn.functional.linear(input, matrix.dequantize(input.dtype), bias).detach()  # no longer a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        input_grad = grad @ ctx.matrix.dequantize(grad.dtype) if ctx.needs_input_grad[0] else None
        return input_grad, _bias_grad(ctx, grad), None


_linear = compat.fast_apply(_DequantizingLinear)


def _bias_grad(ctx: Any, grad: Tensor) -> Tensor | None:
    return grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None


# A custom op, since a compiler that saw the dequantized weight would keep it for the backward pass.
@torch.library.custom_op("fullpipe::quantized_product", mutates_args=())
def _product(
    input: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    rows: int,
    columns: int,
    block_size: int,
    quant_type: str,
    backward: bool,
) -> Tensor:
    """Returns `input @ weight.T + bias` for a 4-bit weight, or with `backward` the input gradient `input @ weight`."""
    weight = QuantizedMatrix(codes, scales, rows, columns, block_size, quant_type).dequantize(input.dtype)
    return nn.functional.linear(input, weight.t() if backward else weight, bias).contiguous()


@_product.register_fake
def _(input: Tensor, bias: Any, codes: Any, scales: Any, rows: int, columns: int, *rest: Any) -> Tensor:
    return input.new_empty(*input.shape[:-1], columns if rest[-1] else rows)


def _setup_product_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.layout = inputs[4:-1]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input_grad = _product(grad, None, *ctx.saved_tensors, *ctx.layout, True) if ctx.needs_input_grad[0] else None
    return input_grad, _bias_grad(ctx, grad), *[None] * 7


_product.register_autograd(_product_backward, setup_context=_setup_product_context)
