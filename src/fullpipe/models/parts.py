"""Finds the parts of a transformers model outside its blocks: the embedding, the LM head and any vision towers."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def unwrap_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def embedding_and_head_names(model: PreTrainedModel) -> list[str]:
    """Returns the module names of the input embedding and, if the model has one, the LM head."""
    names = {module: name for name, module in model.named_modules()}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [names[layer] for layer in layers if layer is not None]


def get_vocab_size(model: Any) -> int:
    table = model.get_input_embeddings()
    # Under trainable tokens, `weight` would be a new copy of the whole table.
    return len((table.original_module if hasattr(table, "token_adapter") else table).weight)


def tower_names(model: Any) -> list[str]:
    """Returns the names of a vision-language model's towers and projectors: all but decoder, embedding and head."""
    if model.config.get_text_config() is model.config:
        return []
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
    return list(_names_outside(model, text, ""))


def drop_towers(model: nn.Module) -> None:
    """Deletes the towers in place. Lone parameters stay: they are small, and `_init_weights` refers to them."""
    modules = dict(model.named_modules())
    for name in modules.keys() & tower_names(model):
        owner, _, attribute = name.rpartition(".")
        delattr(modules[owner], attribute)


def _names_outside(module: nn.Module, text: set[nn.Module], prefix: str) -> Iterator[str]:
    """Yields the names of the parameters and the outermost submodules that contain none of the `text` modules."""
    if module in text:
        return
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if not text.isdisjoint(child.modules()):
            yield from _names_outside(child, text, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()):
            yield prefix + name
