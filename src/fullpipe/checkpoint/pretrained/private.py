"""Remove from a config what tells of the machine that wrote it: absolute paths and access tokens."""

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

_SECRETS = ("token", "use_auth_token", "hf_token", "hub_token")
_PLACES = ("name_or_path", "_file", "cache_dir")  # how the keys end that transformers has recorded paths under


def redact(fields: dict[str, Any]) -> dict[str, Any]:
    """Of the keys of secrets only the outermost count, since "token" has other meanings further in."""
    return _without_paths({k: v for k, v in fields.items() if not (k in _SECRETS and isinstance(v, str))})


def read_redacted(path: Path) -> bytes:
    """A JSON file's content, byte for byte unless it has something private."""
    content = path.read_bytes()
    with suppress(ValueError):
        if isinstance(fields := json.loads(content), dict) and (public := redact(fields)) != fields:
            return json.dumps(public, indent=2).encode() + b"\n"
    return content


def redact_file(path: Path) -> None:
    if path.is_file() and (public := read_redacted(path)) != path.read_bytes():
        path.write_bytes(public)


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not (key.endswith(_PLACES) and isinstance(value, str) and _is_absolute(value))
    }


def _is_absolute(path: str) -> bool:
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()
