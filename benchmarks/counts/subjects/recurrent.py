"""The launches of a block of linear attention when flash-linear-attention is not installed."""

import transformers

from benchmarks.counts import Figure
from benchmarks.counts.step import block_and_ends
from tests.null_gpu import NullGpus


def qwen3_5(blocks):
    """Returns Qwen3.5-9B's config with so many blocks of linear attention, and then one of full attention."""
    kinds = ["linear_attention"] * blocks + ["full_attention"]
    return transformers.AutoConfig.for_model(
        "qwen3_5_text", num_hidden_layers=blocks + 1, layer_types=kinds, vocab_size=1024
    )


def count():
    ((block, _),) = NullGpus("h100").run(block_and_ends, 4096, qwen3_5)
    yield Figure("Launches of a Qwen3.5 block without flash-linear-attention, 4,096 tokens, H100", block.launches)
