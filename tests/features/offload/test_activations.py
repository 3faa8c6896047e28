import warnings
from unittest import mock

import pytest
import torch

import fullpipe
from fullpipe.errors import FullpipeError
from fullpipe.features.offload import activations as offload
from fullpipe.runtime.executor import Executor
from tests.host_pool import use_late_pool
from tests.live_bytes import LiveBytes
from tests.oracle import gather, make_batch, tiny, world_size


def gradients(pipe, batch):
    return pipe.train_step(batch), {name: weight.grad for name, weight in pipe.named_parameters()}


def bit_equal(model_type, **options):
    plain, moving = (
        fullpipe.Pipeline(tiny(model_type, 4, attention_dropout=0.1), world_size(), offload=on, **options)
        for on in (False, True)
    )
    pool = use_late_pool(moving)
    for rows in (8, 5):
        torch.testing.assert_close(*(gradients(pipe, make_batch(rows)) for pipe in (moving, plain)), rtol=0, atol=0)
    assert len(pool.free_pages) == len(pool.pages) and not pool.queue
    return pool.moved


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"schedule": "1f1b", "dtype": torch.bfloat16}),
        ("llama", {"schedule": "zbv", "recompute": True}),
        ("mixtral", {"schedule": "gpipe", "balance_loss": 0.1}),
        ("llama", {"schedule": "1f1b", "slices": 2, "vocab_parallel": True, "lora_rank": 2}),
    ],
    ids=str,
)
def test_gradients_are_bit_equal(ranks, model_type, options):
    assert ranks(4).run(bit_equal, model_type, **options)[0] > 0


def test_a_backward_that_did_not_wait_would_be_seen():
    pipe = fullpipe.Pipeline(tiny(blocks=1), schedule="gpipe", offload=True)
    use_late_pool(pipe)
    with (
        mock.patch.object(offload.OffloadedActivations, "close"),
        pytest.raises((AssertionError, IndexError, RuntimeError)),
    ):
        assert all(grad.isfinite().all() for grad in gradients(pipe, make_batch())[1].values())


def most_held(offloading, **options):
    """Bytes on the device side at the end of an op, beyond those after the step, and beyond the op's messages."""
    pipe = fullpipe.Pipeline(
        tiny(blocks=8), 4, schedule="1f1b", partition=[2] * 4, offload=offloading, microbatches=8, **options
    )
    use_late_pool(pipe)
    batch, compute, levels = make_batch(8, 64, padded=False), Executor._compute, []
    pipe.train_step(batch)  # the gradients and the host's pages now exist

    def noting(*args):
        compute(*args)
        levels.append(live.now)

    with LiveBytes() as live, mock.patch.object(Executor, "_compute", noting):
        pipe.train_step(batch)
    return max(levels)


def share_held(**options):
    return most_held(True, **options) / most_held(False, **options)


@pytest.mark.sweep
def test_the_first_of_four_ranks_holds_two_micro_batches_and_not_four(ranks):
    # Messages under way are the same in both, and lift the share a little above a half.
    assert ranks(4).run(share_held)[0] == pytest.approx(0.5, abs=0.02)


def test_the_inputs_of_recomputed_blocks_travel_too():
    pipe = fullpipe.Pipeline(tiny(blocks=4), schedule="gpipe", offload=True, recompute=True)
    held, run = [], offload.OffloadedActivations.finish_offload

    def noting(activations):
        run(activations)
        held.extend(storage.nbytes for storage in activations._storages.values() if storage.original() is None)

    with mock.patch.object(offload.OffloadedActivations, "finish_offload", noting):
        pipe.train_step(make_batch(8, 16, padded=False))
    assert held and held.count(16 * 32 * 4) % 4 == 0 < held.count(16 * 32 * 4)


def test_a_saved_tensor_that_is_changed_in_place_is_refused():
    model = tiny(blocks=1)
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output.exp().mul_(2))
    with pytest.raises(FullpipeError, match="changed in place"):
        fullpipe.Pipeline(model, schedule="gpipe", offload=True).train_step(make_batch())


def test_offload_that_moves_nothing_says_so():
    with pytest.warns(UserWarning, match="offload moves nothing"):
        fullpipe.Pipeline(tiny(blocks=1), schedule="1f1b", offload=True)


def called_off():
    """Clipping makes post-validation call off steps whose first activations are already on the host."""
    found = []
    for on in (False, True):
        with warnings.catch_warnings(action="error"):
            pipe = fullpipe.Pipeline(tiny(blocks=4), 4, schedule="1f1b", offload=on)
        pool, optimizer = use_late_pool(pipe), torch.optim.SGD(pipe.parameters(), lr=0.1)
        found.append([record.loss for record in pipe.fit([make_batch()] * 3, optimizer, 0.01, post_validation=True)])
    assert found[0] == found[1] and len(pool.free_pages) == len(pool.pages) and any(gather(pool.moved))


@pytest.mark.sweep
def test_a_step_that_is_called_off_gives_its_pages_back(ranks):
    ranks(4).run(called_off)
