"""Run a plan on real ranks."""

import gc
from functools import partial
from itertools import repeat
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fullpipe import Pipeline
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.features.offload import optimizer as host_masters
from fullpipe.models.precision import DTYPES
from fullpipe.training.optimizer import make_optimizer
from fullpipe.training.options import TrainOptions
from fullpipe.training.state import TrainState
from tests.live_bytes import LiveBytes, storages

METHODS = ("ep", "sequence_parallel", "vocab_parallel", "slices", "quantize", "offload", "offload_optimizer", "reshard")


def trainer(plan):
    """A function that takes one whole training step."""
    return _start(plan)[0]


def _start(plan):
    job = plan.job
    pipe = Pipeline(
        job.model,
        *(plan.pp, plan.tp, plan.dp, plan.fsdp, plan.schedule),
        partition=plan.partition,
        recompute=plan.recompute,
        dtype=DTYPES[job.dtype],
        lora_rank=job.lora_rank,
        microbatch_shape=(plan.microbatch_size, job.seq_len),
        optimizer=job.optimizer,
        **{name: getattr(plan, name) for name in METHODS},
    )
    options = TrainOptions(job.model, "", Path(), lr=1e-5, optimizer=job.optimizer)
    optimizer = make_optimizer(pipe.named_parameters(), options, TrainState(1, 2))[0]
    shape, generator = (job.batch_size // plan.dp, job.seq_len), torch.Generator().manual_seed(pipe.dp_rank)
    ids = torch.randint(pipe.config.vocab_size, shape, generator=generator)

    return (
        partial(next, pipe.fit(repeat({"input_ids": ids, "labels": ids}), optimizer, max_grad_norm=1e3)),
        pipe,
        optimizer,
    )


def _unseen(function, *args):
    with _disable_current_modes():
        return function(*args)


class Resizable(LiveBytes):
    def __torch_dispatch__(self, *args, **kwargs):
        self.now = self.alive()
        return super().__torch_dispatch__(*args, **kwargs)


def peak_bytes(plan):
    """The most that this rank's tensors take on the device side in a second step, when the optimizer has its state."""

    def to_host(tensors):
        for storage in storages([local_tensor(tensor) for tensor in tensors if torch.is_tensor(tensor)]):
            live.leave_out(storage)
        return tensors

    with (Resizable if plan.fsdp or plan.sequence_parallel else LiveBytes)() as live:
        step, pipe, optimizer = _start(plan)
        step()
        gc.collect()
        to_host(pipe._engine.offloader.pool.free)
        if plan.offload_optimizer:
            to_host([one for weight, state in optimizer.state.items() for one in (weight, *state.values())])
        live.peak = 0
        with mock.patch.object(host_masters, "on_host", partial(_unseen, host_masters.cpu_copy)):
            step()
    return live.peak
