"""What the watchdog reads of a rank: under which timeout it works, and whether it waits for a peer."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fullpipe import Pipeline
from fullpipe.distributed.buckets import start_grad_all_reduce
from fullpipe.launch import watchdog

BATCH = (torch.ones(2, 4), torch.ones(2, 4))


def build(timeout, pp=1, dp=1, loss_fn=nn.functional.mse_loss):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return Pipeline(model, pp, dp=dp, schedule="1f1b", microbatches=2, loss_fn=loss_fn, timeout=timeout)


def limit():
    return watchdog.HeartbeatSampler().sample().limit


@pytest.mark.parametrize(
    "call",
    [
        lambda pipe: pipe.train_step(BATCH),
        lambda pipe: pipe.eval_step(BATCH),
        lambda pipe: list(pipe.fit([BATCH], torch.optim.SGD(pipe.parameters()))),
    ],
)
def test_each_pipeline_steps_under_its_own_timeout(call):
    limits = []

    def loss_fn(outputs, targets):
        limits.append(limit())
        return nn.functional.mse_loss(outputs, targets)

    pipes = {timeout: build(timeout, loss_fn=loss_fn) for timeout in (5, 70)}
    for pipe in pipes.values():
        call(pipe)  # which ends its start-up
    for timeout in (5, 70, 5):
        limits.clear()
        call(pipes[timeout])
        assert set(limits) == {timeout}


def test_a_start_up_has_the_default_timeout_and_the_pipeline_before_keeps_its_own():
    first = build(5)
    first.train_step(BATCH)
    build(70)
    assert limit() == watchdog.DEFAULT_TIMEOUT
    first.clip_grad_norm_(1.0)
    assert limit() == 5


def backend_timeouts():
    """The latest limit that any group is given, after each of three pipelines."""
    latest = []
    with mock.patch.object(dist.ProcessGroup, "set_timeout") as set_timeout:
        for timeout in (2000, 9000, 2000):
            build(timeout, pp=2)
            latest.append(set_timeout.call_args.args[0].total_seconds())
    return latest


def test_a_later_pipeline_does_not_shorten_the_backends_timeout(ranks):
    for latest in ranks(2).run(backend_timeouts):
        assert latest[0] > 2000 and min(latest[1:]) > 9000


def seen_waiting(call):
    """Whether the watch thread takes the rank to wait for a peer, while `call` waits for a handle."""
    seen = []

    def look():
        watch = threading.Thread(target=lambda: seen.append(watchdog.HeartbeatSampler().sample().waiting))
        watch.start()
        watch.join()

    with mock.patch.object(watchdog.ACTIVITY, "thread", threading.get_ident()):
        call(SimpleNamespace(wait=look))
    return seen == [True]


def test_a_rank_waits_where_it_says_so():
    assert seen_waiting(watchdog.wait)
    assert not seen_waiting(lambda handle: handle.wait())


def test_a_sum_of_gradients_says_that_it_waits():
    def add_up(handle):
        with mock.patch.object(dist, "all_reduce", return_value=handle):
            start_grad_all_reduce([torch.ones(2)], None)[0].wait()

    assert seen_waiting(add_up)
