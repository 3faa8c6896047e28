"""The null GPU finishes each kernel at once, so only torch's stream sanitizer sees a wait that is missing."""

import pytest
import torch

import fullpipe
from fullpipe.features.offload import activations
from tests.null_gpu import NullGpus
from tests.oracle import make_batch, tiny


def sanitized_steps(**options):
    from torch.cuda import _sanitizer  # the import alone makes each allocation in the process record a traceback

    model = tiny(blocks=2, head_dim=128)
    pipe = fullpipe.Pipeline(model, microbatches=4, schedule="gpipe", dtype=torch.bfloat16, compile=False, **options)
    optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
    _sanitizer.enable_cuda_sanitizer()
    for _ in range(2):
        pipe.train_step(make_batch(4, 16))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "options",
    [
        {"offload": True},
        {"offload_optimizer": True},
        {"pp": 2, "offload": True},
        {"dp": 2, "fsdp": True, "reshard": True},
    ],
    ids=str,
)
def test_no_streams_race(options):
    NullGpus(ranks=options.get("pp", 1) * options.get("dp", 1)).run(sanitized_steps, **options)


def test_a_planted_race_is_found(monkeypatch):
    monkeypatch.setattr(activations.OffloadedActivations, "_wait", lambda self: None)
    with pytest.raises(AssertionError, match="CUDASanitizerErrors"):
        NullGpus().run(sanitized_steps, offload=True)
