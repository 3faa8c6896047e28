"""Choose how to read a model's tool calls, by parsing calls that its own chat template has rendered."""

from collections.abc import Iterator
from dataclasses import replace

from fullpipe.data.chat.template import Template
from fullpipe.data.fields import from_json
from fullpipe.extras import require
from fullpipe.models import compat
from fullpipe.serving.answer import merge_deltas
from fullpipe.serving.chat.calls import CallFormat, Json, call_formats
from fullpipe.serving.chat.markup import THINK, Markup, Prefill
from fullpipe.serving.chat.parsing import MarkupParser, Tools
from fullpipe.serving.chat.probes import (
    CONTENT,
    NAME,
    OTHER_NAME,
    THOUGHT,
    probe_answer,
    probe_call,
    probe_generation_prompt,
    renders_calls,
    renders_tools,
)

# A format must give back the first of these. Of those that do, the one that gives back most of the others is taken.
_ARGUMENTS: list[Json] = [
    {"text": "two words", "number": 2},
    {"text": '  it\'s "1"\n'},
    {"text": "C:\\new"},
    {"list": [True, {"key": "value"}]},
]
_PARAMETERS = {"properties": {"text": {"type": "string"}, "number": {"type": "integer"}, "list": {"type": "array"}}}


def find_call_format(markup: Markup) -> CallFormat | None:
    """None if no response template reads what the chat template writes."""
    if (template := markup.tool_template) is None:
        return None
    if not renders_calls(template):
        return _declared_format(markup, template)
    best, best_score = None, 0
    for candidate in _candidates(markup):
        if not _gives_back(markup, template, candidate, _ARGUMENTS[0]):
            continue
        score = 1 + sum(_gives_back(markup, template, candidate, arguments) for arguments in _ARGUMENTS[1:])
        if score == len(_ARGUMENTS):
            return candidate
        if score > best_score:
            best, best_score = candidate, score
    return best


def _candidates(markup: Markup) -> Iterator[CallFormat]:
    """TRL comes last, since importing it takes seconds."""
    for own in call_formats(markup.own_template or {}):
        yield own
        yield replace(own, within=markup.own_template)
    for template in compat.transformers_response_templates():
        yield from call_formats(template)
    require("serve", "reading this model's tool calls", "trl")
    for template in compat.trl_response_templates():
        yield from call_formats(template)


def _declared_format(markup: Markup, template: Template) -> CallFormat | None:
    """A template may describe calls to the model and never write one, as SmolLM3's does. Then nothing can be probed."""
    if not renders_tools(template):
        return None
    if own := next(call_formats(markup.own_template or {}), None):
        return replace(own, within=markup.own_template)
    if "<tool_call>" not in template.source:
        return None
    example = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    return next((candidate for candidate in _candidates(markup) if candidate.read(example, {})), None)


def _gives_back(markup: Markup, template: Template, candidate: CallFormat, arguments: Json) -> bool:
    """Whether parsing a rendered answer gives all that the template wrote of it, and nothing else."""
    calls = [probe_call(name, arguments) for name in (NAME, OTHER_NAME)]
    text = (
        probe_answer(template, content=CONTENT, reasoning_content=THOUGHT, tool_calls=calls)
        or probe_answer(template, reasoning_content=THOUGHT, tool_calls=calls[:1])
        or probe_answer(template, tool_calls=calls[:1])
    )
    prompt, answer = _split_turn(markup, template, text)
    parameters = dict.fromkeys((NAME, OTHER_NAME), _PARAMETERS)
    deltas = MarkupParser(markup, Prefill(prompt, "unopened"), Tools(candidate, parameters)).feed(answer, last=True)
    message = merge_deltas(deltas)
    functions = [call["function"] for call in message.get("tool_calls", ())]
    read = [(function["name"], from_json(function["arguments"])) for function in functions]
    written = [name for name in (NAME, OTHER_NAME) if name in text]
    return (
        read == [(name, arguments) for name in written]
        and message.get("reasoning_content", "") == THOUGHT * (THOUGHT in text)
        and message.get("content", "").strip() == CONTENT * (CONTENT in text)
    )


def _split_turn(markup: Markup, template: Template, text: str) -> tuple[str, str]:
    """Splits what follows the question into the turn's header and what the model would write, reasoning included."""
    prompt = probe_generation_prompt(template)
    opening, closing, content_header = markup.reasoning or THINK
    header = prompt if content_header else prompt.partition(opening)[0].partition(closing)[0]
    answer = text.removeprefix(header)
    if not content_header and answer.lstrip().startswith(closing):
        answer = opening + answer
    return header, answer
