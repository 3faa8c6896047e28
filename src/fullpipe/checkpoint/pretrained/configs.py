"""Writes a saved model's configs: the source's JSON with the model's changes, and without paths or access tokens."""

import json
from contextlib import suppress
from copy import deepcopy
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from fullpipe.checkpoint.values import dtype_name
from fullpipe.models.loading.files import CONFIG_NAME, GENERATION_CONFIG_NAME
from fullpipe.models.loading.remote_code import save_remote_code

Fields = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_IGNORED_KEYS = (*_DTYPE_KEYS, "architectures", "transformers_version", "_name_or_path", "_from_model_config")
_SECRET_KEYS = ("token", "use_auth_token", "hf_token", "hub_token")
_PATH_KEY_SUFFIXES = ("name_or_path", "_file", "cache_dir")  # transformers records paths under such keys


def write_model_configs(folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Writes the config, generation config and remote code from the model itself, for a model without a source."""
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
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
    """Returns the JSON `stored`, which transformers read as `before`, with the changes that lead to `after`."""
    old, new = _to_fields(before), _to_fields(after)
    if text_only:
        old, new = {"text_config": old}, {"text_config": new}
    return apply_config_diff(stored, old, new)


def changed_generation_config(
    stored: Fields | None, config: Fields, before: GenerationConfig, after: GenerationConfig
) -> Fields | None:
    """Returns the generation config's JSON with the changes to `after`, or None without a file or changes."""
    old, new = _to_fields(before), _to_fields(after)
    if stored is not None:
        return apply_config_diff(stored, old, new)
    if not apply_config_diff({}, old, new):
        return None
    implied = json.loads(GenerationConfig.from_model_config(dict(config)).to_json_string())
    implied.pop("_from_model_config", None)
    return apply_config_diff(implied, old, new)


def apply_config_diff(stored: Fields, old: Fields, new: Fields) -> Fields:
    """Returns `stored` with each field that differs between `old` and `new` set to its new value."""
    result = dict(stored)
    for key, value in new.items():
        if key in _IGNORED_KEYS or value == old.get(key):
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


def with_dtype(config: Fields, dtype: torch.dtype, add_if_absent: bool) -> Fields:
    """Returns the config with every dtype field changed. `add_if_absent` adds one where transformers would guess."""
    result = dict(config)
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            result[key] = with_dtype(value, dtype, add_if_absent and key == "text_config")
    keys = [key for key in _DTYPE_KEYS if key in config] or (["dtype"] if add_if_absent else [])
    return result | dict.fromkeys(keys, dtype_name(dtype))


def has_dtype(config: Fields) -> bool:
    return any(config.get(key) for key in _DTYPE_KEYS)


def _to_fields(config: PreTrainedConfig | GenerationConfig) -> Fields:
    return dict(json.loads(config.to_json_string(use_diff=False)))


def _set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, PreTrainedConfig):
            _set_dtype(part, dtype)


def redact(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without absolute paths, and without top-level access tokens. A nested "token" is none."""
    return _without_paths({k: v for k, v in fields.items() if not (k in _SECRET_KEYS and isinstance(v, str))})


def read_redacted(path: Path) -> bytes:
    """Returns a JSON file's bytes without access tokens and absolute paths, or unchanged if it has none."""
    content = path.read_bytes()
    with suppress(ValueError):
        fields = json.loads(content)
        if isinstance(fields, dict) and redact(fields) != fields:
            return json.dumps(redact(fields), indent=2).encode() + b"\n"
    return content


def redact_file(path: Path) -> None:
    """Removes absolute paths and access tokens from a JSON file in place, if it exists."""
    if path.is_file() and (redacted := read_redacted(path)) != path.read_bytes():
        path.write_bytes(redacted)


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not (key.endswith(_PATH_KEY_SUFFIXES) and isinstance(value, str) and _is_absolute(value))
    }


def _is_absolute(path: str) -> bool:
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()
