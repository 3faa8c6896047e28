"""Everything in this folder runs with only torch, transformers, safetensors and pytest."""

import pytest
import torch

from tests.gpu.ranks import DEVICE, ON_NULL_GPU, FreshRanks
from tests.null_gpu import NullGpus
from tests.null_gpu.ranks import ForkedRanks


@pytest.fixture(scope="module")
def on_ranks():
    """`on_ranks(n, function, ...)` runs a function on n ranks. One pool lives at a time, to spare the GPUs' memory."""
    if DEVICE not in ("cuda", "cpu"):
        pytest.fail(f"FULLPIPE_TEST_DEVICE={DEVICE} is not a device; use cuda or cpu")
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU; `make test-gpu DEVICE=cpu` runs the same tests on the CPU")
    pool = ForkedRanks(NullGpus(values=True)) if ON_NULL_GPU else FreshRanks(0)

    def run(size, function, *args, **kwargs):
        if size != pool.size:
            pool.stop()
            pool.size = size
        return pool.run(function, *args, **kwargs)

    yield run
    pool.stop()
