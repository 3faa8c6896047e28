"""Frozen linear layers with 4-bit weights. Forward and backward each dequantize the weight, and neither keeps it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.models import compat, matmul
from fullpipe.models.matmul import as_matrix
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap


def install_quantized_linears(model: nn.Module, matrices: Mapping[str, QuantizedMatrix]) -> None:
    for name, matrix in matrices.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        wrap(layer, _QuantizedLinear(matrix))
        if name.endswith(".base_layer.weight"):
            wrap(model.get_submodule(name.removesuffix(".base_layer.weight")), _QuantizedLora(matrix))


def is_quantized(layer: nn.Module) -> bool:
    return find_wrapper(layer, _QuantizedLinear) is not None


class _QuantizedLinear(Wrapper):
    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._matrix = matrix

    def forward(self, input: Tensor) -> Any:
        matrix, bias = self._matrix, self.module.bias
        if torch.compiler.is_compiling():
            return _traced_linear(input, bias, None, None, matrix)
        return _linear(input, bias, matrix) if torch.is_grad_enabled() else matrix.linear(input, bias)


class _QuantizedLora(Wrapper):
    """The forward of peft's LoRA layer on a 4-bit weight. When compiled, both products are summed by the matmul."""

    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._matrix = matrix

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self.module
        if not torch.compiler.is_compiling() or args or kwargs or layer.disable_adapters:
            return self.inner(input, *args, **kwargs)
        (name,) = layer.active_adapters
        if name not in layer.lora_B or layer.lora_B[name].bias is not None:
            return self.inner(input)
        lora_b = layer.lora_B[name].weight
        if lora_b.dtype != input.dtype:
            return self.inner(input)
        low_rank = layer.lora_A[name](layer.lora_dropout[name](input)) * layer.scaling[name]
        return _traced_linear(input, layer.base_layer.bias, low_rank, lora_b, self._matrix)


def _traced_linear(
    input: Tensor, bias: Tensor | None, low_rank: Tensor | None, lora_b: Tensor | None, matrix: QuantizedMatrix
) -> Any:
    layout = matrix.rows, matrix.columns, matrix.block_size, matrix.quant_type
    return _product(input, bias, low_rank, lora_b, matrix.codes, matrix.scales, *layout, False)


class _DequantizingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, matrix: QuantizedMatrix) -> Tensor:
        ctx.matrix = matrix
        return matmul.linear(input, matrix.dequantize(input.dtype), bias).detach()  # no longer a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        input_grad = matmul.linear(grad, ctx.matrix.dequantize(grad.dtype).t()) if ctx.needs_input_grad[0] else None
        return input_grad, _bias_grad(ctx, grad), None


_linear = compat.fast_apply(_DequantizingLinear)


def _bias_grad(ctx: Any, grad: Tensor) -> Tensor | None:
    return as_matrix(grad).sum(0) if ctx.needs_input_grad[1] else None


# A custom op, since a compiler that saw the dequantized weight would keep it for the backward pass.
@torch.library.custom_op("fullpipe::quantized_product", mutates_args=())
def _product(
    input: Tensor,
    bias: Tensor | None,
    low_rank: Tensor | None,
    lora_b: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    rows: int,
    columns: int,
    block_size: int,
    quant_type: str,
    backward: bool,
) -> Tensor:
    """Returns `input @ weight.T + bias + low_rank @ lora_b.T`, or with `backward` the gradient `input @ weight`."""
    weight = QuantizedMatrix(codes, scales, rows, columns, block_size, quant_type).dequantize(input.dtype)
    weight, tokens = weight if backward else weight.t(), as_matrix(input)
    if low_rank is None or lora_b is None:
        output = _matmul(tokens, weight, bias)
    else:  # the large matmul comes second, since its arithmetic hides the time that it takes to read the output
        output = _matmul(as_matrix(low_rank).to(input.dtype), lora_b.t(), bias).to(input.dtype).addmm_(tokens, weight)
    return output.view(*input.shape[:-1], weight.shape[1])


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


@_product.register_fake
def _(input: Tensor, *rest: Any) -> Tensor:
    *_, rows, columns, _, _, backward = rest
    return input.new_empty(*input.shape[:-1], columns if backward else rows)


def _setup_product_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:6])
    ctx.layout = inputs[6:-1]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (low_rank, lora_b, *matrix), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
    input_grad = _product(grad, None, None, None, *matrix, *ctx.layout, True) if needs_grad[0] else None
    low_rank_grad = grad @ lora_b if needs_grad[2] else None
    lora_b_grad = as_matrix(grad).t() @ as_matrix(low_rank).to(grad.dtype) if needs_grad[3] else None
    return input_grad, _bias_grad(ctx, grad), low_rank_grad, lora_b_grad, *[None] * 7


_product.register_autograd(_product_backward, setup_context=_setup_product_context)
