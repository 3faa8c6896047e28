"""The styles in which tensor parallelism shards a layer, and what each style does to the layer's weights."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.layers import base_layer
from fullpipe.models.adapters.trainable_tokens import find_token_rows


class ParallelStyle(Enum):
    """How a layer is sharded. Where transformers' `tp_plan` has the style, the value is its name there."""

    COLWISE = "colwise"  # replicated input, sharded output
    ROWWISE = "rowwise"  # sharded input, all-reduced output
    COLWISE_GATHER_OUTPUT = "colwise_gather_output"  # replicated input, all-gathered output
    ROWWISE_SPLIT_INPUT = "rowwise_split_input"  # replicated input, all-reduced output
    SHARED_KV_HEADS = "shared_heads"  # column-parallel with fewer KV heads than ranks; each rank gets its full head
    MLA_KV_A_PROJ = "mla_kv_a_proj"  # replicated; its last features are a rotary key that all heads share
    EMBEDDING = "embedding_rowwise"
    HEAD = "head"

    @property
    def is_row_parallel(self) -> bool:
        return self in (ParallelStyle.ROWWISE, ParallelStyle.ROWWISE_SPLIT_INPUT)


@dataclass(frozen=True)
class ParallelLayer:
    """A layer that tensor parallelism shards or wraps in a collective."""

    style: ParallelStyle
    weight: str  # the name of its matrix in the state dict
    width: int  # the full size of the sharded dimension, or for MLA_KV_A_PROJ the size of the rotary key
    shared_kv_heads: int = 0  # the number of KV heads under SHARED_KV_HEADS


def classify_weights(
    name: str, layer: Any, style: ParallelStyle
) -> tuple[list[tuple[nn.Parameter, int]], list[nn.Parameter]]:
    """Returns a layer's sharded weights as (weight, dim), base matrix first, and those with partial gradients.

    Raises FullpipeError if the layer has an adapter other than plain LoRA or trainable tokens.
    """
    base = base_layer(layer)
    sharded = [(base.weight, int(style.is_row_parallel != isinstance(base, Conv1D)))]
    if style is not ParallelStyle.EMBEDDING and not style.is_row_parallel and base.bias is not None:
        sharded.append((base.bias, 0))
    if base is layer or find_token_rows(layer):  # every rank has all trainable rows, and their whole gradient
        return sharded, []
    if not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values()):
        raise FullpipeError(f"the adapter on {name} cannot be split, as it is not plain LoRA; use plain LoRA, or tp=1.")
    lora_a, lora_b = ([linear.weight for linear in side.values()] for side in (layer.lora_A, layer.lora_B))
    if style.is_row_parallel:
        return sharded + [(weight, 1) for weight in lora_a], lora_b
    return sharded + [(weight, 0) for weight in lora_b], lora_a


def use_one_kv_head(attention: Any, tp: int) -> None:
    """Makes all of this rank's query heads in an attention module read the rank's single KV head."""
    attention.num_key_value_groups = attention.config.num_attention_heads // tp
