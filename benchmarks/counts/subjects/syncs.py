"""The host's syncs in a whole optimizer step, blocking copies included."""

import torch
import transformers

import fullpipe
from benchmarks.counts import Figure
from tests.null_gpu import NullGpus, counted, models

BLOCKS, MICROBATCHES = 2, 2


def mixture(blocks=BLOCKS, **sizes):
    """Returns Qwen3-30B-A3B's config with so many blocks, and with its balance loss on."""
    real = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
    real |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    return transformers.Qwen3MoeConfig(num_hidden_layers=blocks, output_router_logits=True, **real | sizes)


def small_mixture(**sizes):
    """Returns a mixture that is small enough to compute with values."""
    small = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 1000}
    return mixture(**small | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32} | sizes)


def syncs_in_fit(config, length, fit=None, **options):
    """Returns the syncs of a step of `fit`, with clipping and `train`'s optimizer, less the one that reads the loss."""
    pipe = fullpipe.Pipeline(config, microbatches=MICROBATCHES, **options)
    optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
    records = pipe.fit([models.rows(MICROBATCHES, length)] * 5, optimizer, 1e-3, **fit or {})
    for _ in range(2):  # these compile, tune, and allocate the optimizer's state
        next(records)
    with counted() as counts:
        record = next(records)
    records.close()
    assert not record.skipped
    return counts.syncs - 1


def _at_real_size(config, length):
    models.weightless()
    config.vocab_size = 32_000  # or AdamW's state for the embedding and the head would not fit a 4090
    return syncs_in_fit(config, length)


def count():
    for card in ("4090", "h100", "b200"):
        for name, config in (("dense", models.llama_8b(1)), ("mixture", mixture(1))):
            (syncs,) = NullGpus(card).run(_at_real_size, config, 4096)
            yield Figure(f"Host syncs in a step, apart from the loss's, {name}, {card.upper()}", syncs, at_most=0)
    # The split sizes are values, so this model is small and uncompiled.
    by_rank = NullGpus("h100", ranks=2, values=True).run(syncs_in_fit, small_mixture(), 32, dp=2, ep=2)
    per_layer = max(by_rank) / (BLOCKS * MICROBATCHES)
    yield Figure("Host syncs of a layer and micro-batch under ep=2, a small mixture, H100", per_layer, at_most=1)
