"""Runs a kernel over a micro-batch's documents: in one call if it is a varlen kernel, or else tile by tile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fullpipe.attention.kernels import tiles
from fullpipe.attention.kernels.arguments import AttentionParams, BackwardInputs, Documents
from fullpipe.attention.kernels.base import FusedKernel
from fullpipe.attention.kernels.varlen import VarlenKernel


def forward(
    kernel: FusedKernel | None, inputs: Sequence[Tensor], documents: Documents, params: AttentionParams
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp, and the RNG state and seed that the backward needs to repeat the dropout."""
    state, seed = empty_dropout_state(inputs[0])
    if isinstance(kernel, VarlenKernel):
        out, lse, drawn = kernel.forward(inputs, documents, params)
        return out, lse, state if drawn is None else drawn, seed
    seed = tiles.draw_seed(inputs[0].device) if params.dropout else seed
    return *tiles.forward(kernel, inputs, documents, params, seed), state, seed


def backward(
    kernel: FusedKernel | None,
    inputs: BackwardInputs,
    documents: Documents,
    params: AttentionParams,
    state: Tensor,
    seed: Tensor,
) -> Sequence[Tensor]:
    """Returns the gradients of query, key and value."""
    if isinstance(kernel, VarlenKernel):
        return kernel.backward(inputs, documents, params, state)
    return tiles.backward(kernel, inputs, documents, params, seed)


def empty_dropout_state(query: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.long, device="cpu")
