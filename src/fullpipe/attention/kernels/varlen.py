"""Attention over all documents in one launch of CUDA's flash kernel.

These are the two ops behind `torch.nn.attention.varlen.varlen_attn`. Called by name they also take dropout, and in the
backward an `lse` that counts the sinks. All tensors are [rows, length, heads, ...].
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fullpipe.attention.kernels.arguments import AttentionParams, BackwardInputs, Documents
from fullpipe.models import compat
from fullpipe.models.devices import upload


def supports(query: Tensor, documents: Documents, params: AttentionParams) -> bool:
    return documents.max_seqlen > 0 and has_kernel(query, params)


def has_kernel(query: Tensor, params: AttentionParams) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and not (params.softcap or torch.version.hip)
        and params.dropout < 1
        and (width <= 192 or (width == 256 and not params.dropout))  # what the backward can do on every card
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, params: AttentionParams
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp, and the RNG state from which the backward draws the same dropout."""
    inputs = (_unpad(t, documents) for t in (query, key, value))
    out, lse, rng_state, *_ = compat.flash_attention(*inputs, *_layout(documents, params), False, **_options(params))
    return _repad(out, query, documents), _repad(lse.T, query, documents), rng_state


def backward(
    inputs: BackwardInputs, documents: Documents, params: AttentionParams, rng_state: Tensor
) -> tuple[Tensor, ...]:
    grad, query, key, value, out, lse = inputs
    unpadded = (_unpad(t, documents) for t in (grad.contiguous(), query, key, value, out))
    lse, unused = _unpad(lse, documents).T.contiguous(), lse.new_empty(0)
    grads = compat.flash_attention_backward(
        *unpadded, lse, *_layout(documents, params), rng_state, unused, **_options(params)
    )
    return tuple(_repad(t, query, documents) for t in grads)


class SingleSequence:
    """The flash kernel behind `fused`'s interface, for one row. Unless causal, it takes any number of keys."""

    @staticmethod
    def forward(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
        out, lse, *_ = compat.flash_attention(
            query[0], key[0], value[0], *_single_sequence_layout(query, key), causal, False, scale=scale
        )
        return out[None], lse.T[None]

    @staticmethod
    def backward(
        grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
    ) -> tuple[Tensor, ...]:
        inputs = (t[0] for t in (grad.contiguous(), query, key, value, out))
        unused = query.new_empty(2, dtype=torch.uint64), lse.new_empty(0)  # dropout's RNG state
        grads = compat.flash_attention_backward(
            *inputs, lse[0].T.contiguous(), *_single_sequence_layout(query, key), causal, *unused, scale=scale
        )
        return tuple(t[None] for t in grads)


def _single_sequence_layout(query: Tensor, key: Tensor) -> tuple[Any, ...]:
    lengths = query.shape[1], key.shape[1]
    return *(_single_cu_seqlens(length, query.device) for length in lengths), *lengths, 0.0


@lru_cache(maxsize=256)
def _single_cu_seqlens(length: int, device: torch.device) -> Tensor:
    return upload(torch.tensor([0, length], dtype=torch.int32, device="cpu"), device)


def _layout(documents: Documents, params: AttentionParams) -> tuple[Any, ...]:
    return documents.cu_seqlens, documents.cu_seqlens, documents.max_seqlen, documents.max_seqlen, params.dropout, True


def _options(params: AttentionParams) -> dict[str, Any]:
    return {"scale": params.scale, "window_size_left": (params.window or 0) - 1, "window_size_right": 0}


def _unpad(tensor: Tensor, documents: Documents) -> Tensor:
    tokens = tensor.flatten(0, 1)
    return tokens if documents.unpadded_indices is None else tokens.index_select(0, documents.unpadded_indices)


def _repad(tokens: Tensor, query: Tensor, documents: Documents) -> Tensor:
    rows, length = query.shape[:2]
    if documents.unpadded_indices is not None:
        tokens = tokens.new_zeros(rows * length, *tokens.shape[1:]).index_copy_(0, documents.unpadded_indices, tokens)
    return torch.unflatten(tokens.contiguous(), 0, (rows, length))
