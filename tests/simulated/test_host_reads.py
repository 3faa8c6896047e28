"""Between a step's first op and its last, the host reads no value from the device, and so never waits for it."""

import pytest
import torch

import fullpipe
from tests.oracle import make_batch, make_packed_batch, replica_part, tiny
from tests.simulated.fake_device import CUDA, NUMBERED_CPU, fake_device


def reads_in_steps(device, model=None, **options):
    """The first step is left out, since it may set things up."""
    model = model or tiny(blocks=2, tie_word_embeddings=True)
    batches = [make_batch(4), make_batch(4, seed=1), make_packed_batch()[0], make_batch(4, padded=False)]
    with fake_device(device) as log:
        pipe = fullpipe.Pipeline(model, microbatches=2, schedule="zb1p", **options)
        pipe.train_step(replica_part(batches[0], pipe))
        log.reads.clear()
        log.uploads.clear()
        for batch in batches[1:]:
            pipe.train_step(replica_part(batch, pipe))
    return sorted(set(log.reads + log.uploads))


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"recompute": True}], ids=str)
def test_one_rank_reads_nothing(options):
    assert reads_in_steps(CUDA, **options) == []


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [{"pp": 2}, {"tp": 2}, {"dp": 2}, {"dp": 2, "fsdp": True}, {"dp": 2, "fsdp": True, "reshard": True}],
    ids=str,
)
def test_two_ranks_read_nothing(ranks, options):
    assert ranks(2).run(reads_in_steps, NUMBERED_CPU, **options) == [[], []]


FAULTS = {
    "_local_scalar_dense": lambda tensor: bool(tensor.sum() > 0),
    "tolist": lambda tensor: tensor.tolist(),
    "a copy to the host": lambda tensor: tensor.cpu(),
    "aten.index.": lambda tensor: tensor[tensor > 0],
    "nonzero": lambda tensor: torch.arange(3, device=tensor.device).nonzero(),
    "new_tensor": lambda tensor: tensor.new_tensor([1.0]),
}


@pytest.mark.parametrize("device", [CUDA, NUMBERED_CPU], ids=str)
def test_planted_reads_are_counted_with_their_place(device):
    def in_backward(grad):
        grad.sum().item()

    def plant(module, args, output):
        if output.device == device:
            for fault in FAULTS.values():
                fault(output)
            torch.arange(3).sum().item()  # the host's own
            output.register_hook(in_backward)

    model = tiny(blocks=1)
    model.model.layers[0].register_forward_hook(plant)
    reads = [read for read in reads_in_steps(device, model) if __file__ in read]
    assert len(reads) == len(FAULTS) + 1
    assert all(any(name in read for read in reads) for name in (*FAULTS, "in_backward"))
