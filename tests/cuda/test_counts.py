"""The benchmark's counter of bytes, on kernels whose traffic is known."""

import torch

from benchmarks.counts.traffic import Traffic
from tests.null_gpu import NullGpus

SIZE = 1 << 20


def count_each_kind():
    import triton
    import triton.language as tl

    @triton.jit
    def add_in_place(target, source):
        offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        address = target + offsets
        tl.store(address, tl.load(address) + tl.load(source + offsets))

    @torch.library.custom_op("tests::two_passes", mutates_args=())
    def two_passes(input: torch.Tensor) -> torch.Tensor:
        return input.sin().cos()

    left, right = torch.empty(2, SIZE, device="cuda").unbind()
    square, fused = left.view(1024, 1024), torch.compile(lambda a, b: (a + b).sin())
    actions = {
        "eager": lambda: (left + right).sin(),
        "inductor": lambda: fused(left, right),
        "triton": lambda: add_in_place[(SIZE // 1024,)](left, right),
        "custom op": lambda: two_passes(left),
        "matmul": lambda: square @ square,
    }
    passes = {}
    for name, action in [*actions.items()] * 2:  # the first round compiles
        with Traffic() as traffic:
            action()
        passes[name] = traffic.bytes / left.nbytes
    return passes


def test_each_kind_of_kernel_is_charged_its_reads_and_writes():
    assert NullGpus().run(count_each_kind) == [{"eager": 5, "inductor": 3, "triton": 3, "custom op": 4, "matmul": 0}]
