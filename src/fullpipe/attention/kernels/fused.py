"""Attention over one document by a fused kernel: the CPU's flash kernel, or CUDA's memory-efficient one for fp32 too.

They are called by name because `scaled_dot_product_attention` keeps `lse` to itself, and on CUDA would give fp32 with
grouped heads to its quadratic kernel. All tensors are [rows, length, heads, ...].
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fullpipe.attention.kernels.arguments import AttentionParams
from fullpipe.models import compat

_LSE_MULTIPLE = 32  # to which the memory-efficient kernel pads the length of `lse`


def supports(query: Tensor, params: AttentionParams) -> bool:
    if params.softcap or params.dropout:
        return False
    if query.is_cuda and not torch.version.hip:
        ampere = torch.cuda.get_device_capability(query.device) >= (8, 0)
        return query.dtype in (torch.float32, torch.float16) or (query.dtype == torch.bfloat16 and ampere)
    return query.is_cpu


def forward(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool = True) -> tuple[Tensor, Tensor]:
    if query.is_cpu:
        out, lse = compat.cpu_attention(*(t.transpose(1, 2) for t in (query, key, value)), 0.0, causal, scale=scale)
        return out.transpose(1, 2), lse.transpose(1, 2)
    rows, length = query.shape[:2]
    out, lse, *_ = compat.efficient_attention(*_expand_kv(query, key, value), None, True, 0.0, causal, scale=scale)
    return _rows_to_groups(out, rows), _rows_to_groups(lse[..., :length], rows)


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool = True
) -> tuple[Tensor, ...]:
    if query.is_cpu:
        inputs = (t.transpose(1, 2) for t in (grad, query, key, value, out, lse))
        return tuple(t.transpose(1, 2) for t in compat.cpu_attention_backward(*inputs, 0.0, causal, scale=scale))
    (rows, length), groups = query.shape[:2], key.shape[2]
    grad, out, lse = (_groups_to_rows(t, groups) for t in (grad, out, lse))
    out = out.transpose(1, 2).contiguous().transpose(1, 2)  # the kernel assumes the strides that it wrote
    lse = pad(lse, (0, -length % _LSE_MULTIPLE), value=torch.inf).contiguous()
    unused = torch.empty((), dtype=torch.long, device="cpu")  # dropout's seed and offset
    wanted = [True, True, True, False]  # all gradients but the bias's
    grad_query, *key_value, _ = compat.efficient_attention_backward(
        grad, *_expand_kv(query, key, value), None, out, lse, unused, unused, 0.0, wanted, causal, scale=scale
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
