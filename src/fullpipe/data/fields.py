"""Reads and checks the named values of a record or a message, and reports the columns that no reader used."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fullpipe.errors import FullpipeError

_BOOLEANS = {"true": True, "false": False}
# The value with which each flag excludes a row or a message from the loss.
_FLAG_OFF_VALUES = dict.fromkeys(("label", "kto_tag", "train", "training", "trainable", "loss"), False)
_FLAG_OFF_VALUES |= {"mask": True, "masked": True}
_BOOLEAN_ONLY_FLAGS = ("label", "mask")


def normalize_name(name: object) -> str:
    """Returns a column name, role or flag value in lower case, without surrounding or zero-width spaces."""
    return str(name).replace("\u200b", "").strip().lower()


def is_blank(value: object) -> bool:
    """Returns whether the value is None, only whitespace, or an empty list or dict."""
    return not value.strip() if isinstance(value, str) else value is None or value in ([], {})


def normalize_keys(record: Mapping[str, Any], where: str, unique: Collection[str]) -> dict[str, Any]:
    """Returns the record with normalized keys. Raises FullpipeError if a key in `unique` then occurs twice."""
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if (key := normalize_name(name)) in fields and key in unique:
            raise FullpipeError(f"{where}: {key} is given twice, once as {name!r}; keep one.")
        fields[key] = value
    return fields


def read_string(value: object, name: str, where: str) -> str:
    """Returns a string, a number or None as text. Raises FullpipeError, naming the field, for anything else."""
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


def maybe_parse_json(value: Any) -> Any:
    """Returns the value of a string that is valid JSON, as a table's cell may be, and anything else unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def read_list(value: object, name: str, where: str) -> list[Any]:
    """Returns a field's list, which may be spelled in JSON or be blank. Raises FullpipeError for anything else."""
    items = None if is_blank(value) else maybe_parse_json(value)
    if items is not None and not isinstance(items, list):
        raise FullpipeError(f"{where}: {name} must be a JSON list, not {value!r:.60}.")
    return items or []


def read_objects(value: object, name: str, where: str) -> list[dict[str, Any]]:
    """Returns a field's list of objects, which may be spelled in JSON. A single object counts as a list of one."""
    parsed = maybe_parse_json(value)
    if parsed and isinstance(parsed, dict):
        return [parsed]
    items = list(map(maybe_parse_json, read_list(value, name, where)))
    if not all(isinstance(item, dict) for item in items):
        raise FullpipeError(f"{where}: {name} must be a list of objects, not {value!r:.60}.")
    return items


def pop_train_flags(fields: dict[str, Any]) -> dict[str, bool]:
    """Removes the flags that say whether to train on a row or a message, and maps each to True if it says yes."""
    flags = {}
    for name in [name for name in fields if name == "weight" or name in _FLAG_OFF_VALUES]:
        value = fields[name]
        value = _BOOLEANS.get(normalize_name(value), maybe_parse_json(value)) if isinstance(value, str) else value
        # A label of 0 may be a class, a loss of 0.0 a score, and tools differ on what a mask of 1 means.
        number = value in (0, 1) and (name == "weight" or (type(value) is int and name not in _BOOLEAN_ONLY_FLAGS))
        if number or isinstance(value, bool):
            flags[name] = bool(value) != _FLAG_OFF_VALUES.get(name, False)
            del fields[name]
    return flags


SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
# The names under which datasets keep what an answer replies to.
_PROMPT = re.compile(
    r"(system|user|human|input)_(prompt|message|instruction|input|query|text)"
    r"|(prompt|instruction|input|question|query|problem|context|passage|article|document|choice|option)s?"
    r"|system|(chat_|conversation_)?history|conversations?|dialog(ue)?|messages|tools"
)
_REASONING = r"reasoning(_content|_details|_trace)?|think(ing)?|thoughts?|cot|chain_of_thought"
# One word under these names is a person's name or a switch, such as "on".
_TEXT_OR_WORD = re.compile(rf"user|human|((chosen|rejected)_)?({_REASONING})")
_WORD = re.compile(r"[!-~]*")
_NOT_TEXT = ("role", "from", "type", "id", "tool_call_id")


def check_unused_columns(fields: Mapping[str, Any], used: object, where: str, also: Collection[str] = ()) -> list[str]:
    """Returns a note that names the remaining columns, such as an id or a score.

    Raises FullpipeError for a column that is named like a part of a prompt, or is in `also`, unless it only repeats
    text in `used`. If `used` is None, no column is refused.
    """
    unused = [name for name, value in fields.items() if not is_blank(value)]
    for name in unused if used is not None else ():
        if (name in also or _holds_prompt_text(name, fields[name])) and not is_repeated_in(fields[name], used):
            raise unused_column_error(name, fields[name], where)
    if not unused:
        return []
    names = f"{', '.join(map(repr, unused)):.500}"
    return [f"the column {names} is not used" if len(unused) == 1 else f"the columns {names} are not used"]


def unused_column_error(name: str, value: object, where: str) -> FullpipeError:
    return FullpipeError(
        f"{where}: the column {name!r} holds text ({value!r:.60}) that the model would be trained without; "
        f"{'add --objective dpo, ' * (name == 'chosen')}move it into the prompt, the messages or the text, "
        "or remove the column."
    )


def is_repeated_in(value: object, used: object) -> bool:
    """Returns whether every string in `value`, if it has any, also occurs in `used`, ignoring whitespace."""
    missing = ["".join(text.split()) for text in iter_strings(value)]
    whole = "".join("".join(iter_strings(used, numbers=True)).split()) if missing else ""
    return all(text in whole for text in missing)


def is_reasoning(name: str, value: object) -> bool:
    """Returns whether a field is named like reasoning and holds more than a switch such as "on"."""
    return bool(re.fullmatch(_REASONING, name)) and _holds_prompt_text(name, value)


def _holds_prompt_text(name: str, value: object) -> bool:
    if _TEXT_OR_WORD.fullmatch(name):
        return not _WORD.fullmatch(str(value).strip())
    return bool(_PROMPT.fullmatch(name))


def iter_strings(value: object, numbers: bool = False) -> Iterator[str]:
    """Yields the strings in a value at any depth, even inside JSON strings, and with `numbers` other scalars too."""
    stack = [value]
    while stack:
        item = stack.pop()
        parsed = maybe_parse_json(item)
        if isinstance(parsed, dict):
            stack += reversed([inner for key, inner in parsed.items() if key not in _NOT_TEXT])
        elif isinstance(parsed, list):
            stack += reversed(parsed)
        if isinstance(parsed, str) or (numbers and not isinstance(item, dict | list | None)):
            yield str(item)
