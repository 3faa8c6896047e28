"""Reads settings from a TOML file, and suggests the nearest valid name for a misspelt one."""

import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fullpipe.errors import FullpipeError
from fullpipe.text import read_text


def cache_home() -> Path:
    """Returns the folder of fullpipe's caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fullpipe")


def did_you_mean(name: str, valid: Collection[str]) -> str:
    """Returns " (did you mean 'x'?)" with the valid name nearest to `name`, or "" if none is near."""
    matches = get_close_matches(name.lower(), valid, n=1, cutoff=0.4)
    return f" (did you mean {matches[0]!r}?)" if matches else ""


def read_toml_settings(
    path: Path, keys: Collection[str], former: Collection[str] = (), hint: Callable[[str], str | None] | None = None
) -> dict[str, Any]:
    """Returns the file's values by key, and raises FullpipeError for a key that is not in `keys`.

    Case is ignored, and `a-b`, `a.b` and `b` under `[a]` all stand for `a_b`. `former` keys are read for the caller to
    migrate, but never suggested. `hint` may return advice for an unknown key.
    """
    try:
        table = tomllib.loads(read_text(path))
    except FullpipeError:
        raise
    except (ValueError, RecursionError) as error:
        raise FullpipeError(
            f'{path} is not valid TOML: {error}. Write each line as key = value, with text in quotes, like "80 GB".'
        ) from None
    values: dict[str, Any] = {}
    for written, value in _flatten(table):
        key = written.lower().replace("-", "_").replace(".", "_")
        if key not in keys and key not in former:
            if advice := hint and hint(key):
                raise FullpipeError(f"{path}: unknown key {written!r}; {advice}.")
            raise FullpipeError(f"{path}: unknown key {written!r}{did_you_mean(key, keys)}; use {', '.join(keys)}.")
        if key in values:
            raise FullpipeError(f"{path} sets {key} twice, to {values[key]!r} and {value!r}; keep one.")
        values[key] = value
    return values


def _flatten(table: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    items = []
    for key, value in table.items():
        items += _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
    return items
