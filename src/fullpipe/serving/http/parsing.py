"""From an answer's text to a message's content, reasoning and tool calls, piece by piece."""

import json
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from fullpipe.models import compat

Json = dict[str, Any]

_FIELDS = {"content": "content", "thinking": "reasoning_content", "reasoning_content": "reasoning_content"}
# For a model with no template of its own whose chat template has these tags, as Hermes' has.
_TAGGED_CALL = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
_TAGGED = {
    "start_anchor_pattern": r"\Z",
    "fields": {"content": {}, "thinking": {"open": "<think>", "close": "</think>"}, "tool_calls": _TAGGED_CALL},
}


class Parser(Protocol):
    """Each call gives deltas of a message."""

    def feed(self, text: str, last: bool, token: Any = None) -> list[Json]: ...


def response_template(tokenizer: PreTrainedTokenizerBase, model_type: str) -> Json | None:
    tagged = any(tag in str(tokenizer.chat_template) for tag in ("<tool_call>", "<think>"))
    return compat.response_template(tokenizer, model_type) or (_TAGGED if tagged else None)


class Plain:
    def feed(self, text: str, last: bool, token: Any = None) -> list[Json]:
        return [{"content": text}] if text else []


class ForcedCalls:
    """A grammar has made the answer a list of calls. One that was cut short stays text."""

    def __init__(self) -> None:
        self._text = ""

    def feed(self, text: str, last: bool, token: Any = None) -> list[Json]:
        self._text += text
        try:
            return _calls(json.loads(self._text), 0) if last else []
        except ValueError:
            return [{"content": self._text}]


class ByTemplate:
    """transformers' parser. From a call that it cannot read onwards, the answer stays text."""

    def __init__(
        self, tokenizer: Any, template: Json, prompt: Sequence[int], tools: list[Json] | None, several: bool
    ) -> None:
        self._several = several
        self._parser = tokenizer.get_response_parser(template, prefix=list(prompt), **{"tools": tools} if tools else {})
        self._unshown, self._calls = "", 0

    def feed(self, text: str, last: bool, token: Any = None) -> list[Json]:
        self._unshown += text
        if self._parser is not None:
            try:
                events = self._parser.feed(text)
                return self._deltas([*events, *(self._parser.finalize()[1] if last else ())])
            except (ValueError, KeyError, TypeError, AttributeError):
                self._parser = None
        text, self._unshown = self._unshown, ""
        return Plain().feed(text, last)

    def _deltas(self, events: Iterable[Json]) -> list[Json]:
        deltas, rest = [], self._unshown
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in _FIELDS:
                deltas.append({_FIELDS[event["field"]]: event["text"]})
                rest = rest.partition(event["text"])[2]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                deltas += (made := _calls(event["value"], self._calls)[: None if self._several else 1 - self._calls])
                self._calls, rest = self._calls + len(made), ""
        self._unshown = rest
        return deltas


def _calls(value: Any, first: int) -> list[Json]:
    deltas = []
    for index, call in enumerate(value if isinstance(value, list) else [value], first):
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        made = {"name": str(function["name"]), "arguments": text}
        deltas.append(
            {
                "tool_calls": [
                    {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": made}
                ]
            }
        )
    return deltas
