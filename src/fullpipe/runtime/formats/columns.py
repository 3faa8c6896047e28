"""Checks of which columns a model takes. Any other would be ignored, or collide with an argument on some ranks."""

import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import TransformersKwargs

from fullpipe.attention.boundaries import TOKEN_COLUMNS
from fullpipe.errors import FullpipeError
from fullpipe.models.parts import unwrap_peft
from fullpipe.models.tensors import iter_tensors

RESERVED = (
    *("use_cache", "past_key_values", "return_dict", "num_items_in_batch"),
    *("inputs_embeds", "logits_to_keep", "ignore_index"),
)
# A model runs without these, and then computes something else. Each has the abbreviations that are in use for it.
_OPTIONAL = {"attention_mask": ("attn_mask", "att_mask"), "position_ids": ("pos_ids",)}


def forward_arguments(model: nn.Module, inner: bool) -> frozenset[str]:
    """Returns the keyword arguments that a model's forward takes, and with `inner` those of the models within it."""
    core = unwrap_peft(model)
    models = [core, *(module for module in core.modules() if inner and isinstance(module, PreTrainedModel))]
    parameters = (item for module in models for item in inspect.signature(module.forward).parameters.values())
    named = {item.name for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)}
    return frozenset({*TOKEN_COLUMNS, *named, *TransformersKwargs.__annotations__, *RESERVED})


def checked_columns(batch: Any, arguments: Collection[str]) -> dict[str, Any]:
    """Returns the batch as the model's keyword arguments. Raises FullpipeError for a column that it does not take."""
    if not isinstance(batch, Mapping):
        raise FullpipeError(f"a batch must be a dict of tensors or a list of such, not a {type(batch).__name__}.")
    check_spelling(batch)
    for key, value in batch.items():
        if key in RESERVED:
            raise FullpipeError(f"a batch cannot hold {key}; leave it out.")
        if key == "output_router_logits":
            raise FullpipeError("a batch cannot hold output_router_logits; pass balance_loss= to Pipeline instead.")
        if key not in arguments and not _is_empty_column(key, value):
            raise FullpipeError(
                f"the model does not take the batch's column {key}; leave it out, or pass an objective= that reads it."
            )
        if key in (*_OPTIONAL, "shift_labels") and not isinstance(value, Tensor | Mapping | None):
            raise FullpipeError(f"the batch's {key} is a {type(value).__name__}; make it a tensor.")
    return {key: value for key, value in batch.items() if key in arguments}


def count_rows(value: Any) -> int:
    """Returns the length of the first tensor in a nested `value` that is no scalar."""
    return next(len(tensor) for tensor in iter_tensors(value) if tensor.ndim)


def check_spelling(batch: Mapping[Any, Any]) -> None:
    """Raises FullpipeError for a misspelt model column, which would otherwise pass for a column of the objective."""
    for name, abbreviations in _OPTIONAL.items():
        for key in batch.keys() - TOKEN_COLUMNS if batch.get(name) is None else ():
            if difflib.get_close_matches(str(key).lower(), [name, *abbreviations], cutoff=0.9):
                raise FullpipeError(
                    f"the batch has a column {key} but no {name}, which is the name that the model takes; "
                    f"rename it to {name}, or to something else if it is only for an objective."
                )


def _is_empty_column(key: str, value: object) -> bool:
    """Returns whether a column is None, or the all-zero token types that some tokenizers add for any model."""
    return value is None or (key == "token_type_ids" and isinstance(value, Tensor) and not value.any())
