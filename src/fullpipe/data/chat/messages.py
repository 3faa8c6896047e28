"""Normalizes messages in OpenAI's and ShareGPT's formats to the shape that chat templates read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fullpipe.data.fields import (
    is_blank,
    maybe_parse_json,
    normalize_keys,
    normalize_name,
    pop_train_flags,
    read_objects,
    read_string,
)
from fullpipe.data.media import is_media_part, media_error, refuse_media_fields
from fullpipe.errors import FullpipeError

Message = dict[str, Any]

_USUAL_ROLES = ("system", "user", "assistant")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ParsedMessages(NamedTuple):
    """Normalized messages, the indices of those that are excluded from the loss, and notes for the user."""

    messages: list[Message]
    masked: set[int]
    notes: list[str]


def read_messages(given: object, where: str) -> ParsedMessages:
    """Normalizes a list of messages, which may be spelled in JSON. Raises FullpipeError for a malformed one."""
    records = maybe_parse_json(given)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise FullpipeError(f"{where}: messages must be a list of objects with role and content, not {given!r:.60}.")
    parsed = ParsedMessages([], set(), [])
    legacy = False  # whether OpenAI's old `function_call` has occurred
    for index, record in enumerate(records):
        location = f"{where}, message {index + 1}"
        if is_plain(record) and record["role"] in _USUAL_ROLES:
            content = read_string(record["content"], "content", location)
            parsed.messages.append({"role": record["role"], "content": content})
            continue
        fields = normalize_keys(record, location, ("role", "content"))
        # Parquet gives every message the fields of all others, as nulls.
        fields = {key: value for key, value in fields.items() if value is not None}
        flags = pop_train_flags(fields)
        legacy = legacy or not is_blank(fields.get("function_call"))
        weight = fields.pop("weight", None)
        if not is_blank(weight):
            raise FullpipeError(f"{location}: the weight is {weight!r:.60}; give 1 to learn the message, or 0 not to.")
        refuse_media_fields(fields, location)
        message = _read_message(fields, location)
        if legacy and message["role"] == "function":
            message["role"] = "tool"
        if not all(flags.values()):
            parsed.masked.add(index)
        if message["role"] == "assistant":
            parsed.notes.extend(f"an answer is not learned, as its {name!r} says" for name in flags if not flags[name])
        elif flags and all(flags.values()):
            parsed.notes.append(f"a {message['role']} message is marked to be learned, but only answers are")
        parsed.messages.append(message)
    return parsed


def is_plain(message: Message) -> bool:
    """Returns whether a message has a role and a text, and nothing else."""
    return len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str


def as_function(function: Mapping[str, Any]) -> dict[str, Any]:
    """Wraps a bare tool or tool call as OpenAI does: {"type": "function", "function": ...}."""
    if "function" in function or "name" not in function:
        return dict(function)
    inner = {key: value for key, value in function.items() if key not in ("type", "id")}
    return {"type": "function", "function": inner} | {key: function[key] for key in ("id",) if key in function}


def _read_message(fields: dict[str, Any], where: str) -> Message:
    for name, other in (("role", "from"), ("content", "value")):
        if name not in fields and other in fields:
            fields[name] = fields.pop(other)
    given = fields.pop("role", None)
    role = _ROLE_ALIASES.get(normalize_name(given), normalize_name(given))
    if role not in _ROLES:
        raise FullpipeError(f"{where}: the role is {given!r:.60}; use one of {', '.join(_ROLES)}.")
    if not fields.keys() & {"content", "tool_calls", "function_call", *REASONING_FIELDS}:
        raise FullpipeError(f"{where}: it has no content; give each message a role and content.")
    legacy = fields.pop("content" if normalize_name(given) == "function_call" else "function_call", None)
    calls = read_objects(fields.pop("tool_calls", None), "tool_calls", where)
    if calls := calls + list(map(as_function, read_objects(legacy, "a function_call", where))):
        fields["tool_calls"] = calls
    content = fields.pop("content", None)
    has_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    is_result = role in ("tool", "function", "ipython") and isinstance(content, dict | list)
    if has_parts and (not is_result or all(part["type"] in _TEXT_PARTS or is_media_part(part) for part in content)):
        content, reasoning = _join_parts(content, where)
        if reasoning:
            earlier = read_string(fields.get("reasoning_content"), "reasoning_content", where)
            fields["reasoning_content"] = earlier + reasoning
    elif not is_result:  # a tool's result may be any JSON
        content = read_string(content, "content", where)
    return {"role": role, "content": content, **dict(sorted(fields.items()))}


def _join_parts(parts: list[dict[str, Any]], where: str) -> tuple[str, str]:
    """Returns the text and the reasoning in a list of content parts."""
    text, reasoning = list[str](), list[str]()
    for part in parts:
        if is_media_part(part):
            raise media_error(where, f"it has a part of type {part['type']!r}")
        keys = [key for key in ("text", "value", "content", "thinking") if part.get(key) is not None]
        if part["type"] not in (*_TEXT_PARTS, "thinking", "reasoning") or not (len(keys) == 1 or "text" in part):
            raise FullpipeError(
                f'{where}: a part of content must be {{"type": "text", "text": ...}}, not {part!r:.60}.'
            )
        (text if part["type"] in _TEXT_PARTS else reasoning).extend(read_string(part[key], key, where) for key in keys)
    return "".join(text), "".join(reasoning)
