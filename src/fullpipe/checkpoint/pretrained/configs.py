"""The configs of a saved model: the source's own JSON, changed only where the model differs from it."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from fullpipe.checkpoint.pretrained.private import redact, redact_file
from fullpipe.models.loading.files import CONFIG_NAME, GENERATION_CONFIG_NAME
from fullpipe.models.loading.remote_code import save_remote_code

Fields = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_INCIDENTAL = (*_DTYPE_KEYS, "architectures", "transformers_version", "_name_or_path", "_from_model_config")


def write_model_configs(folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
    """For a model that has no source."""
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    _set_dtype(config, dtype)
    save_remote_code(model, folder, config)
    config.save_pretrained(folder)
    redact_file(folder / CONFIG_NAME)
    if model.can_generate():
        # Its own save_pretrained refuses harmless settings that many published models have, such as an unused top_p.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)


def write_configs(folder: Path, config: Fields, generation: Fields | None) -> None:
    for name, fields in ((CONFIG_NAME, config), (GENERATION_CONFIG_NAME, generation)):
        if fields is not None:
            (folder / name).write_text(json.dumps(redact(fields), indent=2) + "\n", encoding="utf-8")


def changed_config(stored: Fields, before: PreTrainedConfig, after: PreTrainedConfig, text_only: bool) -> Fields:
    """`stored`, which transformers read as `before`, with what sets `after` apart."""
    old, new = _fields(before), _fields(after)
    return (
        apply_config_diff(stored, {"text_config": old}, {"text_config": new})
        if text_only
        else apply_config_diff(stored, old, new)
    )


def changed_generation_config(
    stored: Fields | None, config: Fields, before: GenerationConfig, after: GenerationConfig
) -> Fields | None:
    """A source without the file gets one only if there is something to say."""
    old, new = _fields(before), _fields(after)
    if stored is not None:
        return apply_config_diff(stored, old, new)
    if not apply_config_diff({}, old, new):
        return None
    implied = json.loads(GenerationConfig.from_model_config(dict(config)).to_json_string())
    implied.pop("_from_model_config", None)
    return apply_config_diff(implied, old, new)


def apply_config_diff(stored: Fields, old: Fields, new: Fields) -> Fields:
    result = dict(stored)
    for key, value in new.items():
        if key in _INCIDENTAL or value == old.get(key):
            continue
        if not key.endswith("_config") or not isinstance(value, dict) or not isinstance(old.get(key), dict):
            result[key] = value
        elif key == "text_config" and not stored.get(key):  # older configs have its fields at the top
            result = apply_config_diff(result, old[key], value)
        else:
            result[key] = apply_config_diff(stored.get(key) or {}, old[key], value)
            repeated = [name for name in value if name in stored and stored[name] == old[key].get(name)]
            result |= {name: result[key][name] for name in repeated if name in result[key] and key == "text_config"}
    return result


def with_dtype(config: Fields, dtype: torch.dtype, state: bool) -> Fields:
    """Change the type wherever the config names one. With `state`, also name it where transformers would guess."""
    result = {
        key: with_dtype(value, dtype, state and key == "text_config")
        if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
    }
    keys = [key for key in _DTYPE_KEYS if key in config] or (["dtype"] if state else [])
    return result | dict.fromkeys(keys, str(dtype).removeprefix("torch."))


def has_dtype(config: Fields) -> bool:
    return any(config.get(key) for key in _DTYPE_KEYS)


def _fields(config: PreTrainedConfig | GenerationConfig) -> Fields:
    fields: Fields = json.loads(config.to_json_string(use_diff=False))
    return fields


def _set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            _set_dtype(part, dtype)
