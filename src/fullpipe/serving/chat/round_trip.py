"""Choosing how to parse a model's tool calls, by parsing calls that its own chat template has rendered."""

from collections.abc import Iterator
from dataclasses import replace

from fullpipe.data.chat.template import ChatTemplate
from fullpipe.data.fields import maybe_parse_json
from fullpipe.extras import require_extra
from fullpipe.models import compat
from fullpipe.serving.chat import probes
from fullpipe.serving.chat.calls import Json, ToolCallFormat, tool_call_formats
from fullpipe.serving.chat.markup import THINK, AnswerPrefix, ChatMarkup
from fullpipe.serving.chat.parsing import CallableTools, MarkupParser
from fullpipe.serving.chat.probes import CONTENT, NAME, OTHER_NAME, THOUGHT, probe_answer, probe_call
from fullpipe.serving.output_processor import merge_deltas

# A format must give back the first of these. Of those that do, the one that gives back most of the others is taken.
_ARGUMENTS: list[Json] = [
    {"text": "two words", "number": 2},
    {"text": '  it\'s "1"\n'},
    {"text": "C:\\new"},
    {"list": [True, {"key": "value"}]},
]
_PARAMETERS = {"properties": {"text": {"type": "string"}, "number": {"type": "integer"}, "list": {"type": "array"}}}


def find_call_format(markup: ChatMarkup) -> ToolCallFormat | None:
    """Returns the tool call format that best parses what the chat template writes, or None if none does."""
    if (template := markup.tool_template) is None:
        return None
    if not probes.renders_calls(template):
        return _declared_format(markup, template)
    best, best_score = None, 0
    for candidate in _candidate_formats(markup):
        if not _round_trips(markup, template, candidate, _ARGUMENTS[0]):
            continue
        score = 1 + sum(_round_trips(markup, template, candidate, arguments) for arguments in _ARGUMENTS[1:])
        if score == len(_ARGUMENTS):
            return candidate
        if score > best_score:
            best, best_score = candidate, score
    return best


def _candidate_formats(markup: ChatMarkup) -> Iterator[ToolCallFormat]:
    """Yields the tool call formats of the tokenizer, of transformers, and last of TRL, which is slow to import."""
    for declared in tool_call_formats(markup.response_template or {}):
        yield declared
        yield replace(declared, enclosing_template=markup.response_template)
    for template in compat.transformers_response_templates():
        yield from tool_call_formats(template)
    require_extra("serve", "reading this model's tool calls", "trl")
    for template in compat.trl_response_templates():
        yield from tool_call_formats(template)


def _declared_format(markup: ChatMarkup, template: ChatTemplate) -> ToolCallFormat | None:
    """Returns the format of a template that describes calls but never writes one, as SmolLM3's, without probing."""
    if not probes.renders_tools(template):
        return None
    if declared := next(tool_call_formats(markup.response_template or {}), None):
        return replace(declared, enclosing_template=markup.response_template)
    if "<tool_call>" not in template.source:
        return None
    example = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    return next((candidate for candidate in _candidate_formats(markup) if candidate.parse(example, {})), None)


def _round_trips(markup: ChatMarkup, template: ChatTemplate, candidate: ToolCallFormat, arguments: Json) -> bool:
    """Returns whether `candidate` parses a rendered dummy answer back to exactly its reasoning, content and calls."""
    calls = [probe_call(name, arguments) for name in (NAME, OTHER_NAME)]
    text = (
        probe_answer(template, content=CONTENT, reasoning_content=THOUGHT, tool_calls=calls)
        or probe_answer(template, reasoning_content=THOUGHT, tool_calls=calls[:1])
        or probe_answer(template, tool_calls=calls[:1])
    )
    # The text is the turn's header, and then what the model would write, its reasoning included.
    prompt = probes.probe_generation_prompt(template)
    opening, closing, content_header = markup.reasoning or THINK
    header = prompt if content_header else prompt.partition(opening)[0].partition(closing)[0]
    answer = text.removeprefix(header)
    if not content_header and answer.lstrip().startswith(closing):
        answer = opening + answer
    parameters = dict.fromkeys((NAME, OTHER_NAME), _PARAMETERS)
    parser = MarkupParser(markup, AnswerPrefix(header, "unopened"), CallableTools(candidate, parameters))
    message = merge_deltas(parser.feed(answer, last=True))
    functions = [call["function"] for call in message.get("tool_calls", ())]
    read = [(function["name"], maybe_parse_json(function["arguments"])) for function in functions]
    written = [name for name in (NAME, OTHER_NAME) if name in text]
    return (
        read == [(name, arguments) for name in written]
        and message.get("reasoning_content", "") == THOUGHT * (THOUGHT in text)
        and message.get("content", "").strip() == CONTENT * (CONTENT in text)
    )
