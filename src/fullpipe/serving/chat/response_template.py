"""Building the response template by which transformers splits a streamed answer into regions."""

import re

from fullpipe.data.chat.messages import REASONING_FIELDS
from fullpipe.serving.chat.calls import Json, ToolCallFormat
from fullpipe.serving.chat.markup import TAG, THINK, ChatMarkup

# gpt-oss has more ways to open its content than its chat template writes: a preamble to a call, and a declared format.
_HARMONY_FINAL = "<|channel|>final<|message|>"
_HARMONY_CONTENT = r"<\|channel\|>(?:final|commentary)(?: ?(?:<\|constrain\|>)? ?\w{1,16})?<\|message\|>"
_AS_TEXT = {"content": "text", "content_args": {"strip": False}, "transform": "{content}"}


def build_response_template(markup: ChatMarkup, calls: ToolCallFormat | None, separate_reasoning: bool) -> Json:
    """Returns the model's response template with each region as plain text, so that no output makes parsing fail."""
    declared = calls.enclosing_template if calls else None if markup.reasoning else markup.response_template
    template = _with_text_fields(declared) if declared else _from_chat_template(markup, separate_reasoning)
    if not separate_reasoning:
        template["fields"] = {name: field for name, field in template["fields"].items() if name not in REASONING_FIELDS}
    if calls:
        delimiters = {"open_pattern": f"(?P<opening>{calls.open})", "close_pattern": calls.close}
        parts = {"transform": {"opening": "{opening}", "body": "{content}"}}
        template["fields"]["tool_calls"] = _AS_TEXT | delimiters | parts
    return template


def _from_chat_template(markup: ChatMarkup, separate_reasoning: bool) -> Json:
    """Returns a response template made of the probed tags. The parser is told if the prompt opened the reasoning.

    TRL's templates instead look ahead for the closing tag. That holds back the whole stream, takes quadratic time, and
    turns reasoning that was cut short into content.
    """
    opening, closing, content_header = markup.reasoning or THINK
    skipped = [rf"{re.escape(ending)}(?:\s|{TAG})*\Z" for ending in markup.end_of_turn_tags]
    closings = [re.escape(closing)]
    if content_header and separate_reasoning:
        header = _HARMONY_CONTENT if content_header == _HARMONY_FINAL else re.escape(content_header)
        closings += _truncated_header_patterns(closing)
        skipped += [*closings, header, *_truncated_header_patterns(content_header)]
    if separate_reasoning:
        skipped += _truncated_header_patterns(opening)
    # Later in an answer, `<think>` is only a word.
    start = r"\A\s{0,16}" if opening == THINK.open else ""
    reasoning = {"open_pattern": start + re.escape(opening), "close_pattern": "|".join(closings)}
    content = {"close_pattern": "|".join(skipped)} if skipped else {}
    fields = {"reasoning_content": _AS_TEXT | reasoning, "content": _AS_TEXT | content}
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _truncated_header_patterns(header: str) -> list[str]:
    """Returns the regexes for an answer that ends within a channel's header, past the header's first tag."""
    first_tag = re.match(TAG, header)
    ends = range(first_tag.end(), len(header)) if first_tag else ()
    return [rf"{re.escape(header[:end])}\Z" for end in ends]


def _with_text_fields(template: Json) -> Json:
    """Returns the response template with all its fields parsed as plain text, and without its tool calls."""
    delimiters = ("open", "open_pattern", "close", "close_pattern")
    fields = {
        name: _AS_TEXT | {key: field[key] for key in delimiters if key in field}
        for name, field in template["fields"].items()
        if name != "tool_calls"
    }
    return template | {"fields": {"content": _AS_TEXT} | fields}
