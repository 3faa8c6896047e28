"""The parsers for answers that a grammar has constrained."""

import json

from fullpipe.generation.requests import TokenOutput
from fullpipe.serving.chat.calls import Json, ToolCall
from fullpipe.serving.chat.parsing import Parser, call_deltas
from fullpipe.serving.protocol.errors import ApiError


class _ContentCollector:
    """A parser that wraps another, which separates the reasoning, and keeps all the content that comes out of it."""

    def __init__(self, parser: Parser) -> None:
        self._parser, self.reads_markup = parser, parser.reads_markup
        self._content: list[str] = []

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        deltas = self._parser.feed(text, last, token)
        self._content += [delta["content"] for delta in deltas if "content" in delta]
        return deltas


class JsonCheckingParser(_ContentCollector):
    """A parser that raises ApiError if an answer stops before it is valid JSON or a tool call, unless by length."""

    _has_tool_calls = False

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        deltas = super().feed(text, last, token)
        self._has_tool_calls |= any("tool_calls" in delta for delta in deltas)
        if last and not self._has_tool_calls and not _is_json("".join(self._content)):
            _raise_unless_truncated("".join(self._content), token)
        return deltas


class ForcedCallParser(_ContentCollector):
    """A parser that turns the JSON list which `tool_choice` forced into tool calls. A truncated list stays text."""

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        deltas = [delta for delta in super().feed(text, last, token) if "content" not in delta]
        if not last:
            return deltas
        content = "".join(self._content)
        try:
            return deltas + call_deltas([ToolCall(call["name"], call["arguments"]) for call in json.loads(content)], 0)
        except (ValueError, RecursionError):
            _raise_unless_truncated(content, token)
            return [*deltas, {"content": content}]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)  # Python refuses to convert integers of thousands of digits.
    except (ValueError, RecursionError):
        return False
    return True


def _raise_unless_truncated(content: str, token: TokenOutput | None) -> None:
    """Raises ApiError for an incomplete structured answer, unless `max_tokens` cut it short."""
    if token is None or token.finish_reason == "length":
        return
    message = (
        f"the answer stopped at {content[-60:]!r}, which is neither whole JSON nor a call; "
        "leave out stop and stop_token_ids, or simplify the schema."
    )
    raise ApiError(400, message, "response_format", "invalid_value")
