"""The kernels for what flash attention does not take: the CPU's, and CUDA's memory-efficient one for fp32.

They are called by name because `scaled_dot_product_attention` keeps `lse` to itself, and on CUDA would give fp32 with
grouped heads to its quadratic kernel. All tensors are [rows, length, heads, ...].
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, BackwardInputs
from fullpipe.attention.kernels.base import FusedKernel, major_capability
from fullpipe.models import compat

_LSE_MULTIPLE = 32  # to which the memory-efficient kernel pads the length of `lse`


class CpuFlash(FusedKernel):
    name = "the CPU's flash attention"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        return not (spec.softcap or spec.dropout)

    def forward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor]:
        inputs = (t.transpose(1, 2) for t in (query, key, value))
        out, lse = compat.cpu_attention(*inputs, 0.0, causal, scale=params.scale)
        return out.transpose(1, 2), lse.transpose(1, 2)

    def backward_tile(self, inputs: BackwardInputs, params: AttentionParams, causal: bool) -> Sequence[Tensor]:
        grads = compat.cpu_attention_backward(*(t.transpose(1, 2) for t in inputs), 0.0, causal, scale=params.scale)
        return [grad.transpose(1, 2) for grad in grads]


class MemoryEfficient(FusedKernel):
    name = "the memory-efficient kernel"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        dtypes = (torch.float32, torch.float16, torch.bfloat16 if major_capability(device) >= 8 else None)
        return spec.dtype in dtypes and spec.head_dim == spec.value_dim and not (spec.softcap or spec.dropout)

    def forward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor]:
        rows, length = query.shape[:2]
        inputs = _expand_kv(query, key, value)
        out, lse, *_ = compat.efficient_attention(*inputs, None, True, 0.0, causal, scale=params.scale)
        return _rows_to_groups(out, rows), _rows_to_groups(lse[..., :length], rows)

    def backward_tile(self, inputs: BackwardInputs, params: AttentionParams, causal: bool) -> Sequence[Tensor]:
        grad, query, key, value, out, lse = inputs
        (rows, length), groups = query.shape[:2], key.shape[2]
        grad, out, lse = (_groups_to_rows(t, groups) for t in (grad, out, lse))
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # the kernel assumes the strides that it wrote
        lse = pad(lse, (0, -length % _LSE_MULTIPLE), value=torch.inf).contiguous()
        unused = torch.empty((), dtype=torch.long, device="cpu")  # dropout's seed and offset
        wanted = [True, True, True, False]  # all gradients but the bias's
        grad_query, *key_value, _ = compat.efficient_attention_backward(
            grad,
            *_expand_kv(query, key, value),
            None,
            out,
            lse,
            unused,
            unused,
            0.0,
            wanted,
            causal,
            scale=params.scale,
        )
        return _rows_to_groups(grad_query, rows), *(_rows_to_groups(t.sum(1, keepdim=True), rows) for t in key_value)


def _expand_kv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Gives each query head a KV head, as the kernel wants: each GQA group becomes a row, with its KV at stride 0."""
    query, *key_value = (_groups_to_rows(t, key.shape[2]) for t in (query, key, value))
    return query, *(t.expand(-1, query.shape[1], -1, -1) for t in key_value)


def _groups_to_rows(tensor: Tensor, groups: int) -> Tensor:
    """Reshapes [rows, length, heads, ...] to [rows x groups, heads of a group, length, ...]."""
    return torch.unflatten(tensor.transpose(1, 2), 1, (groups, -1)).flatten(0, 1)


def _rows_to_groups(tensor: Tensor, rows: int) -> Tensor:
    return torch.unflatten(tensor, 0, (rows, -1)).flatten(1, 2).transpose(1, 2)
