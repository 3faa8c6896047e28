"""What the flash kernels share: they attend within all documents in one call, on [tokens, heads, d].

Padding is passed as short documents of its own, and its results are then set to zero. Gathering the other tokens
instead would copy every input and result.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.kernels.arguments import AttentionParams, BackwardInputs, Documents
from fullpipe.attention.kernels.base import FusedKernel
from fullpipe.models.devices import upload


class VarlenLayout(NamedTuple):
    """Where the sequences of queries and of keys begin, in the order and the terms of flash attention's arguments."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class VarlenKernel(FusedKernel):
    """A flash kernel. A subclass wraps its two calls, in which the log-sum-exp is [heads, tokens]."""

    @abstractmethod
    def run_forward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the output, the log-sum-exp and, if the kernel has dropout, its RNG state."""

    @abstractmethod
    def run_backward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool, rng_state: Tensor
    ) -> Sequence[Tensor]:
        """Returns the gradients of query, key and value. `inputs` are in the order of `BackwardInputs`."""

    def forward(
        self, inputs: Sequence[Tensor], documents: Documents, params: AttentionParams
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        out, lse, rng_state = self.run_forward([t.flatten(0, 1) for t in inputs], _layout(documents), params, True)
        return _to_rows(_zero_padding_(out, documents), inputs[0]), _to_rows(lse.T, inputs[0]), rng_state

    def backward(
        self, inputs: BackwardInputs, documents: Documents, params: AttentionParams, rng_state: Tensor
    ) -> Sequence[Tensor]:
        grads = self.run_backward(_flatten_backward_inputs(inputs), _layout(documents), params, True, rng_state)
        return [_to_rows(_zero_padding_(grad, documents), inputs[0]) for grad in grads]

    def forward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor]:
        inputs = [t.flatten(0, 1) for t in (query, key, value)]
        out, lse, _ = self.run_forward(inputs, _tile_layout(query, key), _tile_params(params), causal)
        return _to_rows(out, query), _to_rows(lse.T, query)

    def backward_tile(self, inputs: BackwardInputs, params: AttentionParams, causal: bool) -> Sequence[Tensor]:
        layout, unused = _tile_layout(*inputs[1:3]), inputs[0].new_empty(2, dtype=torch.uint64)
        grads = self.run_backward(_flatten_backward_inputs(inputs), layout, _tile_params(params), causal, unused)
        return [_to_rows(grad, inputs[0]) for grad in grads]


def _layout(documents: Documents) -> VarlenLayout:
    return VarlenLayout(documents.cu_seqlens, documents.cu_seqlens, documents.max_seqlen, documents.max_seqlen)


def _tile_layout(query: Tensor, key: Tensor) -> VarlenLayout:
    queries, keys = (_even_cu_seqlens(*t.shape[:2], t.device) for t in (query, key))
    return VarlenLayout(queries, keys, query.shape[1], key.shape[1])


@lru_cache(maxsize=256)
def _even_cu_seqlens(rows: int, length: int, device: torch.device) -> Tensor:
    return upload(torch.arange(rows + 1, dtype=torch.int32, device="cpu") * length, device)


def _tile_params(params: AttentionParams) -> AttentionParams:
    return params._replace(window=None, dropout=0.0)


def _flatten_backward_inputs(inputs: BackwardInputs) -> list[Tensor]:
    grad, query, key, value, out, lse = (t.flatten(0, 1) for t in inputs)
    return [grad.contiguous(), query, key, value, out, lse.T.contiguous()]


def _zero_padding_(tokens: Tensor, documents: Documents) -> Tensor:
    return tokens if documents.padding_indices is None else tokens.index_fill_(0, documents.padding_indices, 0)


def _to_rows(tokens: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(tokens.contiguous(), 0, (len(like), -1))
