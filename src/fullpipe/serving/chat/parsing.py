"""Streaming parsers that split an answer into a message's content, reasoning and tool calls."""

import json
import uuid
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import ResponseParser

from fullpipe.data.chat.messages import REASONING_FIELDS
from fullpipe.generation.requests import TokenOutput
from fullpipe.serving.chat.calls import Json, ToolCall, ToolCallFormat
from fullpipe.serving.chat.filters import ESCAPE, SpecialTokenFilter, WhitespaceTrimmer, any_of
from fullpipe.serving.chat.markup import THINK, AnswerPrefix, ChatMarkup
from fullpipe.serving.chat.response_template import build_response_template
from fullpipe.serving.protocol.errors import ApiError


class Parser:
    """A streaming parser, which turns an answer's text into the deltas of a message. This base makes it all content."""

    reads_markup = False  # whether the text must have special tokens spelled out, the stop token among them

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        """Returns the deltas for the text of `token`. With no token, text that spells markup counts as markup."""
        return [{"content": text}] if text else []


class CallableTools(NamedTuple):
    """The tools that a request offers, and the format in which the model calls them."""

    format: ToolCallFormat
    parameters: Mapping[str, Any]  # the schema of each tool, by its name
    parallel: bool = True


class MarkupParser(Parser):
    """A parser of reasoning and tool calls, built on transformers' `ResponseParser`. A bad call stays text."""

    reads_markup = True

    def __init__(
        self,
        markup: ChatMarkup,
        prefix: AnswerPrefix,
        tools: CallableTools | None = None,
        separate_reasoning: bool = True,
        keep_special_tokens: bool = False,
    ) -> None:
        self._markup, self._tools = markup, tools
        self._reasoning = markup.reasoning or THINK
        self._has_channels = bool(self._reasoning.content_header)  # a header before each part, as in gpt-oss
        calls = tools.format if tools else None
        self._template, spelled = _template_and_markup_tokens(markup, calls, separate_reasoning)
        self._filter = SpecialTokenFilter(markup.special_tokens, spelled, keep_special_tokens)
        self._stray_tags = any_of(spelled if separate_reasoning and not keep_special_tokens else ())
        self._prompt_opened = separate_reasoning and prefix.reasoning == "open"
        self._may_skip_reasoning = self._prompt_opened and not prefix.continues
        self._trimmer = WhitespaceTrimmer()
        if prefix.continues:
            self._trimmer.started_fields.add("reasoning_content" if self._prompt_opened else "content")
        self._trimmer.after_markup = prefix.reasoning == "closed" and prefix.text.endswith(self._reasoning.close)
        self._call_in_reasoning = ""  # the reasoning from the start of what may be a call
        self._num_calls = 0
        self._cut_short = False
        self._reset_parser(prefix.text)

    def _reset_parser(self, prompt: str) -> None:
        if self._template.get("start_anchor_pattern") == r"\A":
            prompt = self._reasoning.open if self._prompt_opened else ""
        self._parser = ResponseParser(self._template, prefix=prompt)
        self._pieces: list[str] = []  # all that was fed since the last call
        self._in_call = False

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        stopped = token is not None and token.finish_reason == "stop"
        self._cut_short = token is not None and token.finish_reason == "length"
        stop_text = text if stopped else ""
        if token is not None:
            text = "" if stopped else self._filter.feed(text, token.token)
        deltas = self._parse(text)
        if not last:
            return deltas
        # A model that was tuned on bare answers never closes the reasoning that its prompt opened.
        if stopped and self._may_skip_reasoning and self._reasoning.close not in "".join(self._pieces):
            deltas += self._parse_again_as_answer()
        # Some response templates close a call with the stop token.
        if self._in_call and self._tools and stop_text and stop_text in self._tools.format.close.replace("\\", ""):
            deltas += self._parse(stop_text, stop_text)
        deltas += self._events_to_deltas(self._parser.finalize()[1], stop_text)
        if self._num_calls:
            return deltas
        ending = self._markup.end_of_turn_tags[0] if stopped and self._markup.end_of_turn_tags else ""
        return deltas + self._trimmer.finish(ending.removesuffix(ending.lstrip()))

    def _parse_again_as_answer(self) -> list[Json]:
        """Parses the text that was streamed as reasoning once more, and returns it as content and tool calls."""
        answer = "".join(self._pieces)
        _, events = self._parser.finalize()
        deltas = self._events_to_deltas(event for event in events if event["type"] == "region_chunk")
        self._prompt_opened = self._may_skip_reasoning = False
        self._call_in_reasoning = ""
        self._reset_parser("")
        return deltas + self._parse(answer)

    def _parse(self, text: str, stop_text: str = "") -> list[Json]:
        if not text:
            return []
        self._pieces.append(text)
        return self._events_to_deltas(self._parser.feed(text), stop_text)

    def _events_to_deltas(self, events: Iterable[Json], stop_text: str = "") -> list[Json]:
        deltas = []
        for event in events:
            kind, field = event["type"], "reasoning_content" if event["field"] in REASONING_FIELDS else event["field"]
            if field == "tool_calls":
                self._in_call = kind != "region_close"
                if kind == "region_close":
                    deltas += self._close_call(event["value"]["opening"] + event["value"]["body"], stop_text)
            elif kind == "region_chunk" and field == "reasoning_content":
                deltas += self._text_deltas(field, self._reasoning_before_call(event["text"]))
            elif kind == "region_chunk":
                deltas += self._text_deltas("content", event["text"])
            elif kind == "region_open" and self._has_channels:
                self._trimmer.start_line(field)
            elif kind == "region_close" and field == "reasoning_content":
                deltas += self._text_deltas(field, self._call_in_reasoning)
                self._call_in_reasoning = ""
                self._trimmer.after_markup |= not self._has_channels
        return deltas

    def _text_deltas(self, field: str, text: str) -> list[Json]:
        """Returns the deltas for text of the content or the reasoning, without stray markup tokens."""
        return self._trimmer.add(field, self._stray_tags.sub("", text))

    def _reasoning_before_call(self, reasoning: str) -> str:
        """Returns the reasoning before any tool call. The rest is held back until the model closes its reasoning."""
        if not (self._tools and self._may_skip_reasoning):
            return reasoning
        text = self._call_in_reasoning + reasoning
        found = regex.search(self._tools.format.open, text, regex.DOTALL, partial=True)
        start = found.start() if found else len(text)
        self._call_in_reasoning = text[start:]
        return text[:start]

    def _close_call(self, text: str, stop_text: str) -> list[Json]:
        """Returns the deltas for a call's `text`, which lacks its closing delimiter: tool calls, or else content."""
        assert self._tools is not None
        fed = "".join(self._pieces)
        end = fed.find(text) + len(text)
        closing = regex.compile(self._tools.format.close, regex.DOTALL).match(fed, end)
        text += closing[0] if closing else ""
        # JSON shows by itself that it is whole, so a model may leave out the tag, or a stop string may have cut it off.
        is_whole = closing or (self._tools.format.field.get("content") == "json" and not self._cut_short)
        calls = self._tools.format.parse(text, self._tools.parameters) if is_whole else []
        self._pieces = [fed[end:]]
        self._may_skip_reasoning = False
        if not calls:
            return self._trimmer.add("content", text.removesuffix(stop_text))
        self._trimmer.after_markup = True
        calls = calls if self._tools.parallel else calls[: 1 - self._num_calls]
        self._num_calls += len(calls)
        return _call_deltas(calls, self._num_calls - len(calls))


class ConstrainedParser(Parser):
    """A parser for an answer that must be JSON or calls. It raises ApiError if one ends early, unless by length.

    `parser` separates the reasoning. With `forces_calls`, the content is the JSON list of calls that `tool_choice`
    forced, and becomes tool calls. A truncated list stays text.
    """

    def __init__(self, parser: Parser, forces_calls: bool) -> None:
        self._parser, self.reads_markup = parser, parser.reads_markup
        self._forces_calls = forces_calls
        self._content: list[str] = []
        self._has_tool_calls = False

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        deltas = self._parser.feed(text, last, token)
        self._content += [delta["content"] for delta in deltas if "content" in delta]
        self._has_tool_calls |= any("tool_calls" in delta for delta in deltas)
        if self._forces_calls:
            deltas = [delta for delta in deltas if "content" not in delta]
        if not last:
            return deltas
        content = "".join(self._content)
        try:
            if self._forces_calls:
                deltas += _call_deltas([ToolCall(call["name"], call["arguments"]) for call in json.loads(content)], 0)
            elif not self._has_tool_calls:
                json.loads(content, parse_int=str)  # Python refuses to convert integers of thousands of digits.
        except (ValueError, RecursionError):
            if token is not None and token.finish_reason != "length":
                message = (
                    f"the answer stopped at {content[-60:]!r}, which is neither whole JSON nor a call; "
                    "leave out stop and stop_token_ids, or simplify the schema."
                )
                raise ApiError(400, message, "response_format", "invalid_value") from None
            if self._forces_calls:
                deltas.append({"content": content})
        return deltas


def _call_deltas(calls: Iterable[ToolCall], first_index: int) -> list[Json]:
    deltas = []
    for index, (name, arguments) in enumerate(calls, first_index):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        # An escape such as \ud83d may have given half of a character, which UTF-8 cannot hold.
        function = {"name": name, "arguments": text.replace(ESCAPE, "").encode(errors="backslashreplace").decode()}
        call = {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        deltas.append({"tool_calls": [call]})
    return deltas


@lru_cache(maxsize=16)
def _template_and_markup_tokens(
    markup: ChatMarkup, calls: ToolCallFormat | None, separate_reasoning: bool
) -> tuple[Json, frozenset[str]]:
    """Returns the response template for these options, and the special tokens that are part of its markup."""
    template = build_response_template(markup, calls, separate_reasoning)
    described = [template, markup.reasoning or THINK, calls.field if calls else None]
    text = json.dumps(described, ensure_ascii=False).replace("\\", "")
    return template, frozenset(token for token in markup.special_tokens.values() if token and token in text)
