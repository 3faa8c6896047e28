import gc

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import fullpipe
from tests.oracle import assert_matches, make_batch, replica_part, tiny
from tests.planned import Resizable


def placed_like_torch():
    pipe = fullpipe.Pipeline(tiny(blocks=1), tp=2, dp=2, fsdp=True)
    for name, dim in (("q_proj", 0), ("o_proj", 1)):
        ours, layer = dict(pipe.named_parameters())[f"model.layers.0.self_attn.{name}.weight"], nn.Module()
        own = ours.full_tensor().detach().chunk(2, dim)[pipe._mesh.tp_rank].contiguous()
        layer.weight = nn.Parameter(DTensor.from_local(own, pipe._mesh.submesh("tp"), [Shard(dim)]))
        fully_shard(layer, mesh=pipe._mesh.submesh("dp"))
        assert ours.placements == layer.weight.placements and torch.equal(ours.to_local(), layer.weight.to_local())


def test_shards_lie_as_those_of_fully_shard(ranks):
    ranks(4).run(placed_like_torch)


def resharded(model_type, **options):
    ragged = [make_batch(rows, length) for rows, length in [(2, 8), (1, 3), (3, 11)]]
    model = tiny(model_type, tie_word_embeddings=True)
    pipe, _ = assert_matches(model, [make_batch(rows=7), ragged, ragged[:1]], fsdp=True, reshard=True, **options)
    assert pipe.generate([[5, 6]], 3, stop_tokens=[]) == [
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, eos_token_id=None)[0, 2:].tolist()
    ]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "model_type", "options"),
    [
        (3, "gpt2", {"dp": 3, "schedule": "1f1b", "recompute": True}),
        (4, "mixtral", {"dp": 2, "schedule": "zbv", "vocab_parallel": True}),
        (4, "llama", {"dp": 2, "tp": 2, "schedule": "zb1p", "offload_optimizer": True}),
    ],
    ids=str,
)
def test_block_by_block_with_replicas_of_unequal_size(ranks, size, model_type, options):
    ranks(size).run(resharded, model_type, microbatches=4, **options)


def peaks(folder, **options):
    """While loading and in a step, as shares of the whole model's weights."""
    with Resizable() as live:
        pipe = fullpipe.Pipeline(folder, dp=2, fsdp=True, microbatches=2, **options)
        gc.collect()
        loaded, live.peak = live.alive(), 0
        pipe.train_step(replica_part(make_batch(4, 3), pipe))
    whole = 4 * sum(weight.numel() for weight in pipe.parameters())
    return loaded / whole, live.peak / whole


@pytest.mark.sweep
def test_no_weight_or_gradient_is_held_twice(ranks, tmp_path):
    tiny(blocks=12, hidden_size=128, intermediate_size=512).save_pretrained(tmp_path)
    lora, blockwise = (ranks(2).run(peaks, tmp_path, **one)[0] for one in ({"lora_rank": 1}, {"reshard": True}))
    assert lora == pytest.approx((0.5, 1.5), abs=0.1)  # a shard, and the whole
    assert blockwise[1] < 1 + 4.5 / 12  # shards of weights and gradients, and two blocks of each
