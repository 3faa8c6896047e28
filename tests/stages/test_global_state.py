"""Steps share torch's generator and its cuDNN switch with the caller, and with steps on other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import fullpipe
from fullpipe.stages.global_state import borrow_global_state, seed_dropout

CPU = torch.device("cpu")


@contextmanager
def on_another_thread():
    """Starts a step on another thread, and yields a function that ends it."""
    step = borrow_global_state(CPU, needs_seeds=False)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(step.__enter__).result()
        yield lambda: thread.submit(step.__exit__, None, None, None).result()


def test_two_pipelines_with_dropout_are_refused_at_the_same_time_and_work_afterwards():
    barrier, lockstep = threading.Barrier(2, timeout=30), threading.Event()

    def meet(*_):
        if lockstep.is_set():
            barrier.wait()

    def gradients(pipe):
        for weight in pipe.parameters():
            weight.grad = None
        pipe.train_step((torch.ones(2, 8), torch.zeros(2, 8)))
        return [weight.grad.clone() for weight in pipe.parameters()]

    pipes = []
    for _ in range(2):
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8))
        model[0].register_forward_hook(meet)
        pipes.append(fullpipe.Pipeline(model, loss_fn=nn.functional.mse_loss, microbatches=1, recompute=True))
        gradients(pipes[-1])
    lockstep.set()
    with ThreadPoolExecutor(2) as threads:
        for future in [threads.submit(gradients, pipe) for pipe in pipes]:
            with pytest.raises(fullpipe.FullpipeError, match="two threads ran pipelines on cpu at once"):
                future.result()
    lockstep.clear()
    assert all(grad.isfinite().all() for pipe in pipes for grad in gradients(pipe))


def test_the_last_step_to_end_restores_the_callers_state():
    before = torch.get_rng_state()
    with on_another_thread() as end_other_step, borrow_global_state(CPU):
        seed_dropout(CPU, 1, 0)
        end_other_step()
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled() and torch.get_rng_state().equal(before)


def test_a_step_within_a_step_is_seeded_and_leaves_the_outer_ones_numbers_alone():
    with borrow_global_state(CPU):
        seed_dropout(CPU, 1, 0)
        expected = torch.rand(4)
        seed_dropout(CPU, 1, 0)
        with borrow_global_state(CPU):
            torch.rand(3)
            seed_dropout(CPU, 1, 0)
            assert torch.rand(4).equal(expected)
        assert torch.rand(4).equal(expected)
