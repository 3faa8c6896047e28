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


def trainer(plan):
    """A function that takes tensor whole training step."""
    return _start(plan)[0]


def _start(plan):
    job = plan.job
    settings = plan.config.override(dtype=DTYPES[job.dtype], memory_limit=None, chunks=None).flat()
    pipe = Pipeline(job.model, **settings | {"microbatch_shape": (plan.microbatch_size, job.seq_len)})
    options = TrainOptions(job.model, "", Path(), lr=1e-5, optimizer=job.config.training.optimizer)
    optimizer = make_optimizer(pipe.named_parameters(), options, TrainState(1, 2))[0]
    shape, generator = (job.batch_size // plan.parallel.dp, job.seq_len), torch.Generator().manual_seed(pipe.dp_rank)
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

    with (Resizable if plan.parallel.fsdp or plan.parallel.sequence_parallel else LiveBytes)() as live:
        step, pipe, optimizer = _start(plan)
        step()
        gc.collect()
        to_host(pipe._engine.hooks.offloader.pool.free_pages)
        if plan.config.memory.offload_optimizer:
            to_host([tensor for weight, state in optimizer.state.items() for tensor in (weight, *state.values())])
        live.peak = 0
        with mock.patch.object(host_masters, "cpu_copy", partial(_unseen, host_masters.cpu_copy)):
            step()
    return live.peak
