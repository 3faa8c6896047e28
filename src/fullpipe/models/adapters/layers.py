"""Inspects a linear or embedding layer that a peft adapter may have wrapped."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fullpipe.models.adapters.trainable_tokens import find_token_rows


def base_layer(layer: Any) -> Any:
    if rows := find_token_rows(layer):
        return rows.base
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def is_linear(layer: nn.Module) -> bool:
    """Returns whether the base layer runs `nn.Linear`'s or `Conv1D`'s forward. A custom forward may do anything."""
    return type(base_layer(layer)).forward in (nn.Linear.forward, Conv1D.forward)


def is_plain_embedding(layer: Any) -> bool:
    """Returns whether the layer only looks rows up, with at most plain LoRA or trainable tokens on top."""
    table = base_layer(layer)
    plain = isinstance(table, nn.Embedding) and table.max_norm is None and not table.scale_grad_by_freq
    return plain and has_plain_or_no_adapter(layer)


def has_plain_or_no_adapter(layer: Any) -> bool:
    """Returns whether the layer has no adapter, or one that treats each token alone: LoRA or trainable tokens."""
    if base_layer(layer) is layer or find_token_rows(layer):
        return True
    return hasattr(layer, "lora_A") and not layer.lora_variant
