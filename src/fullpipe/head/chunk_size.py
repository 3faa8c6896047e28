"""How many rows go through the head and its fused cross entropy at a time. This module imports no torch.

The size depends on neither the batch nor the free memory, so a plan can predict it and a resumed run sums alike.
"""

# A chunk's logits may take so many bytes on a GPU of up to that much memory. Each bound lies between the sizes of
# cards, so that a datasheet and a driver, which disagree by a few percent, give the same chunks.
_BUDGETS = ((18e9, 192 << 20), (36e9, 384 << 20), (60e9, 768 << 20), (float("inf"), 1536 << 20))
# Each chunk reads and writes a trained head's whole fp32 gradient, which takes as long as the matmuls of 300 rows.
# Of a frozen head it only reads the weight again.
_MAX_ROWS, _MAX_ROWS_IF_FROZEN = 4096, 1024
_TILE = 128  # rows of a matmul's tile


def logits_budget(gpu_memory: float) -> int:
    """Returns the most bytes that one chunk's logits may take on a rank with this much memory."""
    return next(budget for bound, budget in _BUDGETS if gpu_memory <= bound)


def max_chunk_rows(budget: int, row_bytes: int, trains_head: bool) -> int:
    """Returns the most rows of a chunk, given the bytes that each row's logits and their temporaries take."""
    fitting = max(1, budget // row_bytes // _TILE) * _TILE
    return min(fitting, _MAX_ROWS if trains_head else _MAX_ROWS_IF_FROZEN)
