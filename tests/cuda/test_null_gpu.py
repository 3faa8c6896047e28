"""The null GPU itself: each planted fault must show, or the other tests here would pass for nothing."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from fullpipe.distributed.transport import Transport
from tests.gpu import test_parity as parity
from tests.null_gpu import NullGpus, counted

WITH_VALUES = NullGpus(values=True)


@triton.jit
def row_sums(rows, sums, width: tl.constexpr):
    row = tl.program_id(0)
    tl.store(sums + row, tl.sum(tl.load(rows + row * width + tl.arange(0, width))))


@pytest.mark.parametrize(
    ("card", "capability", "gib"), [("4090", (8, 9), 23), ("h100", (9, 0), 79), ("b200", (10, 0), 178)]
)
def test_a_card_has_its_own_limits(card, capability, gib):
    def check():
        assert torch.cuda.get_device_capability() == capability
        kept = torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
        with pytest.raises(RuntimeError, match=r"out of memory"):
            kept.new_empty(1 << 30)

    NullGpus(card).run(check)


def test_a_child_process_gets_the_card():
    script = "import ctypes; ctypes.CDLL('libcuda.so.1').cuDeviceGetAttribute(ctypes.byref(n := ctypes.c_int()), 16, 0)"
    environment = os.environ | NullGpus("b200").environment()
    assert subprocess.check_output([sys.executable, "-c", f"{script}; print(n.value)"], env=environment) == b"148\n"


@pytest.mark.parametrize("values", [False, True])
def test_launches_and_each_kind_of_sync_are_counted(values):
    def check():
        ones, sums = torch.ones(4, 8, device="cuda"), torch.empty(4, device="cuda")
        with counted() as counts:
            product = ones @ ones.T + 1
            row_sums[(4,)](ones, sums, 8)
            torch.ones(3).pin_memory().to("cuda", non_blocking=True)
        assert (counts.launches, counts.matmuls, counts.syncs, counts.kernel_loads) == (4, 1, 0, not values)
        reads = [ones.tolist, ones.cpu, ones[0, 0].item, lambda: ones.new_tensor([1.0]), torch.cuda.synchronize]
        reads += [lambda: torch.cuda.current_stream().record_event().synchronize()]
        if values:
            assert (product.unique().item(), sums.tolist()) == (9, [8] * 4)
            reads += [ones.nonzero, lambda: ones[ones > 0]]
        for index, read in enumerate(reads):
            with counted() as counts:
                read()
            assert counts.syncs == 1, index

    NullGpus(values=values).run(check)


def test_torchs_own_checks_and_the_kernels_rules_apply():
    def flash(starts, longest):
        states = torch.ones(8, 2, 64, dtype=torch.bfloat16, device="cuda")
        torch.ops.aten._flash_attention_forward(
            states, states, states, starts, starts, longest, longest, 0, True, False
        )

    def check():
        starts = torch.tensor([0, 3, 8], dtype=torch.int32, device="cuda")
        flash(starts, 5)
        with pytest.raises(RuntimeError, match="int32"):
            flash(starts.long(), 5)
        with pytest.raises(AssertionError, match="too long"):
            flash(starts, 4)
        with pytest.raises(RuntimeError, match="same device"):
            starts * torch.ones(3)
        assert torch.empty(3, device="cuda").isnan().all()

    WITH_VALUES.run(check)


def test_a_traced_function_has_values():
    def check():
        given = torch.tensor([1.0, 2.0], device="cuda", requires_grad=True)
        with counted() as counts:
            torch.compile(lambda tensor: tensor.square().sum(), fullgraph=True)(given).backward()
        assert (counts.compilations, given.grad.tolist()) == (1, [2, 4])

    NullGpus(values=True, traced=True).run(check)


def test_a_replay_is_one_launch_and_recomputes_at_the_same_addresses():
    def check():
        given, total, graph = torch.ones(4, 8, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
        sums = torch.empty_like(total)
        with torch.cuda.graph(graph):
            row_sums[(4,)](given * 2, sums, 8)
            total += sums
        assert total.tolist() == [0] * 4  # a capture runs nothing
        with counted() as counts:
            graph.replay()
        assert (counts.launches, counts.replays, total.tolist()) == (1, 1, [16] * 4)
        del given
        squatter = torch.full((4, 8), 3.0, device="cuda")
        graph.replay()
        assert total.tolist() == [16 + 2 * squatter[0].sum().item()] * 4

    WITH_VALUES.run(check)


def leave_a_stream_unjoined(tensor):
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        tensor.add_(1)


ILLEGAL_IN_A_CAPTURE = {
    "item": lambda tensor: tensor.sum().item(),
    "nonzero": torch.nonzero,
    "device sync": lambda _: torch.cuda.synchronize(),
    "event sync": lambda _: torch.cuda.current_stream().record_event().synchronize(),
    "outside event": lambda _: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
    "unjoined stream": leave_a_stream_unjoined,
}


@pytest.mark.parametrize("fault", ILLEGAL_IN_A_CAPTURE)
def test_a_capture_fails_as_on_a_card(fault):
    def check():
        tensor = torch.ones(4, device="cuda")
        with pytest.raises(RuntimeError, match=r"CUDA error.*captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            ILLEGAL_IN_A_CAPTURE[fault](tensor)

    WITH_VALUES.run(check)


def on_two_ranks(function):
    def run():
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        function(rank, torch.ones(2, device="cuda"))
        torch.cuda.synchronize()

    NullGpus(ranks=2, values=True).run(run)


def test_a_collective_has_no_result_until_it_is_waited_for_and_can_be_captured():
    def check(rank, total):
        work = dist.all_reduce(total, async_op=True)
        assert total.isnan().all()
        work.wait()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            dist.all_reduce(total)
            total += 1
        graph.replay()
        graph.replay()
        assert total.tolist() == [11, 11]

    on_two_ranks(check)


def both_send_first(rank, tensor):
    dist.isend(tensor, 1 - rank)
    dist.recv(tensor.clone(), 1 - rank)


def reuse_a_send_buffer(rank, tensor):
    work = dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)
    tensor.zero_()
    work.wait()


NCCL_FAULTS = {
    "expected a send of 1 elements": lambda rank, ones: dist.recv(ones[:1], 0) if rank else dist.send(ones, 1),
    "2 elements of type 2": lambda rank, ones: dist.recv(ones.int(), 0) if rank else dist.send(ones, 1),
    "a broadcast": lambda rank, ones: dist.all_reduce(ones) if rank else dist.broadcast(ones, 0),
    "both send first": both_send_first,
    "present state": reuse_a_send_buffer,
}


@pytest.mark.parametrize("message", NCCL_FAULTS)
def test_what_nccl_would_answer_with_a_hang_or_wrong_numbers_fails(message):
    with pytest.raises(AssertionError, match=f"Error: (?s:.*){message}"):
        on_two_ranks(NCCL_FAULTS[message])


def test_a_transport_that_reads_before_it_waits_fails_parity():
    finish = Transport._finish_receive

    def read_early(self, spec, piece, handle):
        seen = piece.clone()
        return seen.view_as(finish(self, spec, piece, handle))

    with patch.object(Transport, "_finish_receive", read_early), pytest.raises(AssertionError, match="nan"):
        NullGpus(ranks=2, values=True).run(parity.in_bf16, pp=2)
