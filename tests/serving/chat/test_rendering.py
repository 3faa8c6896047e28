"""Requests that OpenAI's protocol allows, under chat templates that take less."""

import json

import pytest

from fullpipe.errors import FullpipeError
from fullpipe.serving.chat.rendering import render_chat
from tests.serving.families import family_tokenizer
from tests.serving.models import user
from tests.training.tiny import byte_tokenizer

TOOLS = [{"type": "function", "function": {"name": "say_it"}}]
CALLS = [
    {"id": f"call_{text}", "type": "function", "function": {"name": "say_it", "arguments": json.dumps({"text": text})}}
    for text in ("first", "second")
]
HISTORY = [
    *user("Hi"),
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": CALLS[index]["id"], "content": f"result{index}"} for index in (1, 0)),
]


def render(template, messages, **variables):
    """`template` is one of TRL's names, or Jinja."""
    tokenizer = byte_tokenizer() if "{" in template else family_tokenizer(template)
    tokenizer.chat_template = tokenizer.chat_template or template
    return render_chat(tokenizer, messages, variables, opens_answer=True)


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_history_that_a_template_would_refuse_or_shorten_is_all_in_the_prompt(name):
    text = render(name, HISTORY, tools=TOOLS)
    parts = ["Hm.", "Wait."] * (name == "gptoss") + ["first", "result0", "second", "result1"]
    assert sorted(parts, key=text.index) == parts


def test_calls_that_a_template_never_writes_go_into_the_content():
    calls = [{"name": "say_it", "arguments": {"text": text}} for text in ("first", "second")]
    assert f"Wait.\n{json.dumps(calls)}" in render("lfm2", HISTORY, tools=TOOLS)
    describes = "Put calls to {{ tools }} in <tool_call>.{% for m in messages %}{{ m.content }}{% endfor %}"
    assert f"Wait.\n<tool_call>\n{json.dumps(calls[0])}\n</tool_call>\n" in render(describes, HISTORY, tools=TOOLS)


def test_a_template_that_takes_only_short_ids_gets_matching_ones():
    template = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}"
        "{{ raise_exception('no') if c.id | length != 9 }} {{ c.function.name }} {{ c.id }}"
        "{% endfor %} {{ m.tool_call_id }}{% endfor %}"
    )
    _, first, _, second, *results = render(template, HISTORY).split()
    assert first != second and results == [second, first]


@pytest.mark.parametrize("name", ["gptoss", "qwen3_coder_v2", "muse_glimmer"])
def test_a_tool_needs_only_a_name(name):
    days = {"type": "object", "properties": {"days": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "forecast", "parameters": days}}]
    text = render(name, user("Hi"), tools=tools)
    assert "say_it" in text and "days" in text


def test_tools_that_a_template_names_but_would_not_show_are_refused():
    with pytest.raises(FullpipeError, match="would leave out the tools"):
        render("phi4_mini", user("Hi"), tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "asked", "taken"),
    [("qwen3_8", "high", "xhigh"), ("qwen3_8", "minimal", "low"), ("mistral_medium_3_5", "minimal", "high")],
)
def test_an_effort_that_a_template_lacks_becomes_its_nearest(name, asked, taken):
    assert render(name, user("Hi"), reasoning_effort=asked) == render(name, user("Hi"), reasoning_effort=taken)
