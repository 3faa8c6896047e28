"""Models that cannot be cut are refused with the reason, and their near misses train exactly."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

import fullpipe
from fullpipe.models.meta_model import MetaModel
from tests.live_bytes import LiveBytes
from tests.oracle import VOCABULARY, assert_matches, make_batch, tiny


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, hidden, extra=0, state=None):
        if state is not None:
            extra, state["last"] = state.get("last", 0), hidden.mean()
        return hidden + torch.tanh(self.linear(hidden) + extra)


class Toy(PreTrainedModel):
    """`body(model, hidden)` is the loop over the blocks."""

    config_class = PreTrainedConfig

    def __init__(self, body):
        super().__init__(PreTrainedConfig())
        torch.manual_seed(0)
        self.body = body
        self.embed_tokens = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(8, VOCABULARY)

    def forward(self, input_ids, labels, **_):
        logits = self.head(self.body(self, self.embed_tokens(input_ids)))
        return SimpleNamespace(loss=nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]))


def through(layers, hidden, **kwargs):
    for layer in layers:
        hidden = layer(hidden, **kwargs)
    return hidden


def loops(model, hidden):
    return through(model.layers, through(model.layers, hidden))


def skips(model, hidden):
    return through(model.layers[::2], hidden)


def stops_early(model, hidden):
    return through(model.layers[:3], hidden)


def scales_between(model, hidden):
    return through(model.layers[2:], 2 * through(model.layers[:2], hidden))


def scales_in_place(model, hidden):
    return through(model.layers[2:], through(model.layers[:2], hidden).mul_(2))


def shares_state(model, hidden):
    return through(model.layers, hidden, state={})


def reuses_the_embedding(model, hidden):
    return through(model.layers, hidden, extra=hidden)


def routes_by_the_embedding(model, hidden):
    return through(model.layers, hidden, extra=(hidden > 0).float())  # NaN would not survive the comparison


def reads_another_block(model, hidden):
    return through(model.layers, hidden, extra=model.layers[0].linear.bias)


def skips_to_the_head(model, hidden):
    early = model.layers[0](hidden)
    return through(model.layers[1:], early) + early


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (loops, "block 0 runs more than once"),
        (skips, "skips block 1"),
        (stops_early, "never calls block 3"),
        (scales_between, "block 2 does not run on the very tensor"),
        (scales_in_place, "block 2 does not run on the very tensor"),
        (shares_state, "block 2 uses a value made by block 1"),
        (reuses_the_embedding, "block 2 uses a value made by the embedding"),
        (routes_by_the_embedding, "block 2 uses a value made by the embedding"),
        (reads_another_block, "block 2 reads the weight layers.0.linear.bias"),
        (skips_to_the_head, "the head uses a value made by block 0"),
    ],
)
def test_refused(body, reason):
    with pytest.raises(fullpipe.FullpipeError, match=reason):
        fullpipe.Pipeline(Toy(body), schedule="interleaved", partition=[2, 2])


def test_a_weight_reached_through_a_closure_is_refused():
    bias = nn.Parameter(torch.ones(8))
    with pytest.raises(fullpipe.FullpipeError, match="reads a weight that it does not hold"):
        fullpipe.Pipeline(Toy(lambda model, hidden: through(model.layers, hidden, extra=bias)))


def test_layerdrop_is_refused():
    with pytest.raises(fullpipe.FullpipeError, match="layerdrop"):
        fullpipe.Pipeline(tiny("opt", layerdrop=0.1, ffn_dim=16))


def test_a_model_that_strays_on_some_batches_is_caught_then():
    pipe = fullpipe.Pipeline(Toy(lambda model, hidden: through(model.layers[:: 1 + (hidden.shape[1] > 8)], hidden)))
    with pytest.raises(fullpipe.FullpipeError, match="did not run block 1 next"):
        pipe.train_step(make_batch(length=9))


@pytest.mark.parametrize("body", [shares_state, reuses_the_embedding, reads_another_block, skips_to_the_head])
def test_what_binds_blocks_is_exact_within_one_stage(body):
    assert_matches(Toy(body), [make_batch(padded=False)], microbatches=1, schedule="zb1p")


def test_taking_only_a_shape_from_the_embedding_binds_nothing():
    model = Toy(lambda model, hidden: through(model.layers, hidden, extra=torch.ones_like(hidden).type_as(hidden)))
    assert_matches(model, [make_batch()], schedule="interleaved", partition=[2, 2])


@pytest.mark.sweep
def test_a_405b_model_is_probed_without_its_weights(tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    type(tiny().config)(**sizes, num_hidden_layers=126, vocab_size=128256).save_pretrained(tmp_path)
    with LiveBytes() as live:
        structure = MetaModel(tmp_path, None).structure
    assert (structure.blocks, structure.constraints) == (126, ())
    assert sum(work.forward for work in structure.work) == pytest.approx(403.7e9, rel=1e-3)
    assert live.peak < 256 << 20
