"""The layers that tensor parallelism splits, and how the weights of each are divided."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.trainable_tokens import find_token_rows


class ParallelStyle(Enum):
    COLWISE = "colwise"  # whole input, split output
    ROWWISE = "rowwise"  # split input, summed output
    COLWISE_GATHER_OUTPUT = "colwise_gather_output"  # whole input, whole output
    ROWWISE_SPLIT_INPUT = "rowwise_split_input"  # whole input, summed output
    SHARED_KV_HEADS = (
        "shared_heads"  # columns of key-value heads that are fewer than the ranks; each rank gets its head
    )
    MLA_KV_A_PROJ = "mla_kv_a_proj"  # replicated; its last features are a rotary key that all heads share
    EMBEDDING = "embedding_rowwise"
    HEAD = "head"

    @property
    def is_row_parallel(self) -> bool:
        return self in (ParallelStyle.ROWWISE, ParallelStyle.ROWWISE_SPLIT_INPUT)


@dataclass(frozen=True)
class ParallelLayer:
    style: ParallelStyle
    weight: str  # the state name of its matrix
    width: int  # the whole size of the dimension that is split, or the size of a latent layer's rotary key
    shared_kv_heads: int = 0  # if they are shared


def base_layer(layer: Any) -> Any:
    """The layer under an adapter, or the layer itself."""
    if rows := find_token_rows(layer):
        return rows.base
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def is_linear(layer: nn.Module) -> bool:
    """A subclass with a forward of its own may do anything with its weight, so it does not count."""
    return type(base_layer(layer)).forward in (nn.Linear.forward, Conv1D.forward)


def is_plain_embedding(layer: Any) -> bool:
    """Whether it only looks rows up, with at most plain LoRA or trainable tokens beside that."""
    table = base_layer(layer)
    plain = isinstance(table, nn.Embedding) and table.max_norm is None and not table.scale_grad_by_freq
    return plain and has_plain_or_no_adapter(layer)


def has_plain_or_no_adapter(layer: Any) -> bool:
    """Whether a layer has no adapter, or one that treats each token alone: plain LoRA, or trainable tokens."""
    return (
        base_layer(layer) is layer
        or bool(find_token_rows(layer))
        or (hasattr(layer, "lora_A") and not layer.lora_variant)
    )


def classify_weights(
    name: str, layer: Any, style: ParallelStyle
) -> tuple[list[tuple[nn.Parameter, int]], list[nn.Parameter]]:
    """The layer's split weights with their dimensions, its own matrix first; and those with partial gradients."""
    base = base_layer(layer)
    split = [(base.weight, int(style.is_row_parallel != isinstance(base, Conv1D)))]
    if style is not ParallelStyle.EMBEDDING and not style.is_row_parallel and base.bias is not None:
        split.append((base.bias, 0))
    if base is layer or find_token_rows(layer):  # every rank has all trainable rows, and their whole gradient
        return split, []
    if not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values()):
        raise FullpipeError(f"the adapter on {name} cannot be split, as it is not plain LoRA; use plain LoRA, or tp=1.")
    down, up = ([linear.weight for linear in side.values()] for side in (layer.lora_A, layer.lora_B))
    if style.is_row_parallel:
        return split + [(weight, 1) for weight in down], up
    return split + [(weight, 0) for weight in up], down


def use_one_kv_head(attention: Any, tp: int) -> None:
    """All of a rank's query heads then read its one key-value head."""
    attention.num_key_value_groups = attention.config.num_attention_heads // tp
