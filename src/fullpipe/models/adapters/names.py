"""Translates an adapter's names between a vision-language model and its language model.

Of a vision-language checkpoint only the language model is built, whose modules have other names than in the full model.
A saved adapter uses the full model's names, since that is the model on which other tools load it.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText, PreTrainedModel

from fullpipe.models import compat
from fullpipe.models.loading.source import Source, read_config
from fullpipe.models.parts import embedding_and_head_names, tower_names

PEFT_PREFIX = "base_model.model."


def rename_key(name: str, names: Mapping[str, str]) -> str:
    """Returns a module name, weight name or peft key with its longest prefix that is in `names` replaced."""
    parts = name.removeprefix(PEFT_PREFIX).split(".")
    for length in range(len(parts), 0, -1):
        if (prefix := ".".join(parts[:length])) in names:
            return (PEFT_PREFIX if name.startswith(PEFT_PREFIX) else "") + ".".join([names[prefix], *parts[length:]])
    return name


def rename_adapter_config(config: Any, keys: Iterable[str], names: Mapping[str, str]) -> Any:
    """Returns a copy of the LoRA config of an adapter with these keys, with its layer names mapped by `names`.

    The copy lists each target by its full name, since a vision tower has a q_proj too.
    """
    config = deepcopy(config)
    endings = tuple(f".{target}" for target in config.target_parameters or ())
    parameters = [name for name in names if f".{name}".endswith(endings)]
    layers = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in keys if ".lora_" in key}
    modules = {layer.replace(".base_layer", "") for layer in layers} - {name.rpartition(".")[0] for name in parameters}
    config.target_modules = {rename_key(name, names) for name in modules}
    config.target_parameters = [names[name] for name in parameters] or None
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    if config.modules_to_save:
        config.modules_to_save = [rename_key(name, names) for name in config.modules_to_save]
    if isinstance(tokens := config.trainable_token_indices, dict):
        config.trainable_token_indices = {rename_key(name, names): indices for name, indices in tokens.items()}
    for field in ("rank_pattern", "alpha_pattern"):
        values: dict[str, int] = {}
        for pattern, value in (getattr(config, field) or {}).items():
            for name in (*sorted(modules), *parameters):
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    values.setdefault(rename_key(name, names), value)
        setattr(config, field, values)
    return config


def to_loadable_keys(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a PEFT model's tensors to save, under keys that peft will match again on loading.

    On loading, peft puts each key through transformers' renamings for old checkpoints. A loose pattern, such as
    Laguna's, also garbles a current name, which leaves that layer at zero. Such a key is saved under its old name.
    """
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers as convert

    def keys_after_loading(saved: Mapping[str, Tensor]) -> set[str]:
        return set(convert(model, model.active_peft_config, dict(saved)))

    with suppress(ValueError, KeyError, RuntimeError):
        if garbled := {key: tensors[key] for key in tensors.keys() - keys_after_loading(tensors)}:
            kept = {key: tensor for key, tensor in tensors.items() if key not in garbled}
            kept |= compat.to_checkpoint_layout(model.get_base_model(), garbled)
            return kept if keys_after_loading(kept) == tensors.keys() else tensors
    return tensors


def build_towers(source: str) -> dict[str, nn.Module]:
    """Returns a vision-language model's towers and projectors by name, on the meta device."""
    whole = _build_vision_language_model(read_config(source)).float()
    modules = dict(whole.named_modules())
    return {name: modules[name] for name in tower_names(whole) if name in modules}


def attach_towers(model: nn.Module, towers: Mapping[str, nn.Module]) -> list[str]:
    """Adds the towers to a language model under their own names, and returns the names of their modules and weights."""
    names: list[str] = []
    for name, tower in towers.items():
        model.set_submodule(name, tower)
        names += [*dict(tower.named_modules(prefix=name)), *tower.state_dict(prefix=f"{name}.")]
    return names


def original_names(model: PreTrainedModel, source: Source | None) -> dict[str, str]:
    """Maps each module and weight name of `build_meta_model(source)` to its name in the class that was saved."""
    names = [*(name for name, _ in model.named_modules(remove_duplicate=False)), *model.state_dict()]
    config = model.config if source is None else read_config(source)
    is_part = config.model_type != model.config.model_type and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_part or type(model).__name__ in (config.architectures or ()):
        return {name: name for name in names}
    embedding, *head = embedding_and_head_names(model)  # a classifier has no LM head
    saved_embedding, saved_head = embedding_and_head_names(_build_vision_language_model(config))
    # The decoder is the module that holds the embedding.
    moved = dict.fromkeys(head, saved_head) | {embedding.rpartition(".")[0]: saved_embedding.rpartition(".")[0]}

    def rename(name: str) -> str:
        root = next((root for root in moved if f"{name}.".startswith(f"{root}.")), None)
        return name if root is None else moved[root] + name.removeprefix(root)

    return {name: rename(name) for name in names}


def _build_vision_language_model(config: Any) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config, trust_remote_code=False)


def vision_language_names(base: Any, source: str | None) -> dict[str, str]:
    """Returns `original_names` if the source is a vision-language model, and otherwise an empty dict."""
    names = original_names(base, source)
    composite = base.config.get_text_config() is not base.config
    return names if composite or any(name != original for name, original in names.items()) else {}
