"""FlexAttention, for what torch's flash kernel lacks on CUDA: a soft cap on the scores.

Its mask has an entry for each 128 x 128 pairs, and is worked out from the first key that each query sees.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from fullpipe.attention.kernels.arguments import AttentionParams, Documents
from fullpipe.models import compat
from fullpipe.models.devices import can_compile_gpu_kernels

_BLOCK = 128
# Past the limit torch would run it uncompiled, on every pair. Its own 8 are soon used up by sizes and windows.
_RECOMPILE_LIMIT = 256
# With heads of 256, the backward kernel's own tiles need this many bytes of shared memory. A 4090 has 101,376.
_SHARED_MEMORY = 114_688
_SMALL_TILES = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32)


def supports(query: Tensor, params: AttentionParams) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and bool(params.softcap)
        and not params.dropout
        and 16 <= query.shape[-1] <= 256
        and can_compile_gpu_kernels(query.device)
    )


def attend(query: Tensor, key: Tensor, value: Tensor, documents: Documents, params: AttentionParams) -> Tensor:
    """Runs soft-capped causal attention within documents. All tensors are [rows, length, heads, d]."""
    cap = params.softcap or 1.0

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    mask = block_mask(documents, query.shape[0], params.window)
    run: Any = flex_attention if torch.compiler.is_compiling() else _run_compiled
    inputs = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # Left to choose, Inductor takes its decoding kernel for rows under 128 tokens, and fails at 65 or more.
    options: dict[str, Any] = {"BACKEND": "TRITON"}
    if query.shape[-1] > 128 and _has_little_shared_memory(query.device):
        options |= _SMALL_TILES
    out: Any = run(*inputs, score_mod, mask, params.scale, True, kernel_options=options)
    result: Tensor = out.transpose(1, 2).contiguous()
    return result


def block_mask(documents: Documents, rows: int, window: int | None) -> BlockMask:
    starts = documents.starts.view(rows, -1)
    length = starts.shape[1]
    tokens = torch.arange(rows * length, dtype=starts.dtype, device=starts.device).view(rows, length)
    first = torch.maximum(starts, tokens - ((window or length) - 1)) - tokens[:, :1]  # for padding, past the row's end

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[row, query] <= key) & (key <= query)

    blocks = pad(first, (0, -length % _BLOCK), value=length + _BLOCK).view(rows, 1, -1, _BLOCK)
    index = torch.arange(blocks.shape[2], device=starts.device)
    earliest = blocks.amin(-1, keepdim=True)
    nonempty = (index <= index[:, None]) & ((index + 1) * _BLOCK > earliest) & (earliest < length)
    full = (index < index[:, None]) & (index * _BLOCK >= blocks.amax(-1, keepdim=True))
    kv_blocks = *_count_and_indices(nonempty & ~full), *_count_and_indices(full)
    return BlockMask.from_kv_blocks(*kv_blocks, _BLOCK, mask_mod, (length, length))


def _count_and_indices(selected: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many key blocks are selected for each query block, and all indices with the selected ones first."""
    flags = selected.int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()


def _run_compiled(*arguments: Any, **options: Any) -> Any:
    with compat.patch_recompile_limit(_RECOMPILE_LIMIT):
        return _compiled()(*arguments, **options)


@cache
def _compiled() -> Callable[..., Any]:
    compat.prefer_oldest_graph()  # a recomputed block must run the same graph again
    return torch.compile(flex_attention)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_little_shared_memory(device: torch.device) -> bool:
    properties: Any = torch.cuda.get_device_properties(device)
    return bool(properties.shared_memory_per_block_optin < _SHARED_MEMORY)
