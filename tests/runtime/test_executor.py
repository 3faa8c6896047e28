"""What the executor keeps alive, counted in tensor bytes."""

import gc

import pytest

import fullpipe
from tests.live_bytes import LiveBytes
from tests.oracle import make_batch, tiny, world_size

LENGTH, HIDDEN = 32, 32
BOUNDARY = LENGTH * HIDDEN * 4


def peak(schedule, microbatches, vocabulary=97):
    pp = world_size()
    model = tiny(blocks=2 * pp, vocab_size=vocabulary)
    partition = [1] * 2 * pp if schedule == "zbv" else [2] * pp
    pipe = fullpipe.Pipeline(model, pp=pp, schedule=schedule, microbatches=microbatches, partition=partition)
    pipe.train_step(make_batch(1, LENGTH, padded=False))  # gradients are there before the count begins
    batch = make_batch(microbatches, LENGTH, padded=False)
    gc.disable()  # what only the cycle collector would free counts as kept
    try:
        with LiveBytes() as live:
            pipe.train_step(batch)
    finally:
        gc.enable()
    assert live.now <= 4 + 24 * pp  # Gloo's thread may not yet have dropped the loss and the ranks' notes on the batch
    return live.peak


@pytest.mark.sweep
def test_1f1b_peak_does_not_depend_on_m(ranks):
    few, many = (ranks(2).run(peak, "1f1b", microbatches, 32_000) for microbatches in (4, 64))
    for at_4, at_64 in zip(few, many, strict=True):
        # A micro-batch that waits has a loss value and a table of its documents, which is smaller than its token ids.
        assert abs(at_64 - at_4) / 60 < LENGTH * 8


@pytest.mark.sweep
def test_1f1b_holds_p_minus_r_microbatches_and_gpipe_holds_m(ranks):
    one, two, many = (ranks(4).run(peak, "gpipe", microbatches) for microbatches in (1, 2, 16))
    steady = ranks(4).run(peak, "1f1b", 16)
    for rank in range(4):
        each = (many[rank] - two[rank]) / 14
        assert each > 20 * BOUNDARY
        # Beyond its activations a rank has a few messages under way.
        assert steady[rank] <= one[rank] + (4 - rank - 1) * each + 4 * BOUNDARY


@pytest.mark.parametrize("schedule", ["gpipe", "zb2p", "zbv"])
def test_no_logits_wait(ranks, schedule):
    one, many = (max(ranks(2).run(peak, schedule, microbatches, 32_000)) for microbatches in (1, 8))
    assert many - one < LENGTH * 32_000 * 4
