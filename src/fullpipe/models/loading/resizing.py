"""Adds rows to the embedding and the LM head, for tokens that were added to the tokenizer."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.source import build_meta_model
from fullpipe.models.parts import get_vocab_size

_ROWS_AT_ONCE = 4096


def resize_vocabulary(model: Any, vocab_size: int) -> Any:
    """Returns a meta model like `model` with at least `vocab_size` tokens. Its own code decides which weights grow."""
    if vocab_size <= get_vocab_size(model):
        return model
    config = deepcopy(model.config)
    text = config.get_text_config()
    for key, value in text.to_dict().items():
        if key.startswith("vocab_size") and value == model.config.get_text_config().vocab_size:
            setattr(text, key, vocab_size)
    larger = build_meta_model(config)
    if get_vocab_size(larger) < vocab_size:
        raise FullpipeError(
            f"this {config.model_type} model cannot grow to {vocab_size} tokens, since vocab_size does not set the "
            "size of its embedding; use a tokenizer that fits it."
        )
    larger.generation_config = model.generation_config
    return larger


def pad_with_mean(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns `weight` padded to `shape`, with the mean of the old rows in each new row."""
    for dim, size in enumerate(shape):
        if (old := weight.shape[dim]) < size:
            # In fp64, so that the order of the sum, which depends on a rank's threads, does not show.
            parts = [part.sum(dim, True, dtype=torch.float64) for part in weight.split(_ROWS_AT_ONCE, dim)]
            mean = (torch.stack(parts).sum(0) / old).to(weight.dtype)
            weight = torch.cat([weight, mean.repeat_interleave(size - old, dim)], dim)
    return weight
