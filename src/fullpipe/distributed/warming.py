"""Warm-up collectives that make NCCL allocate its buffers before torch's allocator has taken the GPU's memory.

NCCL connects an algorithm when a collective first picks it, and picks by the operation and the size. Sizes follow the
batch, so each operation runs at all of them, a factor of four apart. Above the largest, bandwidth alone decides.
"""

import torch
import torch.distributed as dist

MAX_BYTES = 256 << 20


def warmup_sizes(device: torch.device) -> list[int]:
    """Returns the numbers of float32 elements to warm up with, largest first. Gloo needs only one tiny message."""
    return [MAX_BYTES // 4 >> shift for shift in range(0, 20, 2)] if device.type == "cuda" else [1]


def warm_up_collectives(group: dist.ProcessGroup, device: torch.device) -> None:
    ranks = group.size()
    for size in warmup_sizes(device):
        shard = torch.zeros(-(-size // ranks), dtype=torch.float32, device=device)
        full = shard.repeat(ranks)
        dist.all_reduce(full, group=group)
        dist.all_reduce(full, dist.ReduceOp.MAX, group)  # NVLink's switches can only add floats
        dist.broadcast(full, group=group, group_src=0)
        dist.all_gather(list(full.chunk(ranks)), shard, group)
        dist.reduce_scatter(shard, list(full.chunk(ranks)), group=group)


def warm_up_all_to_all(group: dist.ProcessGroup, device: torch.device) -> None:
    """Runs all-to-all on the group at every warm-up size, which connects every pair of ranks."""
    for size in warmup_sizes(device):
        zeros = torch.zeros(-(-size // group.size()) * group.size(), dtype=torch.float32, device=device)
        dist.all_to_all_single(torch.empty_like(zeros), zeros, group=group)


def warm_up_autograd_thread(device: torch.device) -> None:
    """Launches a kernel on autograd's thread, which gives that thread its CUDA context.

    A stage's backward may begin with a matmul, and cuBLAS warns if it is the thread's first call.
    """
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device=device, requires_grad=True).exp().backward()
