"""Which tokens' rows of the embedding and the head an adapter trains: peft's `trainable_token_indices`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.targets import is_named
from fullpipe.models.adapters.token_rows import takes_rows
from fullpipe.models.loading.resizing import vocabulary
from fullpipe.models.loading.source import end_names

ROWS = "trainable_tokens_delta"  # peft's name for the rows. They replace the frozen ones, and are not added to them.


def is_rows(name: str) -> bool:
    return ROWS in name.split(".")


def listed_tokens(indices: Sequence[int] | Mapping[str, Sequence[int]] | None) -> list[int]:
    """The tokens in a config's `trainable_token_indices`, in the order of their rows."""
    lists = indices.values() if isinstance(indices, Mapping) else [indices or ()]
    return list(dict.fromkeys(token for own in lists for token in own))


def rows_origin(model: Any, name: str) -> tuple[str, list[int]]:
    """For an adapter's rows, the name of the frozen matrix whose rows they replace, and their tokens."""
    layer, _, adapter = name.partition(f".{ROWS}.")
    return f"{layer}.base_layer.weight", list(model.get_submodule(layer).token_indices[adapter])


def trained_tokens(model: Any, config: Any) -> dict[str, list[int]]:
    """The tokens whose rows an adapter trains, for each of the embedding and the head that it leaves frozen otherwise.

    `model` is the transformers model, with or without the adapter's layers.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    ends, given = end_names(model), config.trainable_token_indices or []
    given = given if isinstance(given, dict) else {ends[0]: given}
    tokens = {end: next((list(own) for key, own in given.items() if is_named(end, [key])), []) for end in ends}
    whole = [end for end in ends if is_named(end, config.modules_to_save or ())]
    adapted = {*whole, *(end for end in ends if check_target_module_exists(config, end))}
    if len(ends) == 2 and getattr(model.config, "tie_word_embeddings", False):
        embedding, head = ends
        # peft puts a tied embedding's rows on the head too, which it can do only if the head has nothing else.
        if head in adapted or (embedding in adapted and config.ensure_weight_tying):
            return {}
        tokens[head] = tokens[head] or tokens[embedding]
    return {end: tokens[end] for end in ends if end not in adapted and takes_rows(_frozen_layer(model, end))}


def add_tokens(base: Any, config: Any, tokens: Sequence[int]) -> None:
    """Make the config of an adapter on `base` train these tokens' rows too. They come after those that it has."""
    if not tokens:
        return
    if max(tokens) >= vocabulary(base):
        raise FullpipeError(
            f"trainable_tokens has {max(tokens)}, but this model has {vocabulary(base):,} tokens; use ids below that."
        )
    trained, given = trained_tokens(base, config), config.trainable_token_indices
    head = end_names(base)[1:]
    if head and not takes_rows(base.get_submodule(head[0])) and not is_named(head[0], config.modules_to_save or ()):
        raise FullpipeError(
            f"peft cannot train the rows of the tokens {list(tokens)} in this model's {head[0]}, which is more than a "
            f"linear layer; train it whole, with modules_to_save={head[0]!r}."
        )
    if any(set(tokens) - set(own) for own in trained.values()):
        kept = given if isinstance(given, dict) else {}
        kept = {key: own for key, own in kept.items() if not any(is_named(end, [key]) for end in trained)}
        config.trainable_token_indices = kept | {
            end: [*own, *sorted(set(tokens) - set(own))] for end, own in trained.items()
        }


def lacking_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` that have a row which a PEFT model's adapter cannot change."""
    config = model.active_peft_config
    if not hasattr(config, "trainable_token_indices"):  # a method other than LoRA
        return []
    trained = trained_tokens(model.get_base_model(), config).values()
    return sorted({token for token in tokens for own in trained if token not in own})


def check_tokens_are_trained(model: Any, tokens: Sequence[int]) -> None:
    """For a model to which fullpipe adds no adapter, and so can add no rows."""
    if not hasattr(model, "peft_config"):
        raise FullpipeError(
            f"trainable_tokens={list(tokens)} is for an adapter, and without one all rows are trained; "
            "add lora_rank, or leave it out."
        )
    if lacking := lacking_tokens(model, tokens):
        raise FullpipeError(
            f"trainable_tokens would change the PEFT model that was passed, which lacks rows for {lacking}; put them "
            "in its trainable_token_indices, for the embedding and the head, or pass the adapter's folder."
        )


def _frozen_layer(model: Any, name: str) -> Any:
    layer = model.get_submodule(name)
    return layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer
