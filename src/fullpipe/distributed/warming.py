"""Make NCCL allocate its buffers now, before torch's allocator has taken the card.

NCCL connects an algorithm when a collective first picks it, and picks by the operation and the size. Sizes follow the
batch, so each operation runs at all of them, a factor of four apart. Above the largest, bandwidth alone decides.
"""

import torch
import torch.distributed as dist

MAX_BYTES = 256 << 20  # bytes


def warmup_sizes(device: torch.device) -> list[int]:
    """Counts of float32 numbers, largest first. Gloo has nothing to allocate, and needs only first contact."""
    return [MAX_BYTES // 4 >> shift for shift in range(0, 20, 2)] if device.type == "cuda" else [1]


def warm_up_collectives(group: dist.ProcessGroup, device: torch.device) -> None:
    ranks = group.size()
    for size in warmup_sizes(device):
        part = torch.zeros(-(-size // ranks), dtype=torch.float32, device=device)
        whole = part.repeat(ranks)
        dist.all_reduce(whole, group=group)
        dist.all_reduce(whole, dist.ReduceOp.MAX, group)  # NVLink's switches can only add floats
        dist.broadcast(whole, group=group, group_src=0)
        dist.all_gather(list(whole.chunk(ranks)), part, group)
        dist.reduce_scatter(part, list(whole.chunk(ranks)), group=group)


def warm_up_all_to_all(group: dist.ProcessGroup, device: torch.device) -> None:
    """It connects every pair of ranks."""
    for size in warmup_sizes(device):
        given = torch.zeros(-(-size // group.size()) * group.size(), dtype=torch.float32, device=device)
        dist.all_to_all_single(torch.empty_like(given), given, group=group)


def warm_up_autograd_thread(device: torch.device) -> None:
    """Launch a kernel on autograd's thread, which gives that thread its CUDA context.

    A stage's backward may begin with a matmul, and cuBLAS warns if it is the thread's first call.
    """
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device=device, requires_grad=True).exp().backward()
