"""The layers that tensor parallelism splits, and how the weights of each are divided."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.trainable_tokens import token_rows


class Style(Enum):
    COLUMNS = "colwise"  # whole input, split output
    ROWS = "rowwise"  # split input, summed output
    GATHERED_COLUMNS = "colwise_gather_output"  # whole input, whole output
    SLICED_ROWS = "rowwise_split_input"  # whole input, summed output
    SHARED_HEADS = "shared_heads"  # columns of key-value heads that are fewer than the ranks; each rank gets its head
    LATENT = "mla_kv_a_proj"  # replicated; its last features are a rotary key that all heads share
    EMBEDDING = "embedding_rowwise"
    HEAD = "head"

    @property
    def splits_input(self) -> bool:
        return self in (Style.ROWS, Style.SLICED_ROWS)


@dataclass(frozen=True)
class Layer:
    style: Style
    weight: str  # the state name of its matrix
    width: int  # the whole size of the dimension that is split, or the size of a latent layer's rotary key
    heads: int = 0  # if they are shared


def base_of(layer: Any) -> Any:
    """The layer under an adapter, or the layer itself."""
    if rows := token_rows(layer):
        return rows.base
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def is_linear(layer: nn.Module) -> bool:
    """A subclass with a forward of its own may do anything with its weight, so it does not count."""
    return type(base_of(layer)).forward in (nn.Linear.forward, Conv1D.forward)


def is_plain_table(layer: Any) -> bool:
    """Whether it only looks rows up, with at most plain LoRA or trainable tokens beside that."""
    table = base_of(layer)
    plain = isinstance(table, nn.Embedding) and table.max_norm is None and not table.scale_grad_by_freq
    return plain and is_plainly_adapted(layer)


def is_plainly_adapted(layer: Any) -> bool:
    """Whether a layer has no adapter, or one that treats each token alone: plain LoRA, or trainable tokens."""
    return base_of(layer) is layer or bool(token_rows(layer)) or (hasattr(layer, "lora_A") and not layer.lora_variant)


def divide(name: str, layer: Any, style: Style) -> tuple[list[tuple[nn.Parameter, int]], list[nn.Parameter]]:
    """The layer's split weights with their dimensions, its own matrix first; and those with partial gradients."""
    base = base_of(layer)
    split = [(base.weight, int(style.splits_input != isinstance(base, Conv1D)))]
    if style is not Style.EMBEDDING and not style.splits_input and base.bias is not None:
        split.append((base.bias, 0))
    if base is layer or token_rows(layer):  # every rank has all trainable rows, and their whole gradient
        return split, []
    if not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values()):
        raise FullpipeError(f"the adapter on {name} cannot be split, as it is not plain LoRA; use plain LoRA, or tp=1.")
    down, up = ([linear.weight for linear in side.values()] for side in (layer.lora_A, layer.lora_B))
    if style.splits_input:
        return split + [(weight, 1) for weight in down], up
    return split + [(weight, 0) for weight in up], down


def share_heads(attention: Any, tp: int) -> None:
    """All of a rank's query heads then read its one key-value head."""
    attention.num_key_value_groups = attention.config.num_attention_heads // tp
