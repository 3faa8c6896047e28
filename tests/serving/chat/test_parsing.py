"""What models write beyond their templates' own text: other spellings, lookalikes, and answers that are cut short."""

import ast
import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import chat_template_utils

from fullpipe.serving.chat.arguments import typed_argument
from fullpipe.serving.chat.format import ChatFormat
from fullpipe.serving.chat.rendering import render_chat
from fullpipe.serving.protocol.requests import ChatBody
from tests.serving.families import family_tokenizer, feed_tokens, message_of
from tests.serving.models import user

PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
TOOLS = [{"type": "function", "function": {"name": "say", "description": "Says it.", "parameters": PARAMETERS}}]
SAID = [("say", {"text": "hi"})]
QWEN_CALL = "<tool_call>\n<function=say>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
CALLS = {
    "qwen3": '<tool_call>\n{"name": "say", "arguments": {"text": "hi"}}\n</tool_call>',
    "qwen3_coder": QWEN_CALL.format("hi"),
    "glm4moe": "<tool_call>say\n<arg_key>text</arg_key>\n<arg_value>hi</arg_value>\n</tool_call>",
    "llama3_1": '{"name": "say", "parameters": {"text": "hi"}}',
    "gemma4": '<|tool_call>call:say{text:<|"|>hi<|"|>}<tool_call|>',
    "lfm2_2_5": "<|tool_call_start|>[say(text='hi')]<|tool_call_end|>",
}


@cache
def family(name):
    tokenizer = family_tokenizer(name)
    return tokenizer, ChatFormat(tokenizer, "some_type")


def parser_for(model, **options):
    tokenizer, chat_format = model
    body = ChatBody.parse(json.dumps({"messages": user("Hi"), **options}).encode())
    return chat_format.parser(
        body, tokenizer.encode(render_chat(tokenizer, user("Hi"), body.template_variables(), True))
    )


def parse(model, text, finish="stop", **options):
    tokenizer, _ = model = family(model) if isinstance(model, str) else model
    tokens = tokenizer.encode(text) if isinstance(text, str) else text
    tokens += [tokenizer.eos_token_id] * (finish == "stop")
    return message_of(feed_tokens(parser_for(model, **options), tokenizer, tokens, finish))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.say <|constrain|>json<|message|>{"text":"hi"}',
            ("Wait.", "Hm.", SAID),
        ),
        ("gptoss", "<|channel|>final <|constrain|>json<|message|>{}", ("{}", "", [])),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>\n\nYes.",
            ("\n\nYes.", "Hm.", []),
        ),
        (
            "gemma4",
            '<|tool_call>call:say{a:{first name:None, og:title:<|"|>,b c:<|"|>}}<tool_call|>',
            ("", "", [("say", {"a": {"first name": None, "og:title": ",b c:"}})]),
        ),
        ("gptoss", "No channel at all.", ("No channel at all.", "", [])),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "say", "parameters": {"text": "hi"}}', ("", "", SAID)),
        ("qwen3", "  Use <think> and <tool_call> tags.\n", ("  Use <think> and <tool_call> tags.\n", "", [])),
        ("qwen3", "<think>\nHm.\n</think>\n\n    indented", ("    indented", "Hm.", [])),
        ("qwen3", f"A\n{CALLS['qwen3']}B", ("A\nB", "", SAID)),
        (
            "qwen3",
            f"<tool_call>{{3}}</tool_call>{CALLS['qwen3'].replace('hi', '</tool_call>')}",
            ("<tool_call>{3}</tool_call>", "", [("say", {"text": "</tool_call>"})]),
        ),
        ("qwen3", CALLS["qwen3"].removesuffix("</tool_call>"), ("", "", SAID)),
        ("qwen3_coder", broken := QWEN_CALL.format("hi").replace("</parameter>", ""), (broken, "", [])),
        ("qwen3_5_think", f"So\n{CALLS['qwen3_coder']}", ("So", "So", SAID)),
        ("qwen3_5_think", f"So\n{CALLS['qwen3_coder']}?</think>No.", ("No.", f"So\n{CALLS['qwen3_coder']}?", [])),
        ("deepseek_r1_distill", "Only an answer.", ("Only an answer.", "Only an answer.", [])),
    ],
)
def test_what_models_really_write(name, text, expected):
    assert parse(name, text, tools=TOOLS * (name != "deepseek_r1_distill")) == expected


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_cut_short_anywhere_stays_text(name):
    tokenizer, _ = family(name)
    tokens = tokenizer.encode(f"So {CALLS[name]}")
    for length in range(1, len(tokens)):
        texts = (tokenizer.decode(tokens[:length], skip_special_tokens=skip) for skip in (False, True))
        assert parse(name, tokens[:length], "length", tools=TOOLS) in [(text, "", []) for text in texts]
    assert parse(name, tokens, "length", tools=TOOLS) == ("So", "", SAID)


@pytest.mark.parametrize("name", ["glm4_7", "nemotron_3_nano", "deepseekv3", "qwen3_5_think"])
def test_reasoning_streams_as_it_comes_and_stays_reasoning_when_cut_short(name):
    parser = parser_for(family(name))
    assert parser.feed("Hm", last=False) == [{"reasoning_content": "Hm"}]
    assert parser.feed("</think>So", last=False) == [{"content": "So"}]
    assert parse(name, "Hm, and", "length") == ("", "Hm, and", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes."),
    ],
)
def test_channels_that_are_cut_short_anywhere_leave_no_header_behind(name, text):
    tokens = family(name)[0].encode(text)
    for length in range(1, len(tokens)):
        content, reasoning, _ = parse(name, tokens[:length], "length")
        assert "Yes.".startswith(content) and "Hm.".startswith(reasoning)


def test_special_tokens_are_dropped_and_text_that_spells_one_is_kept():
    tokenizer, _ = family("gptoss")
    spelled = [token for character in "<|end|> <|channel|>" for token in tokenizer.encode(character)]
    tokens = tokenizer.encode("<|channel|>final<|message|>A<s><|message|>") + spelled
    assert parse("gptoss", tokens) == ("A<|end|> <|channel|>", "", [])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gptoss", "<|call|>"), ("gemma4", "<|tool_response>"), ("glm4_7_training", "<|observation|>"), ("glm4_7", "")],
)
def test_an_answer_ends_where_the_template_ends_a_turn_with_calls(name, expected):
    tokenizer, chat_format = family(name)
    body = ChatBody.parse(json.dumps({"messages": user("Hi"), "tools": TOOLS}).encode())
    assert tokenizer.decode(list(chat_format.stop_tokens(body))) == expected


def test_reasoning_stays_in_the_content_on_request():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert parse("gptoss", text, separate_reasoning=False) == (text, "", [])
    inline = "<think>Hm.</think>"
    assert parse("qwen3", inline + CALLS["qwen3"], separate_reasoning=False, tools=TOOLS) == (inline, "", SAID)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*" \n\t1'\"\\{}é<", "true", "null", "</parameter>", "<think>", "</tool_call>"])))
def test_a_string_argument_comes_back_unchanged(pieces):
    text = "".join(pieces)
    assert parse("qwen3_coder", QWEN_CALL.format(text), tools=TOOLS) == ("", "", [("say", {"text": text})])


@pytest.mark.parametrize("text", [CALLS["qwen3"], CALLS["qwen3"].replace("\n", ""), 'a"', "C:\\", '\\"'])
def test_a_json_argument_may_hold_a_call(text):
    call = CALLS["qwen3"].replace('"hi"', json.dumps(text))
    assert parse("qwen3", call + CALLS["qwen3"], tools=TOOLS) == ("", "", [("say", {"text": text}), *SAID])


@pytest.mark.parametrize(
    ("name", "opening"),
    [("qwen3_coder", "<tool_call><function="), ("llama3_1", '{"name": "'), ("gptoss", "to=functions.")],
)
def test_a_name_that_never_ends_does_not_hold_back_the_stream(name, opening):
    assert parser_for(family(name), tools=TOOLS).feed(text := opening + "a" * 300, last=False) == [{"content": text}]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/properties/key"}, "1", 1),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "['a', None]", ["a", None]),
    ],
)
def test_the_schema_types_an_argument(schema, text, expected):
    parameters = {"properties": {"key": schema}, "$defs": {"Code": {"enum": ["1", "2"]}}}
    assert repr(typed_argument(text, "key", parameters, quoted=False)) == repr(expected)


@pytest.mark.parametrize(("name", "own"), [("llama3_1", "llama3_template"), ("qwen3_coder", "qwen3_template")])
def test_a_variant_of_a_template_works_whatever_response_template_was_saved_with_it(name, own):
    tokenizer = family_tokenizer(name)
    tokenizer.chat_template = "{{ 'You are a pirate. ' }}" + tokenizer.chat_template
    tokenizer.response_template = getattr(chat_template_utils, own)
    assert parse((tokenizer, ChatFormat(tokenizer, "gpt2")), CALLS[name], tools=TOOLS) == ("", "", SAID)


def test_a_response_template_that_cannot_be_used_gives_way_to_the_libraries():
    tokenizer = family_tokenizer("qwen3")
    no_tags = {"open": "<tool_call>", "close": "</tool_call>", "content": "xml-inline"}
    tokenizer.response_template = {"start_anchor": "assistant", "fields": {"tool_calls": no_tags}}
    assert parse((tokenizer, ChatFormat(tokenizer, "qwen3")), CALLS["qwen3"], tools=TOOLS) == ("", "", SAID)
    tokenizer.response_template = {"fields": 3}
    with pytest.warns(UserWarning, match="response_template"):
        assert parse((tokenizer, ChatFormat(tokenizer, "qwen3")), CALLS["qwen3"], tools=TOOLS) == ("", "", SAID)


def test_the_template_of_the_agent_example_works():
    example = ast.parse((Path(__file__).parents[3] / "examples/agent_data.py").read_text())
    tokenizer = family_tokenizer("smollm2")
    (tokenizer.chat_template,) = (node.value.value for node in example.body if ast.unparse(node).startswith("TEMPLATE"))
    call = CALLS["qwen3"].replace("\n", "")
    assert parse((tokenizer, ChatFormat(tokenizer, "llama")), f"So{call}", tools=TOOLS) == ("So", "", SAID)


def test_a_tokenizers_own_response_template_serves_a_family_that_the_libraries_lack():
    tokenizer = family_tokenizer("inkling")
    function = {"name": "{content.name}", "arguments": "{content.args}"}
    openings = {"thinking": "thinking", "content": "text", "tool_calls": "invoke_tool_json"}
    fields = {name: {"open": f"<|content_{tag}|>", "close": "<|end_message|>"} for name, tag in openings.items()}
    fields["tool_calls"] |= {"content": "json", "transform": {"function": function}}
    tokenizer.response_template = {"start_anchor": "<|message_model|>", "fields": fields}
    text = (
        "<|content_thinking|>Hm.<|end_message|><|message_model|>say"
        '<|content_invoke_tool_json|>{"name":"say","args":{"text":"hi"}}<|end_message|>'
    )
    model = tokenizer, ChatFormat(tokenizer, "inkling")
    assert parse(model, text, tools=TOOLS) == ("", "Hm.", SAID)
    assert parse(model, "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>A") == ("A", "Hm.", [])
