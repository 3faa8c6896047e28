"""The GPU parity tests under NCCL's rules, and faults that Gloo alone would forgive."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from fullpipe.distributed.transport import Transport
from tests.gpu import test_parity as parity
from tests.ranks import Ranks
from tests.simulated import strict_group
from tests.simulated.strict_group import BrokenRule


@pytest.fixture(scope="module")
def strict_ranks():
    """Ranks of their own, since the rules stay in force."""
    pool = Ranks(0)

    def run(size, function, *args, **kwargs):
        if size != pool.size:
            pool.stop()
            pool.size = size
        return pool.run(strictly, function, *args, **kwargs)

    yield run
    pool.stop()


def strictly(function, *args, **kwargs):
    strict_group.install()
    strict_group.posted.clear()
    function(*args, **kwargs)
    assert not strict_group.pending
    return set(strict_group.posted)


def swapped_tags():
    if dist.get_rank() == 0:
        works = [dist.isend(torch.full((2,), float(tag)), 1, tag=tag) for tag in (1, 2)]
    else:
        buffers = {tag: torch.zeros(2) for tag in (2, 1)}
        works = [dist.irecv(buffer, 0, tag=tag) for tag, buffer in buffers.items()]
    for work in works:
        work.wait()
    assert dist.get_rank() == 0 or buffers[2].tolist() == [1, 1]


def other_size():
    with pytest.raises(BrokenRule, match=r"of 3 torch\.float32"):
        dist.recv(torch.zeros(4), 0) if dist.get_rank() else dist.send(torch.zeros(3), 1)


def other_type():
    with pytest.raises(BrokenRule, match=r"of 3 torch\.int32"):
        dist.recv(torch.zeros(3, dtype=torch.int32), 0) if dist.get_rank() else dist.send(torch.zeros(3), 1)


def both_receive_first():
    peer = 1 - dist.get_rank()
    for work in [dist.irecv(torch.zeros(1), peer), dist.isend(torch.zeros(1), peer)]:
        with pytest.raises(BrokenRule, match=r"(send|recv) of 1 .* meets rank .'s \1"):
            work.wait()


def other_collective():
    with pytest.raises(BrokenRule, match="broadcast of 2"):
        dist.all_reduce(torch.zeros(2)) if dist.get_rank() else dist.broadcast(torch.zeros(2), 0)


def sum_read_early():
    work = dist.all_reduce(total := torch.ones(2), async_op=True)
    assert total.isnan().all()
    work.wait()
    assert total.tolist() == [2, 2]


def send_buffer_reused():
    if dist.get_rank():
        return dist.recv(torch.zeros(2), 0)
    work = dist.isend(buffer := torch.ones(2), 1)
    buffer.zero_()
    with pytest.raises(BrokenRule, match="buffer of a send changed"):
        work.wait()


def transport_reads_before_it_waits():
    join = Transport._finish_receive

    def early(self, spec, piece, handle):
        seen = piece.clone()
        return seen.view_as(join(self, spec, piece, handle))

    with patch.object(Transport, "_finish_receive", early), pytest.raises(AssertionError, match="nan"):
        parity.in_bf16(pp=2)


FAULTS = [swapped_tags, other_size, other_type, both_receive_first, other_collective, sum_read_early]


@pytest.mark.every_case
@pytest.mark.parametrize("fault", [*FAULTS, send_buffer_reused, transport_reads_before_it_waits])
def test_a_planted_fault_is_seen(strict_ranks, fault):
    strict_ranks(2, fault)


@pytest.mark.every_case
@pytest.mark.parametrize(("body", "options"), [case for case in parity.CASES if parity.size(case.values[1]) > 1])
def test_parity(strict_ranks, tmp_path, body, options):
    for posted in strict_ranks(parity.size(options), body, *parity.folder_for(body, tmp_path), **options):
        assert "allreduce" in posted
        assert {"send", "recv"} <= posted or "pp" not in options
