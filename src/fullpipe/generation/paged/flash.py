"""Paged attention by FlashAttention 3 or 4, where one is installed. torch's own flash kernel needs blocks of 256."""

from collections.abc import Callable
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fullpipe.generation.paged.arguments import Attend, AttentionShape, PagedBatch
from fullpipe.generation.scheduled_batch import BLOCK_SIZE
from fullpipe.kernel_guard.environment import package_versions
from fullpipe.models.devices import upload


def supports_3(shape: AttentionShape, device: torch.device) -> bool:
    return _suits(shape, device, (9,)) and not shape.has_sinks and "flash-attn-3" in package_versions()


def supports_4(shape: AttentionShape, device: torch.device) -> bool:
    return _suits(shape, device, (9, 10)) and "flash-attn-4" in package_versions()


def plan_3(shape: AttentionShape, batch: PagedBatch) -> Attend:
    kernel = import_module("flash_attn_interface").flash_attn_with_kvcache
    options = _options(shape, batch, "cache_seqlens", unlimited=-1)
    return _on_blocks(lambda query, keys, values, sinks: kernel(query, keys, values, **options))


def plan_4(shape: AttentionShape, batch: PagedBatch) -> Attend:
    kernel = import_module("flash_attn.cute").flash_attn_varlen_func
    options = _options(shape, batch, "seqused_k", unlimited=None)
    options["max_seqlen_k"] = batch.block_tables.shape[1] * BLOCK_SIZE
    return _on_blocks(
        lambda query, keys, values, sinks: kernel(query, keys, values, learnable_sink=sinks, **options)[0]
    )


def _suits(shape: AttentionShape, device: torch.device, generations: tuple[int, ...]) -> bool:
    return (
        shape.dtype in (torch.bfloat16, torch.float16)
        and shape.head_dim == shape.value_dim <= 256
        and shape.head_dim % 8 == 0
        and not torch.version.hip
        and torch.cuda.get_device_capability(device)[0] in generations
    )


def _options(shape: AttentionShape, batch: PagedBatch, key_lengths: str, unlimited: int | None) -> dict[str, Any]:
    """Returns the arguments that both versions take, with the rows' numbers of keys under the name `key_lengths`."""
    device, longest = batch.positions.device, max(batch.lengths)
    if longest == 1:
        starts = torch.arange(len(batch.lengths) + 1, dtype=torch.int32, device=device)
    else:
        starts = upload(list(accumulate(batch.lengths, initial=0)), device).int()
    return {
        key_lengths: batch.positions[starts[1:] - 1].int() + 1,
        "page_table": batch.block_tables,
        "cu_seqlens_q": starts,
        "max_seqlen_q": longest,
        "softmax_scale": shape.scale,
        "causal": True,
        "window_size": (batch.window - 1, 0) if batch.window else (unlimited, unlimited),
        "softcap": shape.softcap or 0.0,
        "num_splits": 0,  # chosen from the shapes
    }


def _on_blocks(kernel: Callable[..., Tensor]) -> Attend:
    def attend(query: Tensor, key_pool: Tensor, value_pool: Tensor, sinks: Tensor | None) -> Tensor:
        keys, values = (pool.view(-1, BLOCK_SIZE, *pool.shape[1:]) for pool in (key_pool, value_pool))
        return kernel(query.contiguous(), keys, values, None if sinks is None else sinks.detach())

    return attend
