"""Asynchronous all-reduce of gradients in buckets, as in DDP."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.costs.cost_model import BUCKET_BYTES
from fullpipe.launch import watchdog


class AllReduceHandle(NamedTuple):
    """A pending all-reduce, which is waited for under the watchdog."""

    work: Any

    def wait(self) -> None:
        watchdog.wait(self.work)


def start_grad_all_reduce(weights: Sequence[Tensor], group: dist.ProcessGroup) -> list[AllReduceHandle]:
    """Starts summing the weights' gradients over `group`. `.grad` holds the sum once all handles are waited for."""
    handles = []
    for bucket in _buckets(weights):
        grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in bucket]
        flat = grads[0].flatten() if len(grads) == 1 else torch.cat([grad.flatten() for grad in grads])
        for weight, grad in zip(bucket, flat.split([grad.numel() for grad in grads]), strict=True):
            weight.grad = grad.view(weight.shape)
        handles.append(AllReduceHandle(dist.all_reduce(flat, group=group, async_op=True)))
    return handles


def _buckets(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields runs of weights of one dtype, each of at most `BUCKET_BYTES` unless it is a single weight."""
    for dtype in dict.fromkeys(weight.dtype for weight in weights):
        bucket: list[Tensor] = []
        size = 0
        for weight in (weight for weight in weights if weight.dtype == dtype):
            if bucket and size + weight.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(weight)
            size += weight.nbytes
        yield bucket
