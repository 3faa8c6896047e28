"""Read the named values of a record or a message."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from fullpipe.errors import FullpipeError

_TRUTH = {"true": True, "false": False}
# The value at which each flag says that something is not to be learned.
_OFF = dict.fromkeys(("label", "kto_tag", "train", "training", "trainable", "loss"), False)
_OFF |= {"mask": True, "masked": True}
_ONLY_TRUTHS = ("label", "mask")


def column(name: object) -> str:
    return str(name).replace("\u200b", "").strip().lower()


def blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value in ([], {})


def named(record: Mapping[str, Any], where: str, unique: Collection[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if (key := column(name)) in fields and key in unique:
            raise FullpipeError(f"{where}: {key} is given twice, once as {name!r}; keep one.")
        fields[key] = value
    return fields


def string(value: object, name: str, where: str) -> str:
    if value is not None and type(value) not in (str, int, float):
        raise FullpipeError(f"{where}: {name} must be a string, not {value!r:.60}.")
    if isinstance(value, float) and value != value:
        raise FullpipeError(f"{where}: {name} is NaN; give a string, or null for no text.")
    text = "" if value is None else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FullpipeError(f"{where}: {name} holds {text[error.start]!a}, half of a character; remove it.") from None
    return text


def from_json(value: Any) -> Any:
    """What a string spells in JSON, as a table's cell may. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def listed(value: object, name: str, where: str) -> list[Any]:
    items = None if blank(value) else from_json(value)
    if items is not None and not isinstance(items, list):
        raise FullpipeError(f"{where}: {name} must be a JSON list, not {value!r:.60}.")
    return items or []


def objects(value: object, name: str, where: str) -> list[dict[str, Any]]:
    """A list of objects. One object counts as a list of one."""
    one = from_json(value)
    items = [one] if one and isinstance(one, dict) else list(map(from_json, listed(value, name, where)))
    if not all(isinstance(item, dict) for item in items):
        raise FullpipeError(f"{where}: {name} must be a list of objects, not {value!r:.60}.")
    return items


def take_flags(fields: dict[str, Any]) -> dict[str, bool]:
    """Removes the fields that say whether a row or a message is to be learned, and returns what each says."""
    flags = {}
    for name in [name for name in fields if name == "weight" or name in _OFF]:
        value = fields[name]
        value = _TRUTH.get(column(value), from_json(value)) if isinstance(value, str) else value
        # A label of 0 may be a class, a loss of 0.0 a score, and tools differ on what a mask of 1 means.
        number = value in (0, 1) and (name == "weight" or (type(value) is int and name not in _ONLY_TRUTHS))
        if number or isinstance(value, bool):
            flags[name] = bool(value) != _OFF.get(name, False)
            del fields[name]
    return flags
