"""Reads and extends the stop tokens (`eos_token_id`) in a model's generation config."""

from collections.abc import Iterable
from typing import Any


def get_stop_tokens(model: Any) -> list[int]:
    return token_list(model.generation_config.eos_token_id if model.can_generate() else None)


def add_stop_tokens(model: Any, tokens: Iterable[int]) -> None:
    if new := [token for token in tokens if token not in get_stop_tokens(model)]:
        model.generation_config.eos_token_id = [*get_stop_tokens(model), *new]


def token_list(eos_token_id: Any) -> list[Any]:
    """Returns an `eos_token_id`, which may be None, one value or several, as a list. The values are not checked."""
    if isinstance(eos_token_id, list | tuple):
        return list(eos_token_id)
    return [] if eos_token_id is None else [eos_token_id]
