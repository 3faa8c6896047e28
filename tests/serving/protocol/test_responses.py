"""Texts, offsets and tokens in replies, and the official client's helpers."""

import json
from functools import cache
from typing import Literal

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.generation.test_text_stream import decode, each_kind, sequences, tokens_of
from tests.generation.vocabularies import KINDS, tokenizer_of
from tests.serving.models import TEMPLATE, user
from tests.serving.protocol.prepared import Prepared

seeded = settings(max_examples=60, deadline=None, derandomize=True)


@cache
def server_of(kind):
    return Prepared(TEMPLATE, tokenizer_of(kind))


@each_kind
@seeded
@given(data=st.data())
def test_an_echo_and_its_offsets_agree_with_decoding_all_the_tokens(kind, data):
    server, tokenizer = server_of(kind), tokenizer_of(kind)
    known = [token for token in data.draw(sequences(tokenizer)) if token < len(tokenizer)]
    tokens = [*tokens_of(tokenizer, "It"), *known[:60]]
    cut = data.draw(st.integers(1, len(tokens)))
    ask = {"prompt": tokens[:cut], "logprobs": 1, "ignore_eos": True, "skip_special_tokens": False}
    echoed = server.choice(tokens[cut:], echo=True, **ask)
    text, offsets = echoed["text"], echoed["logprobs"]["text_offset"]
    assert text == decode(tokenizer, tokens, skip=False)
    assert len(offsets) == len(tokens) and offsets == sorted(offsets)
    for name, offset in zip(echoed["logprobs"]["tokens"], offsets, strict=True):
        # A byte is U+FFFD in the text if another in its run is invalid.
        assert text.startswith((name, "\ufffd"), offset) or "\\x" in name
    assert server.choice(tokens[cut:], **ask)["text"] == text[[*offsets, len(text)][cut] :]


@each_kind
@pytest.mark.parametrize("prompt", ["It leaves at", " It  leaves é€", "<s>It leaves\n"])
def test_a_string_is_echoed_as_given_and_the_answer_keeps_its_space(kind, prompt):
    server, tokenizer = server_of(kind), tokenizer_of(kind)
    answer = tokens_of(tokenizer, " seven")
    choice = server.choice(answer, prompt=prompt, echo=True, logprobs=0)
    names, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], names[-1], offsets[-1]) == (f"{prompt} seven", " seven", len(prompt))
    assert offsets[names.index(" leaves")] == prompt.index(" leaves") or kind == "wordpiece"
    if prompt == "It leaves at":
        assert (names, offsets) == (["<s>", "It", " leaves", " at", " seven"], [0, 0, 2, 9, 12])
    assert server.choice(answer, prompt=prompt)["text"] == " seven"


@pytest.mark.parametrize("kind", KINDS[:2])
def test_the_bytes_of_a_chats_tokens_spell_its_content(kind):
    text = "It leaves at  7 \n€ 😀 \ufffd"
    choice = server_of(kind).choice(tokens_of(tokenizer_of(kind), f" {text}"), logprobs=True, top_logprobs=1)
    spelled = bytes(byte for one in choice["logprobs"]["content"] for byte in one["bytes"]).decode()
    assert spelled == choice["message"]["content"] == f" {text}"


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("gap", ["", " "])
def test_a_chats_content_renders_to_the_tokens_that_it_came_from(kind, gap):
    turn = "{% if m.role == 'user' %}{{ m.content }}<|im_start|>{% else %}GAP{{ m.content }}</s>{% endif %}"
    server = Prepared("{% for m in messages %}" + turn.replace("GAP", gap) + "{% endfor %}", tokenizer_of(kind))
    answer = tokens_of(server.tokenizer, " seven</s>")
    choice = server.choice(answer, logprobs=True)
    assert choice["message"]["content"] == choice["logprobs"]["content"][0]["token"] == " seven".removeprefix(gap)
    again = server.request(messages=[*user("hi"), choice["message"]])
    assert again.prompt == (*server.request().prompt, *answer)


@pytest.mark.parametrize("route", [{"prompt": "It"}, {}], ids=["completion", "chat"])
@pytest.mark.parametrize(
    ("options", "text", "finish"),
    [
        ({}, "abcb", "length"),
        ({"skip_special_tokens": False}, "ab<|im_start|>cb", "length"),
        ({"stop": "<|im_start|>"}, "ab", "stop"),
        ({"stop": "b", "include_stop_str_in_output": True}, "ab", "stop"),
        ({"stop": "b", "min_tokens": 2}, "abc", "stop"),
        ({"stop_token_ids": [ord("b")]}, "a", "stop"),
        ({"stop_token_ids": [ord("b")], "include_stop_str_in_output": True}, "ab", "stop"),
        ({"stop_token_ids": [ord("b")], "guided_regex": "[a-z]+"}, "a", "stop"),
    ],
)
def test_where_an_answer_ends_and_what_it_shows(route, options, text, finish):
    server = server_of("byte-level")
    choice = server.choice(tokens_of(server.tokenizer, "ab<|im_start|>cb"), **route, **options)
    assert (choice["text"] if route else choice["message"]["content"], choice["finish_reason"]) == (text, finish)


def test_tokens_that_a_stop_cuts_off_lie_at_the_end_of_the_text():
    choice = server_of("byte-level").choice(
        [*b"abcd"], prompt="It", stop="bcd", logprobs=0, return_tokens_as_token_ids=True
    )
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1] and choice["logprobs"]["tokens"][0] == "token_id:97"


def test_replies_are_valid_for_the_clients_models():
    server = Prepared()
    call = '<think>hm</think>So<tool_call>{"name": "x", "arguments": {}}</tool_call><|im_end|>'
    answer, tools = tokens_of(server.tokenizer, call), [{"type": "function", "function": {"name": "x"}}]
    ask = {"tools": tools, "logprobs": True, "top_logprobs": 1, "service_tier": "flex", "separate_reasoning": True}
    reply = ChatCompletion.model_validate(server.replies(answer, **ask)[0], strict=True)
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, reply.service_tier) == ("hm", "hm", "default")
    assert server.choice(answer, include_reasoning=False, **ask)["message"]["reasoning"] is None
    options = {"include_usage": True, "include_obfuscation": True, "continuous_usage_stats": True}
    for chunk in server.replies(answer, stream=True, stream_options=options, **ask):
        chunk = ChatCompletionChunk.model_validate(chunk, strict=True)
        assert chunk.usage.prompt_tokens and chunk.obfuscation is not None
    assert Completion.model_validate(server.replies(answer, prompt="a", logprobs=1)[0], strict=True).choices[0].text


class Place(BaseModel):
    city: Literal["Oslo", "Köln"]


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's own, on dumping `parsed`
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("calls", [False, True])
def test_the_clients_parsed_message_goes_back_as_history(scripted, streams, calls):
    chat, ask = scripted.client.chat.completions, {"model": "tiny", "messages": user("hi")}
    ask |= {"tools": [openai.pydantic_function_tool(Place)]} if calls else {"response_format": Place}
    scripted.text = '<tool_call>{"name": "Place", "arguments": {"city": "Oslo"}}</tool_call>'
    if streams:
        with chat.stream(**ask) as stream:
            message = stream.get_final_completion().choices[0].message
    else:
        message = chat.parse(**ask).choices[0].message
    parsed = message.tool_calls[0].function.parsed_arguments if calls else message.parsed
    for sent in (message, message.model_dump(), message.to_dict()):
        assert scripted.chat("Yes", messages=[*user("hi"), sent, *user("Sure?")]).message.content == "Yes"
        assert json.dumps(parsed.model_dump(), ensure_ascii=False) in scripted.prompts[-1]
        assert "parsed" not in scripted.prompts[-1]


def test_vllms_structured_outputs(scripted):
    def content(**extra):
        return scripted.chat(extra_body=extra).message.content

    choices = ["a|b (c) /", "ö\n.", 'x "y" \\']
    for choice in choices:
        assert content(structured_outputs={"choice": [choice]}) == choice
    assert content(guided_choice=choices) in choices
    assert content(structured_outputs={"regex": "[0-9]{3}"}).isdecimal()
    schema = Place.model_json_schema() | {"additionalProperties": False}
    for extra in ({"structured_outputs": {"json": schema}}, {"guided_json": json.dumps(schema)}):
        assert Place.model_validate_json(content(**extra))
