"""The response templates of transformers and TRL for tool calls, adjusted where they would lose something."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import parse_response

from fullpipe.serving.chat.arguments import typed_argument

Json = dict[str, Any]

_PYTHON_CALLS = (r"<\|tool_call_start\|>", r"<\|tool_call_end\|>")
# The last quote of whole JSON is never an escaped one.
_NOT_AFTER_ESCAPED_QUOTE = r'(?<![^\\](?:\\\\)*\\"[^"]*)'

# Parts of the libraries' patterns, and what takes their place.
_ADJUSTMENTS = {
    # A tool's name may have dashes and dots.
    r"(?P<name>\w+)": r"(?P<name>[\w.-]+)",
    # Qwen3.5, Qwen3-Coder and Nemotron put one newline on each side of a value. Other white space is the value's own.
    r">\s*(?P<value>.*?)\s*</parameter>": r">\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    r"(?P<value>.*?)</arg_value>": r"(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
    # LFM2.5's first templates do not escape quotes, so a string ends only where its argument does. Lists nest freely.
    r"(?P<key>\w+)=(?P<value>'[^']*'|": (
        r"""(?P<key>[\w.-]+)=(?P<value>(?:'.*?'|".*?")(?=,\s*[\w.-]+=|\Z)|"""
        r"""(?P<nested>[\[{](?:[^\[\]{}'"]|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?&nested))*+[\]}])|"""
    ),
    r"(?=,\s*\w+\()": r"(?=,\s*[\w.-]+\((?:[\w.-]+=|\)))",
    # Llama 3 may start a call with a tag or a type, and ends it with either of two stop tokens.
    r'\{"name":': r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":',
    r"\}<\|eot_id\|>": r"\}\s*(?:<\|eo[tm]_id\|>|\Z)",
    # gpt-oss itself writes the recipient after the channel, though its chat template writes it before.
    r"to=functions\.(?P<name>\S+?)<\|channel\|>commentary\s+json<\|message\|>": (
        r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+)"
        r"(?:<\|channel\|>|<\|constrain\|>|[\w ]){0,32}<\|message\|>"
    ),
    r"<\|call\|>": r"(?:<\|call\|>|\Z)",
    # A stream must not close DeepSeek's last call in the middle of the tag that follows it.
    "(?:<\uff5ctool\u2581calls\u2581end\uff5c>)?": (
        "(?:<\uff5ctool\u2581calls\u2581end\uff5c>|(?=<\uff5ctool\u2581call\u2581begin|<\uff5cend|[^<\\s]|\\Z))"
    ),
}


class ToolCall(NamedTuple):
    name: str
    arguments: Json | str


@dataclass(frozen=True, eq=False)
class ToolCallFormat:
    """A model's syntax for tool calls: the patterns `open` and `close` find them, and `field` parses them."""

    open: str
    close: str
    field: Json
    # The other fields of the tokenizer's own response template, where the calls cannot be found without them.
    enclosing_template: Json | None = None
    # Whether quoted strings have Python's escapes, which `field` leaves as they are.
    escapes: bool = False

    def parse(self, text: str, parameters: Mapping[str, Any]) -> list[ToolCall]:
        """Returns the tool calls in `text`, or none if any part is unreadable. `parameters` has each tool's schema."""
        template = {"start_anchor_pattern": r"\A", "fields": {"tool_calls": self.field}}
        try:
            found = parse_response(self._as_lax_json(text), template, prefix="").get("tool_calls", [])
            untyped = map(_as_call, _flatten(found))
            calls = [ToolCall(name, self._typed_arguments(given, parameters.get(name))) for name, given in untyped]
        except (ValueError, KeyError, TypeError, AttributeError, SyntaxError, RecursionError):
            return []
        return [] if self._drops_text(text) else calls

    def _as_lax_json(self, text: str) -> str:
        """Returns the text with bare keys quoted and `None` as `null`. Gemma 4 writes those, and transformers fails."""
        options = self.field.get("content_args", {})
        if not (options.get("unquoted_keys") and options.get("string_delims")):
            return text
        quote = options["string_delims"][0][0]
        parts = text.split(quote)
        for index in range(0, len(parts), 2):
            with_keys = regex.sub(r'(?<=[{,])\s*+([^{}\[\],"]+):', r'"\1":', parts[index])
            parts[index] = regex.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", with_keys)
        return str(quote.join(parts))

    def _typed_arguments(self, arguments: Json | str, schema: Json | None) -> Json | str:
        if isinstance(arguments, str):
            return arguments
        as_text = self.field.get("content") == "xml-inline" and "value_parser_by" not in self.field["content_args"]
        has_quotes = as_text and self.open == _PYTHON_CALLS[0]
        typed = {}
        for key, value in arguments.items():
            if has_quotes and value[:1] in ("'", '"'):
                string = ast.literal_eval(value) if self.escapes else value[1:-1]
                typed[key] = typed_argument(string, key, schema, quoted=True)
            else:
                typed[key] = typed_argument(value, key, schema, quoted=not as_text) if isinstance(value, str) else value
        return typed

    def _drops_text(self, text: str) -> bool:
        """Returns whether a call has words outside its arguments' tags, which transformers would silently skip."""
        if self.field.get("content") != "xml-inline":
            return False
        call = f"(?:{delimiter_pattern(self.field, 'open')})(?P<body>.*?)(?:{delimiter_pattern(self.field, 'close')})"
        bodies = (match["body"] for match in regex.finditer(call, text, regex.DOTALL))
        rests = (regex.sub(self.field["content_args"]["tag_pattern"], "", body, flags=regex.DOTALL) for body in bodies)
        return any(regex.search(r"\w", regex.sub(r"</[^<>]+>", "", rest)) for rest in rests)


def tool_call_formats(response_template: Json) -> Iterator[ToolCallFormat]:
    """Yields the tool call formats that a response template offers, the more exact first."""
    if not (given := response_template.get("fields", {}).get("tool_calls")) or not delimiter_pattern(given, "open"):
        return
    opening, closing = (_adjust_pattern(delimiter_pattern(given, side) or r"\Z") for side in ("open", "close"))
    field: Json = {key: value for key, value in given.items() if key not in ("open", "close", "join")}
    if field.get("content") == "xml-inline":
        # Only the tool's schema says whether `1` is a number, so no parser may guess it first.
        options = dict(field.get("content_args", {}))
        options["tag_pattern"] = _adjust_pattern(options.get("tag_pattern", ""))
        if "value_parser_by" not in options:
            options.pop("value_parser", None)
        field["content_args"] = options
        if "<function=" in opening and "</function>" not in closing:
            closing = rf"</function>\s*{closing}"
    elif opening == "<tool_call>":
        # The same tags in prose, or in a string of the call, are only text.
        opening = rf"{opening}(?=\s{{0,16}}[\[{{])"
        closing = rf"(?<=[\]}}])\s{{0,16}}{closing}{_NOT_AFTER_ESCAPED_QUOTE}"
    field |= {"repeats": True, "open_pattern": opening, "close_pattern": closing}
    if _PYTHON_CALLS[0] not in opening:
        yield ToolCallFormat(opening, closing, field)
        return
    # TRL finds LFM2's later calls by their commas, which prose has too, so the whole list is found first.
    as_list = {"open_pattern": _PYTHON_CALLS[0], "close_pattern": _PYTHON_CALLS[1], "content": "python-call-list"}
    yield ToolCallFormat(*_PYTHON_CALLS, as_list)
    yield ToolCallFormat(*_PYTHON_CALLS, field)
    yield ToolCallFormat(*_PYTHON_CALLS, field, escapes=True)  # transformers 5.17 has no `python-call-list`.


def delimiter_pattern(field: Json, side: str) -> str:
    """Returns a template field's delimiter on the `side` "open" or "close" as a regex, or "" if it has none."""
    literals = field.get(side) or []
    escaped = map(regex.escape, [literals] if isinstance(literals, str) else literals)
    return str(field.get(f"{side}_pattern") or "|".join(escaped))


def _adjust_pattern(pattern: str) -> str:
    """Returns a library's regex with `_ADJUSTMENTS` applied, and without its surrounding white space."""
    # White space around a call is left to the content, which trims it and keeps it around a call that fails.
    pattern = pattern.removeprefix(r"\s*").removeprefix(r"\n?").removesuffix(r"\s*")
    for part, replacement in _ADJUSTMENTS.items():
        pattern = pattern.replace(part, replacement)
    # An unfinished delimiter is scanned again for each new token, so a name's length needs a limit.
    return str(regex.sub(r"(?<=\(\?P<name>\[[^\]]+\])\+(?=\))", "{1,256}", pattern))


def _flatten(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flatten(item)] if isinstance(value, list) else [value]


def _as_call(call: Json) -> ToolCall:
    """Returns a parsed JSON object as a tool call. Raises ValueError if it has the wrong fields."""
    function = call.get("function", call)
    others = function.keys() - {"name", "id", "type"}
    if len(others) > 1 or not others <= {"arguments", "parameters"}:
        raise ValueError("the call has unknown fields")
    arguments = function[others.pop()] if others else {}
    if not isinstance(function["name"], str) or not isinstance(arguments, dict | str):
        raise ValueError("the call has no name or no arguments")
    return ToolCall(function["name"], arguments)
