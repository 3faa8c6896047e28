"""Sends known values over each link of a layout, and times them.

The tiny copy's messages are a few kilobytes. NCCL moves large ones with other algorithms and protocols, and a faulty
peer-to-peer path can corrupt them without an error.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.transport import Transport, warm_up_links
from fullpipe.launch import watchdog
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.schedule.instructions import Message


class LinkResult(NamedTuple):
    """What one rank saw of one exchange."""

    operation: str  # "pp send", "tp all-reduce"
    ranks: tuple[int, ...]
    intact: bool
    seconds: float


def try_links(mesh: Mesh, links: Sequence[tuple[int, int]], size: int) -> list[LinkResult]:
    """Exchanges `size` bytes over the pipeline's `links` and in each tp, dp and ep group. Collective."""
    with watchdog.enforce_timeout("trying the links"):
        warm_up_links(mesh, links)
        results = [_try_pipeline_link(mesh, link, size // 4) for link in links if mesh.pp_rank in link]
        for axis in (name for name in ("tp", "dp", "ep") if getattr(mesh, name) > 1):
            results += _try_group(axis, mesh.submesh(axis).get_group(), size // 4, mesh.comm_device)
    return [result for of_rank in mesh.all_gather_object(results) for result in of_rank]


def _try_pipeline_link(mesh: Mesh, link: tuple[int, int], elements: int) -> LinkResult:
    """Sends a message each way in turn, as a step does. The time is that of one way."""
    transport, specs = Transport(mesh), [TensorSpec((elements,), torch.float32)]
    sent = _pattern(elements, mesh.device, mesh.pp_rank)

    def exchange() -> Tensor:
        for source, target in (link, link[::-1]):
            message = Message(False, 0, 0, source, target)
            if mesh.pp_rank == source:
                transport.send(message, [sent], specs)
                transport.free_send(message)
            else:
                transport.receive(message, specs)
                (received,) = transport.await_receive(message)
        assert received is not None
        return received

    intact, seconds = _verify_and_time(exchange, _pattern(elements, mesh.device, sum(link) - mesh.pp_rank))
    return LinkResult("pp send", tuple(map(mesh.global_rank_of, link)), intact, seconds / 2)


def _try_group(axis: str, group: dist.ProcessGroup, elements: int, device: torch.device) -> Iterator[LinkResult]:
    size, rank = group.size(), group.rank()
    pattern = partial(_pattern, elements // size * size, device)
    base, sent = pattern(0), pattern(rank)
    total = size * base + sum(range(size))
    of_peers = torch.cat([base.chunk(size)[rank] + peer for peer in range(size)])

    def all_reduce() -> Tensor:
        dist.all_reduce(summed := sent.clone(), group=group)
        return summed

    def all_gather() -> Tensor:
        dist.all_gather(list((whole := torch.empty_like(sent)).chunk(size)), base.chunk(size)[rank], group)
        return whole

    def reduce_scatter() -> Tensor:
        dist.reduce_scatter(shard := sent.new_empty(len(sent) // size), list(sent.chunk(size)), group=group)
        return shard

    def all_to_all() -> Tensor:
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    dense = {
        "all-reduce": (all_reduce, total),
        "all-gather": (all_gather, base),
        "reduce-scatter": (reduce_scatter, total.chunk(size)[rank]),
    }
    ranks = tuple(dist.get_process_group_ranks(group))
    for name, (exchange, expected) in ({"all-to-all": (all_to_all, of_peers)} if axis == "ep" else dense).items():
        yield LinkResult(f"{axis} {name}", ranks, *_verify_and_time(exchange, expected))


def _pattern(elements: int, device: torch.device, offset: int) -> Tensor:
    """Returns small whole numbers, whose sums are exact. Their period is a prime, so a misplaced chunk shows."""
    return (torch.arange(elements, device=device) % 1021 + offset).float()


def _verify_and_time(exchange: Callable[[], Tensor], expected: Tensor) -> tuple[bool, float]:
    """Runs the exchange twice. The first time lines the ranks up, and the second is timed."""
    intact = torch.equal(exchange(), expected)
    start = time.perf_counter()
    received = exchange()
    if received.is_cuda:
        torch.cuda.synchronize(received.device)
    seconds = time.perf_counter() - start
    return intact and torch.equal(received, expected), seconds
