"""Parsers for answers that a grammar has constrained. Each wraps the parser that sets the reasoning apart."""

import json

from fullpipe.generation.requests import TokenOutput
from fullpipe.serving.chat.calls import Json, ToolCall
from fullpipe.serving.chat.parsing import Parser, call_deltas
from fullpipe.serving.protocol.errors import ApiError


class JsonCheckingParser:
    """An answer that stops must be JSON or a call. Only `max_tokens` may leave it unfinished."""

    def __init__(self, parser: Parser) -> None:
        self._parser, self.reads_markup = parser, parser.reads_markup
        self._content: list[str] = []
        self._called = False

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        deltas = self._parser.feed(text, last, token)
        self._content += [delta["content"] for delta in deltas if "content" in delta]
        self._called |= any("tool_calls" in delta for delta in deltas)
        if last and not self._called and not _is_json(content := "".join(self._content)):
            _raise_unless_truncated(content, token)
        return deltas


class ForcedCallParser:
    """The content is a JSON list of calls. One that `max_tokens` cut short stays text."""

    def __init__(self, parser: Parser) -> None:
        self._parser, self.reads_markup = parser, parser.reads_markup
        self._content: list[str] = []

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        deltas = self._parser.feed(text, last, token)
        self._content += [delta["content"] for delta in deltas if "content" in delta]
        deltas = [delta for delta in deltas if "content" not in delta]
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
    if token is None or token.finish_reason == "length":
        return
    message = (
        f"the answer stopped at {content[-60:]!r}, which is neither whole JSON nor a call; "
        "leave out stop and stop_token_ids, or simplify the schema."
    )
    raise ApiError(400, message, "response_format", "invalid_value")
