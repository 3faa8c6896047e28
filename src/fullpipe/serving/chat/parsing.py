"""Streaming parsers that split an answer into a message's content, reasoning and tool calls."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import regex
from transformers.utils.chat_parsing import ResponseParser

from fullpipe.data.chat.messages import REASONING_FIELDS
from fullpipe.generation.requests import TokenOutput
from fullpipe.serving.chat.calls import Json, ToolCall, ToolCallFormat
from fullpipe.serving.chat.filters import ESCAPE, SpecialTokenFilter, WhitespaceTrimmer, any_of
from fullpipe.serving.chat.markup import THINK, AnswerPrefix, ChatMarkup
from fullpipe.serving.chat.response_template import build_response_template


class Parser(Protocol):
    """A streaming parser, which turns the pieces of an answer's text into the deltas of a message."""

    # Whether the text must have special tokens spelled out, the stop token among them.
    reads_markup: bool

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        """Returns the deltas for the next text, which `token` gave. Without a token, all that looks like markup is."""


class CallableTools(NamedTuple):
    """The tools that a request offers, and the format in which the model calls them."""

    format: ToolCallFormat
    parameters: Mapping[str, Any]  # the schema of each tool, by its name
    parallel: bool = True


class PlainParser:
    """A parser that passes all text through as content."""

    reads_markup = False

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        return [{"content": text}] if text else []


def chat_parser(markup: ChatMarkup, prompt: Sequence[int]) -> Parser:
    """Returns the parser for an answer to a chat without tools."""
    return (
        MarkupParser(markup, markup.answer_prefix(prompt))
        if markup.reasoning or markup.response_template
        else PlainParser()
    )


class MarkupParser:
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
        self._template, spelled = _template_and_markup_tokens(
            markup, tools.format if tools else None, separate_reasoning
        )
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

    @property
    def _has_channels(self) -> bool:
        """Whether the format has a header before each part of an answer, as gpt-oss's does."""
        return bool(self._reasoning.content_header)

    def _reset_parser(self, prompt: str) -> None:
        """Starts a new transformers `ResponseParser`, for the answer that follows `prompt`."""
        if self._template.get("start_anchor_pattern") == r"\A":
            prompt = self._reasoning.open if self._prompt_opened else ""
        self._parser = ResponseParser(self._template, prefix=prompt)
        self._pieces: list[str] = []  # all that was fed since the last call
        self._in_call = False

    def feed(self, text: str, last: bool, token: TokenOutput | None = None) -> list[Json]:
        """Returns the message deltas for the next piece of text. `last` flushes all that was held back."""
        stopped = token is not None and token.finish_reason == "stop"
        self._cut_short = token is not None and token.finish_reason == "length"
        stop_text = text if stopped else ""
        if token is not None:
            text = "" if stopped else self._filter.feed(text, token.token)
        deltas = self._parse(text)
        if not last:
            return deltas
        if stopped and self._answered_without_reasoning():
            deltas += self._parse_again_as_answer()
        # Some response templates close a call with the stop token.
        if self._in_call and self._tools and stop_text and stop_text in self._tools.format.close.replace("\\", ""):
            deltas += self._parse(stop_text, stop_text)
        deltas += self._events_to_deltas(self._parser.finalize()[1], stop_text)
        if self._num_calls:
            return deltas
        ending = self._markup.end_of_turn_tags[0] if stopped and self._markup.end_of_turn_tags else ""
        return deltas + self._trimmer.finish(ending.removesuffix(ending.lstrip()))

    def _answered_without_reasoning(self) -> bool:
        """Returns whether the model never closed the reasoning that its prompt opened, as after tuning on answers."""
        return self._may_skip_reasoning and self._reasoning.close not in "".join(self._pieces)

    def _parse_again_as_answer(self) -> list[Json]:
        """Parses the text that was streamed as reasoning once more, and returns it as content and tool calls."""
        answer = "".join(self._pieces)
        deltas = self._events_to_deltas(
            event for event in self._parser.finalize()[1] if event["type"] == "region_chunk"
        )
        self._prompt_opened = self._may_skip_reasoning = False
        self._call_in_reasoning = ""
        self._reset_parser("")
        return deltas + self._parse(answer)

    def _parse(self, text: str, stop_text: str = "") -> list[Json]:
        """Feeds text to transformers' parser, and returns the message deltas for its events."""
        if not text:
            return []
        self._pieces.append(text)
        return self._events_to_deltas(self._parser.feed(text), stop_text)

    def _events_to_deltas(self, events: Iterable[Json], stop_text: str = "") -> list[Json]:
        """Returns the message deltas for the events of transformers' parser, which open, fill and close regions."""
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
        return call_deltas(calls, self._num_calls - len(calls))


def call_deltas(calls: Iterable[ToolCall], first_index: int) -> list[Json]:
    """Returns a delta in OpenAI's format for each tool call, with a new id, numbered from `first_index`."""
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
