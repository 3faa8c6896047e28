"""The jobs that are timed on one GPU. Their models have random weights and the shapes of published ones."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workloads import llama


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    microbatches: int
    microbatch_size: int
    seq_len: int
    lora_rank: int = 0  # with an adapter the base is in bf16, and otherwise all weights are in fp32
    four_bits: bool = False

    def tiny(self) -> "Job":
        """The same kind of job at a size for a CPU."""
        sizes = llama(hidden=64, mlp=128, blocks=2, heads=4, kv_heads=2, vocabulary=512) | {"head_dim": 16}
        if "num_experts" in self.config:
            sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        return replace(self, config=self.config | sizes, microbatches=2, seq_len=64)

    def model(self, device: torch.device, attention: str = "sdpa", quantized: bool = False, bf16: bool = False) -> Any:
        """A new model, with the same weights every time. `quantized` gives it bitsandbytes' 4-bit layers."""
        torch.manual_seed(0)
        dtype = torch.bfloat16 if self.lora_rank or bf16 else torch.float32
        with device:
            model = AutoModelForCausalLM.from_config(self._config(), attn_implementation=attention, dtype=dtype)
        if quantized:
            _quantize(model)
        if not self.lora_rank:
            return model
        import peft

        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=self.lora_rank, target_modules="all-linear"))

    def flops(self, batch: dict[str, Tensor]) -> float:
        """What a step needs, and so the same for all: attention within documents, and the head for labelled tokens."""
        config = self._config()
        width = config.head_dim * config.num_attention_heads
        mlp = config.intermediate_size
        if "num_experts" in self.config:
            mlp = config.moe_intermediate_size * config.num_experts_per_tok
        weights = config.hidden_size * (2 * width + 2 * config.num_key_value_heads * config.head_dim + 3 * mlp)
        linear = config.num_hidden_layers * weights * batch["input_ids"].numel()
        linear += config.hidden_size * config.vocab_size * int((batch["labels"] != -100).sum())
        attention = config.num_hidden_layers * 2 * width * int((batch["position_ids"] + 1).sum())
        return (4 if self.lora_rank else 6) * linear + 6 * attention  # a frozen weight has no gradient

    def unpatching(self) -> AbstractContextManager[Any]:
        """Undoes at its end what Liger has replaced in the module that defines the model."""
        kind = self._config().model_type
        return patch.dict(vars(import_module(f"transformers.models.{kind}.modeling_{kind}")))

    def _config(self) -> Any:
        settings = {"model_type": "llama", "max_position_embeddings": self.seq_len, "use_cache": False}
        return AutoConfig.for_model(**settings | self.config)


def _quantize(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, nn.Linear):
            packed = Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16, device="meta")
            weight = Params4bit(layer.weight.data, compress_statistics=False, quant_type="nf4", module=packed)
            packed.weight = weight.to(layer.weight.device)
            model.model.layers.set_submodule(name, packed)
    model.is_loaded_in_4bit = True  # by which peft knows


LLAMA3_8B = llama(hidden=4096, mlp=14336, blocks=32, heads=32, kv_heads=8, vocabulary=128256)
# From the config.json of Qwen/Qwen3-30B-A3B, which has 48 blocks.
_QWEN3_30B = llama(hidden=2048, mlp=6144, blocks=3, heads=32, kv_heads=4, vocabulary=151936) | {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

JOBS = {
    "dense": Job(llama(hidden=2048, mlp=8192, blocks=12, heads=16, kv_heads=4, vocabulary=65536), 4, 2, 4096),
    "8b-blocks": Job(LLAMA3_8B | {"num_hidden_layers": 6}, 8, 1, 4096),
    "8b-lora": Job(LLAMA3_8B, 4, 1, 2048, lora_rank=16),
    "8b-qlora": Job(LLAMA3_8B, 4, 1, 2048, lora_rank=16, four_bits=True),
    "mixture": Job(_QWEN3_30B, 4, 1, 4096),
}
