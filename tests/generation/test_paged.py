"""What FlashAttention 3 and 4 are given, against their documented meaning. Their own kernels need a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fullpipe.generation.paged import choice
from fullpipe.generation.paged.arguments import AttentionShape


def documented(
    query, keys, values, lengths, page_table, cu_seqlens_q, max_seqlen_q, softmax_scale, window_size, **rest
):
    assert rest["causal"] and lengths.dtype == page_table.dtype == cu_seqlens_q.dtype == torch.int32
    assert max_seqlen_q == cu_seqlens_q.diff().max()
    results, left, cap = [], window_size[0], rest["softcap"]
    for own, table, length in zip(query.split(cu_seqlens_q.diff().tolist()), page_table, lengths, strict=True):
        key, value = (pool[table].flatten(0, 1)[:length, 0] for pool in (keys, values))
        behind = torch.arange(length - len(own), length)[:, None, None] - torch.arange(length)
        is_masked = (behind < 0) | (behind > (length if left in (None, -1) else left))
        scores = cap * torch.tanh(own @ key.T * softmax_scale / cap)
        results.append(scores.masked_fill(is_masked, -torch.inf).softmax(-1) @ value)
    return torch.cat(results)


@pytest.mark.parametrize("name", ["FlashAttention 3", "FlashAttention 4"])
def test_flash_attention_is_given_each_rows_blocks_length_and_window(monkeypatch, name):
    library = SimpleNamespace(
        flash_attn_with_kvcache=lambda *given, cache_seqlens, **rest: documented(*given, cache_seqlens, **rest),
        flash_attn_varlen_func=lambda *given, seqused_k, **rest: (documented(*given, seqused_k, **rest), None),
    )
    for module in ("flash_attn_interface", "flash_attn.cute"):
        monkeypatch.setitem(sys.modules, module, library)
    choice.trial(torch.device("cpu"), name, AttentionShape(2, 1, 8, 8, torch.float32, 0.3, 5.0, False))
