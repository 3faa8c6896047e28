"""Converting a tool call's arguments to the types that the tool's JSON schema declares."""

import ast
import json
from contextlib import suppress
from typing import Any

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def typed_argument(text: str, key: str, parameters: dict[str, Any] | None, quoted: bool) -> Any:
    """Returns the value that `text` spells if the schema allows its type for `key`, or else the text itself.

    `quoted` says that the model marked the text as a string, which it then stays wherever a string is allowed.
    """
    root = parameters or {}
    properties = root.get("properties")
    declared = properties.get(key) if isinstance(properties, dict) else None
    types = _allowed_types(declared or root.get("additionalProperties"), root, set())
    if types == {"string"} or (quoted and ("string" in types or not types)):
        return text
    # Some chat templates write values as Python does: `True`, `None`, `['a']`.
    for read in (json.loads, ast.literal_eval):
        with suppress(*_UNREADABLE):
            value = json.loads(json.dumps(read(text.strip()), allow_nan=False))
            if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
                return int(value)
            name = _TYPE_NAMES[type(value)]
            if name != "string" and (not types or name in types or (name == "integer" and "number" in types)):
                return value
    return text


def _allowed_types(schema: Any, root: dict[str, Any], followed: set[str]) -> set[str]:
    """Returns the names of the JSON types that a schema allows, following `$ref`. Empty if it names none."""
    if not isinstance(schema, dict):
        return set()
    types = {name for name in _as_list(schema.get("type")) if isinstance(name, str)}
    constants = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    types |= {_TYPE_NAMES[type(value)] for value in constants}
    if schema.get("nullable") is True:
        types.add("null")
    choices = [choice for union in ("anyOf", "oneOf", "allOf") for choice in _as_list(schema.get(union))]
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in followed:
        followed.add(reference)
        target: Any = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        choices.append(target)
    return types.union(*(_allowed_types(choice, root, followed) for choice in choices))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
