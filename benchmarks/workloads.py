"""What is timed. To add a workload, add an entry to WORKLOADS."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

Split = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """A Llama in fp32, and the shape of a step."""

    config: dict[str, Any]
    microbatches: int
    microbatch_size: int
    seq_len: int
    ranks: int = 2
    threads: int = 1
    recompute: bool = False
    vocab_parallel: bool | None = None  # for fullpipe
    # Hand-picked blocks per stage for the peers, beside the even split: one stage a rank, two looped, and two in a V.
    linear: tuple[Split, ...] = ()
    looped: tuple[Split, ...] = ()
    v_shaped: tuple[Split, ...] = ()
    finalists: int = 3  # how many of the peers that may be the fastest stay in memory

    def model(self) -> LlamaForCausalLM:
        """A new model, with the same weights every time."""
        torch.manual_seed(0)
        return LlamaForCausalLM(LlamaConfig(**{"tie_word_embeddings": False, "use_cache": False, **self.config}))

    def tokens(self, step: int) -> torch.Tensor:
        shape = self.microbatches * self.microbatch_size, self.seq_len
        return torch.randint(self.config["vocab_size"], shape, generator=torch.Generator().manual_seed(step))

    def even_partition(self, stages: int) -> list[int]:
        blocks, extra = divmod(self.config["num_hidden_layers"], stages)
        return [blocks + (stage < extra) for stage in range(stages)]


def llama(hidden: int, mlp: int, blocks: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


_SMALL = Workload(
    llama(hidden=512, mlp=1408, blocks=8, heads=8, kv_heads=4, vocabulary=2048),
    microbatches=4,
    microbatch_size=2,
    seq_len=128,
)

# From the config.json of HuggingFaceTB/SmolLM2-135M-Instruct.
_SMOLLM2 = {
    **llama(hidden=576, mlp=1536, blocks=30, heads=9, kv_heads=3, vocabulary=49152),
    "tie_word_embeddings": True,
    "initializer_range": 1 / 24,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "pad_token_id": 2,
}

WORKLOADS = {
    "small": _SMALL,
    # The head has the arithmetic of 5.6 blocks.
    "vocab": replace(
        _SMALL,
        config={**_SMALL.config, "vocab_size": 32000},
        vocab_parallel=True,
        linear=((7, 1), (6, 2)),
        looped=((3, 1, 4, 0), (3, 2, 3, 0)),
        v_shaped=((1, 4, 3, 0),),
    ),
    "recompute": replace(_SMALL, recompute=True),
    # The head has the arithmetic of 8 blocks.
    "smollm2": Workload(
        _SMOLLM2,
        microbatches=4,
        microbatch_size=1,
        seq_len=128,
        vocab_parallel=True,
        linear=((19, 11),),
        looped=((10, 9, 9, 2),),
        v_shaped=((9, 10, 9, 2), (8, 10, 10, 2)),
        finalists=2,
    ),
    # Tries every path of the benchmark in seconds.
    "tiny": Workload(
        {**llama(hidden=64, mlp=176, blocks=8, heads=4, kv_heads=2, vocabulary=256), "tie_word_embeddings": True},
        microbatches=4,
        microbatch_size=2,
        seq_len=32,
        linear=((7, 1),),
        looped=((3, 1, 4, 0),),
        v_shaped=((1, 4, 3, 0),),
    ),
}
