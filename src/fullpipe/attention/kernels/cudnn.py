"""cuDNN's attention, the fastest that torch itself has on Hopper and Blackwell.

cuDNN builds a plan for each shape, in about half a second, so it gets only rows of a few round lengths that each hold
one document. Its varlen form would plan again for each number of documents and each longest one, and torch sizes its
workspace by their product. Slices have uneven lengths.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, BackwardInputs
from fullpipe.attention.kernels.base import FusedKernel, major_capability
from fullpipe.models import compat

LENGTH_MULTIPLE = 1024


class Cudnn(FusedKernel):
    name = "cuDNN's attention"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        return (
            torch.backends.cudnn.enabled
            and torch.backends.cudnn.is_available()
            and major_capability(device) in (9, 10)
            and spec.is_16_bit
            and spec.head_dim == spec.value_dim <= 128
            and not (spec.window or spec.softcap or spec.dropout or spec.sliced or spec.deterministic)
        )

    def takes(self, length: int) -> bool:
        return length > 0 and length % LENGTH_MULTIPLE == 0

    def forward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor]:
        inputs = map(_heads_first, (query, key, value))
        out, lse, *_ = compat.cudnn_attention(*inputs, None, True, 0.0, causal, scale=params.scale)
        return out.transpose(1, 2), lse.flatten(2).transpose(1, 2)

    def backward_tile(self, inputs: BackwardInputs, params: AttentionParams, causal: bool) -> Sequence[Tensor]:
        _, query, key, _, _, lse = inputs
        tensors = *map(_heads_first, inputs[:5]), lse.transpose(1, 2).contiguous().unsqueeze(-1)
        unused = query.new_empty((), dtype=torch.long)  # dropout's seed and offset
        absent = None, None, None  # the bias, and the cu_seqlens of queries and keys
        grads = compat.cudnn_attention_backward(
            *tensors, unused, unused, *absent, query.shape[1], key.shape[1], 0.0, causal, scale=params.scale
        )
        return [grad.transpose(1, 2) for grad in grads]


def _heads_first(tensor: Tensor) -> Tensor:
    """Returns [rows, heads, length, d], always with the same strides, since a plan holds them."""
    return tensor.contiguous().flatten().view(tensor.shape).transpose(1, 2)
