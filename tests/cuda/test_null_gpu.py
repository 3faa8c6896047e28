"""The null GPU itself."""

import pytest
import torch

import fullpipe
from tests.gpu import test_parity as parity
from tests.null_gpu import NullGpus, counted
from tests.null_gpu.models import llama_8b, rows, weightless


@pytest.mark.parametrize("card", ["4090", "h100", "b200"])
def test_a_model_of_real_size_is_counted(card):
    def step():
        weightless()
        pipe = fullpipe.Pipeline(llama_8b(1), microbatches=1, dtype=torch.bfloat16, compile=False)
        pipe.train_step(rows(1, 512))
        with counted() as counts:
            pipe.train_step(rows(1, 512))
        return counts

    (counts,) = NullGpus(card).run(step)
    print(counts)
    assert counts.launches > counts.matmuls > 20


def test_two_ranks_with_values():
    NullGpus(ranks=2, values=True).run(parity.in_bf16, pp=2, schedule="zbv")
