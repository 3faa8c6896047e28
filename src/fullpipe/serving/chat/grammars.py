"""Writing the grammar of a constrained answer, in llguidance's dialect of Lark.

start: reasoning? (JSON | calls)
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import regex

from fullpipe.serving.chat.calls import Json, ToolCallFormat
from fullpipe.serving.chat.filters import any_of
from fullpipe.serving.chat.markup import TAG, THINK, AnswerPrefix, ChatMarkup
from fullpipe.serving.chat.parsing import CallableTools
from fullpipe.serving.chat.probes import NAME, NO_PARAMETERS, probe_answer, probe_call

# With free white space, a weak model fills its answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEWLINES = r"/\n{1,2}/?"
_ARGUMENTS = {"zq7key": "zq7value"}
# With any of these keywords, a schema has its own say on arguments that `properties` does not list.
_OTHER_ARGUMENTS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}
_HERMES_CALL = f'<tool_call>\n{{"name": "{NAME}", "arguments": {json.dumps(_ARGUMENTS)}}}\n</tool_call>'
# gpt-oss itself writes the recipient after the channel, though its chat template writes it before.
_HARMONY_CALL = f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{json.dumps(_ARGUMENTS)}"


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': _LAYOUT, **schema})}"


def regex_rule(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, '')}/"


def call_list_rule(parameters: Mapping[str, Any], parallel: bool) -> str:
    """Returns the rule for a JSON list of tool calls, which suits any model. `parameters` has each tool's schema."""
    calls = []
    for name, schema in parameters.items():
        start = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
        calls.append(f'{json.dumps(start)} {json_rule(_arguments_schema(schema))} "}}"')
    more = ' (", " listed_call)*' if parallel else ""
    return f'"[" listed_call{more} "]"\nlisted_call: {" | ".join(calls)}'


class GrammarWriter:
    """The builder of one grammar, which puts the model's reasoning and tool call markup around a content rule."""

    def __init__(self, markup: ChatMarkup) -> None:
        self._markup = markup
        self._rules: list[str] = []

    def write(self, content: str, prefix: AnswerPrefix, may_reason: bool, tools: CallableTools | None) -> str:
        """Returns a grammar for any reasoning, followed by `content`, or by calls to `tools` in the model's markup."""
        opening, closing, content_header = self._markup.reasoning or THINK
        gap = "" if content_header else _NEWLINES
        if prefix.reasoning == "open":
            start = f"{self._text_until(closing) if may_reason else self._literal(closing)} {gap}"
        elif prefix.reasoning == "unopened" and may_reason and self._markup.reasoning:
            newline = "" if content_header else r'"\n"?'
            start = f"({newline} {self._literal(opening)} {self._text_until(closing)} {gap})?"
        else:
            start = ""
        if prefix.continues and prefix.reasoning == "closed":
            content_header = ""
        choices = [f"{self._literal(content_header)} content", *(self._call_alternatives(tools) if tools else ())]
        return "\n".join([f"start: {start} ({' | '.join(choices)})", f"content: {content}", *self._rules])

    def _call_alternatives(self, tools: CallableTools) -> list[str]:
        """Returns a grammar expression for each way in which the model writes its tool calls."""
        written = self._example_call(tools.format)
        examples = [written, _HARMONY_CALL] if "to=functions." in written else [written]
        rules = [self._add_rule(self._call_rule(example, tools.parameters)) for example in examples]
        return [f"{rule} ({_NEWLINES} {rule})*" if tools.parallel else rule for rule in rules]

    def _example_call(self, calls: ToolCallFormat) -> str:
        """Returns one dummy tool call as the chat template writes it, without a stop token."""
        template = self._markup.tool_template
        text = probe_answer(template, tool_calls=[probe_call(NAME, _ARGUMENTS)]) if template else ""
        found = regex.search(f"(?:{calls.open}).*?(?:{calls.close})", text, regex.DOTALL)
        if found is None:
            return _HERMES_CALL
        return re.sub(rf"(?:{any_of(self._markup.end_of_turn_tags).pattern})\Z", "", found[0])

    def _call_rule(self, example: str, parameters: Mapping[str, Any]) -> str:
        """Returns the rule for a call shaped like `example`, to any tool. JSON arguments must follow its schema."""
        with suppress(ValueError):
            # Llama's call starts as any JSON does, and llguidance's lexer would not turn back from a literal `{"`.
            whole = json.loads(example)
            return " | ".join(json_rule(_call_schema(whole, name, schema)) for name, schema in parameters.items())
        before, arguments, after = example.partition(json.dumps(_ARGUMENTS))
        if arguments:
            starts = [self._literal(before.replace(NAME, name)) for name in parameters]
            rules = [json_rule(_arguments_schema(schema)) for schema in parameters.values()]
            end = self._literal(after)
            return " | ".join(f"{start} {rule} {end}" for start, rule in zip(starts, rules, strict=True))
        before, _, after = example.partition(NAME)
        separator = "" if after.startswith("<") else after[0]
        names = " | ".join(self._literal(before + name + separator) for name in parameters)
        *inner_tags, closing = re.findall(TAG, after) or [after[-1]]
        return f"({names}) {self._text_until(closing, inner_tags)}"

    def _text_until(self, closing: str, inner_tags: Sequence[str] = ()) -> str:
        """Returns an expression for any text through `closing`. Added tokens in `inner_tags` may occur within it."""
        added = self._markup.added_tokens
        first, *_ = self._split_added_tokens(closing)
        text = f"TEXT{len(self._rules)}"
        if first in added:
            self._rules.append(f"{text}: /(?s:.+)/ & ~(/(?s:.*)/ {json.dumps(first)} /(?s:.*)/)")
        else:
            self._rules.append(f"{text}: /(?s:.*)/")
        tokens = " | ".join(self._literal(tag) for tag in dict.fromkeys(inner_tags) if tag in added)
        earlier = f"({text}? ({tokens}))*" if tokens else ""
        if first in added:
            return f"{earlier} {text}? {self._literal(closing)}"
        lazy = self._add_rule(f"{text} {json.dumps(first)}", "[lazy]")
        return f"{earlier} {lazy} {self._literal(closing.removeprefix(first))}"

    def _literal(self, text: str) -> str:
        """Returns an expression for exactly this text. Added tokens appear by id, since no pattern matches them."""
        added = self._markup.added_tokens
        pieces = self._split_added_tokens(text)
        return " ".join(f"<[{added[piece]}]>" if piece in added else json.dumps(piece) for piece in pieces)

    def _split_added_tokens(self, text: str) -> list[str]:
        """Returns the added tokens in a text and the runs of text between them, in order."""
        tags = any_of([tag for tag in re.findall(TAG, text) if tag in self._markup.added_tokens])
        return [piece for piece in re.split(f"({tags.pattern})", text) if piece]

    def _add_rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _arguments_schema(parameters: Json | None) -> Json:
    """Returns a tool's schema, closed to arguments that it does not list unless it says that there may be others."""
    schema = {"type": "object", **(parameters or NO_PARAMETERS)}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or schema.keys() & _OTHER_ARGUMENTS:
        return schema
    return schema | {"additionalProperties": False} if all(str(name) in listed for name in required) else schema


def _call_schema(example: Json, name: str, parameters: Json | None) -> Json:
    """Returns the JSON schema of a call to the tool `name`, with the same fields as `example`."""
    arguments = _arguments_schema(parameters)
    # References start at the root.
    definitions: Json = {key: arguments.pop(key) for key in ("$defs", "definitions") if key in arguments}
    properties = {
        key: arguments if value == _ARGUMENTS else {"const": name if value == NAME else value}
        for key, value in example.items()
    }
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed, **definitions}
