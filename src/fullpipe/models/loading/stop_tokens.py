"""The tokens that end a model's answer, as its generation config has them."""

from collections.abc import Iterable
from typing import Any


def get_stop_tokens(model: Any) -> list[int]:
    return token_list(model.generation_config.eos_token_id if model.can_generate() else None)


def add_stop_tokens(model: Any, tokens: Iterable[int]) -> None:
    if new := [token for token in tokens if token not in get_stop_tokens(model)]:
        model.generation_config.eos_token_id = [*get_stop_tokens(model), *new]


def token_list(eos_token_id: int | Iterable[int] | None) -> list[int]:
    return [] if eos_token_id is None else [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id)
