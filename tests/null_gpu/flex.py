"""FlexAttention as its compiled kernel computes it. Eager mode reads all keys, and not only the mask's blocks."""

import math

import torch
from torch.nn.attention.flex_attention import AuxOutput


def dense(query, key, value, score_mod, block_mask, scale, enable_gqa, kernel_options, return_aux):
    """Takes one sequence. It skips the blocks that the mask does not list, and does not mask those listed as full."""
    key, value = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    queries, keys = (torch.arange(each.shape[2], device=each.device) for each in (query, key))
    query_block, key_block = block_mask.BLOCK_SIZE

    def is_listed(counts, indices):
        places = torch.arange(indices.shape[-1], device=indices.device)
        listed = (indices[0, 0, :, :, None] == places) & (places < counts[0, 0, :, None])[:, :, None]
        return listed.any(1)[queries[:, None] // query_block, keys // key_block]

    indices = 0, 0, queries[:, None], keys
    seen = is_listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(*indices)
    seen = seen | is_listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    # With -inf, a query that sees no key would give NaN gradients.
    scores = score_mod(query.float() @ key.mT * scale, *indices).masked_fill(~seen, -1e30)
    lse = scores.logsumexp(-1).masked_fill(~seen.any(-1), -math.inf)
    return (scores.softmax(-1) * seen @ value).to(query.dtype), AuxOutput(lse=lse)


def paged(query, key, value, score_mod, block_mask, scale, kernel_options, return_aux):
    """Takes one block of queries for each entry of the batch, all on the same keys. It reads no value on the host."""
    (entries, heads, length, _), (query_block, key_block) = query.shape, block_mask.BLOCK_SIZE
    assert length <= query_block and len(key) == 1 and key.shape[1] == heads and block_mask.full_kv_indices is None
    assert block_mask.kv_indices.dtype == block_mask.kv_num_blocks.dtype == torch.int32
    device, blocks = query.device, block_mask.kv_indices[:, 0, 0].long()
    slots = (blocks[..., None] * key_block + torch.arange(key_block, device=device)).flatten(1)
    is_listed = torch.arange(slots.shape[1], device=device) < block_mask.kv_num_blocks[:, 0] * key_block
    keys, values = (
        pool[0][:, slots].transpose(0, 1).float().masked_fill(~is_listed[:, None, :, None], 0) for pool in (key, value)
    )
    entry, head, row = (torch.arange(size, device=device) for size in (entries, heads, length))
    indices = entry[:, None, None, None], head[:, None, None], row[:, None], slots[:, None, None]
    scores = query.float() @ keys.mT * scale
    scores = score_mod(scores, *indices) if score_mod else scores
    scores = scores.masked_fill(~(block_mask.mask_mod(*indices) & is_listed[:, None, None]), -math.inf)
    weights = scores.softmax(-1).masked_fill(scores == -math.inf, 0)
    return (weights @ values).to(query.dtype), AuxOutput(lse=scores.logsumexp(-1))
