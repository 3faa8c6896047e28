"""Tool calls, reasoning and JSON: the front and the grammar, around a decoder that follows a script."""

import json
import re
import socket
from contextlib import closing
from unittest import mock

import openai
import pytest

from fullpipe.serving.http import app
from tests.serving.families import family_tokenizer
from tests.serving.models import user
from tests.serving.scripted import Scripted, calls

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'


@pytest.fixture
def server(scripted):
    return scripted


def test_calls_and_reasoning_are_parsed_and_go_back_into_the_prompt(server):
    choice = server.chat(f"<think>hm</think>Wait.\n{CALL}\n{CALL}", tools=TOOLS)
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("hm", "Wait.", "tool_calls")
    assert calls(message) == [("weather", {"city": "Köln"})] * 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    assert server.chat("Wet.", tools=TOOLS, messages=[*user("hi"), message, result]).message.content == "Wet."
    assert '"weather"' in server.prompts[-1][:60] and '{"city": "Köln"}' in server.prompts[-1]
    assert server.prompts[-1].endswith("tool\nrain<|im_start|>assistant\n")
    assert len(calls(server.chat(CALL * 2, tools=TOOLS, parallel_tool_calls=False).message)) == 1


def test_tags_that_the_template_does_not_know_stay_text_unless_parsing_is_asked_for(server):
    assert server.chat(text := f"<think>hm</think>{CALL}").message.content == text
    assert server.chat("<think>hm</think>Yes", extra_body={"separate_reasoning": True}).message.content == "Yes"


@pytest.mark.parametrize(
    "broken", ['<tool_call>{"name": </tool_call> more', '<tool_call>{"name": "wea', "<tool_call>3</tool_call>"]
)
def test_a_call_that_cannot_be_read_stays_text(server, broken):
    choice = server.chat(f"So {broken}", tools=TOOLS)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (f"So {broken}", None, "stop")


def test_a_grammar_forces_a_format_or_a_call(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY, "strict": True}}
    assert json.loads(server.chat(response_format=wanted).message.content)["city"] in ("Oslo", "Köln")
    named = {"type": "function", "function": {"name": "time"}}
    assert [name for name, _ in calls(server.chat(tools=TOOLS, tool_choice=named).message)] == ["time"]
    assert all(one.keys() == {"city"} for _, one in calls(server.chat(tools=TOOLS, tool_choice="required").message))
    for wrong in ({"tool_choice": "required"}, {"top_logprobs": 2}):
        with pytest.raises(openai.BadRequestError):
            server.chat(**wrong)


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "^.*a.{25}$", "maxLength": 30}, {"$ref": "#"}, {"type": "nothing"}]
)
def test_a_hard_schema_gives_json_or_an_error(server, schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "hard", "schema": schema}}
    try:
        content = server.chat(response_format=wanted).message.content
    except openai.APIError as error:
        assert "schema" in error.message
    else:
        assert re.fullmatch(schema["pattern"], json.loads(content))


def test_gpt_oss_answers_calls_and_reads_its_own_messages_back():
    thought = "<|channel|>analysis<|message|>Gravity.<|end|><|start|>assistant"
    with closing(Scripted("gpt_oss", family_tokenizer("gptoss", eos="<|return|>"))) as server:
        # A stop string that might start within a special token must not split it.
        message = server.chat(f"{thought}<|channel|>final<|message|>The moon.", stop=[">>"]).message
        assert (message.content, message.reasoning_content) == ("The moon.", "Gravity.")
        chunks = server.client.chat.completions.create(model="tiny", messages=user("hi"), stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "The moon."
        call = '<|channel|>commentary to=functions.time <|constrain|>json<|message|>{"city": "Oslo"}<|call|>'
        choice = server.chat(thought + call, tools=TOOLS)
        assert (calls(choice.message), choice.finish_reason) == ([("time", {"city": "Oslo"})], "tool_calls")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "noon"}
        server.chat("Noon.", tools=TOOLS, messages=[*user("hi"), choice.message, result])
        assert f"{thought} to=functions.time" in server.prompts[-1]


def test_tools_are_refused_by_name_where_calls_cannot_be_read():
    with closing(Scripted("mistral4", family_tokenizer("mistral_large_4"))) as server:
        with pytest.raises(openai.BadRequestError, match=r"mistral4.*response_template") as refusal:
            server.chat(tools=TOOLS)
        assert refusal.value.param == "tools"
        assert server.chat("[THINK]Hm.[/THINK]Yes.").message.content == "Yes."


def test_a_reader_that_stalls_is_dropped(server):
    server.text = "x" * 60_000
    server.cancelled.clear()
    body = json.dumps({"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 10**5}).encode()
    with mock.patch.object(app, "_STALL_SECONDS", 0.2), socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(server.address)
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        assert server.cancelled.wait(30)
