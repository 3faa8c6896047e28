"""Every chat template that TRL ships: render an answer, parse its tokens, and send the message back as history."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from trl.chat_template_utils import add_response_schema

from fullpipe.data.chat.template import ChatTemplate, TemplateError
from fullpipe.serving.chat.format import ChatFormat
from fullpipe.serving.chat.rendering import render_chat
from fullpipe.serving.protocol.errors import ApiError
from fullpipe.serving.protocol.requests import ChatBody
from tests.serving.families import TEMPLATES, family_tokenizer, feed_tokens, message_of

QUESTION = {"role": "user", "content": "What makes the tides?"}
CONTENT, REASONING = "The moon, f(x), g(y) and <b>Köln</b>.", "Gravity pulls.\n\nSo 1 < 2."
ARGUMENTS = {
    "code": "    return 1\n",
    "digits": "007",
    "number": "12",
    "looks_like_json": '{"a": true}',
    "quotes": 'it\'s "here", C:\\new',
    "calls": "f(a), g(b)\nx = {a: 1}",
    "with-dash": "",
    "count": 3,
    "ratio": 0.5,
    "flag": False,
    "items": ["a", 2, True],
    "place": {"city": "Köln", "near": [{"a": [[1, None]]}]},
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {name: {"type": _TYPES[type(value)], "description": "Any."} for name, value in ARGUMENTS.items()}
CALLS = [("write-file.v2", ARGUMENTS), ("ping-all", {})]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": properties},
        },
    }
    for name, properties in (("write-file.v2", PROPERTIES), ("ping-all", {}))
]


def documented_groups():
    """The rows of the manual's table: whether tools work, by the pattern of TRL's file names."""
    page = (Path(__file__).parents[3] / "docs/serving.md").read_text()
    rows = re.findall(r"^\| (Parsed|Refused) \|.*\|(.*)\|$", page, re.MULTILINE)
    return {name: group == "Parsed" for group, names in rows for name in re.findall(r"`(\w+)`", names)}


def is_documented_as_parsed(name):
    groups = documented_groups()
    return groups[max((prefix for prefix in groups if name.startswith(prefix)), key=len)]


def written_answer(tokenizer, tools, **fields):
    """The prompt, and what a model would write after it if it had learned the template's text for these fields."""
    variables = {"tools": tools} if tools else {}
    options = {"enable_thinking": True, "thinking": True} if "reasoning_content" in fields else {}
    template = ChatTemplate(tokenizer, tools=bool(tools))
    chat = template.adapt_messages([QUESTION, {"role": "assistant", "content": "", **fields}])
    prompt = template.render([QUESTION], variables | options, prompt=True)
    header, answer = (
        text.rpartition(QUESTION["content"])[2] for text in (prompt, template.render(chat, variables | options))
    )
    # The prompt may have markup for reasoning that history lacks, or the other way round.
    answer = answer.removeprefix(header if answer.startswith(header) else re.split(r"</?think>|<\|channel>", header)[0])
    if header.rstrip().endswith("<think>"):
        answer = answer.removeprefix("<think>") if "</think>" in answer else f"</think>{answer}"
    return prompt, answer


def generated(tokenizer, answer):
    """An answer's tokens, up to the token at which the model stops."""
    ending = re.search(r"<\|(?:eot_id|im_end|end)\|>(?!<\|start\|>)|<end_of_\w+>|<turn\|>|</assistant>|</s>", answer)
    tokens = tokenizer.encode(answer[: ending.end()] if ending else answer, add_special_tokens=False)
    stops = tokens[-1] in tokenizer.get_added_vocab().values() and not re.search(r"tool_call(\||_end\|)?>$", answer)
    return tokens if stops else [*tokens, tokenizer.eos_token_id]


def parse(chat_format, tokenizer, tools, prompt, answer):
    """The message, which must be the same whole and one token at a time."""
    body = ChatBody.parse(json.dumps({"messages": [QUESTION], "tools": tools}).encode())
    prompt, tokens = tokenizer.encode(prompt, add_special_tokens=False), generated(tokenizer, answer)
    streamed = message_of(feed_tokens(chat_format.parser(body, prompt), tokenizer, tokens))
    parser = chat_format.parser(body, prompt)
    text = tokenizer.decode(tokens[:-1], skip_special_tokens=not parser.reads_markup)
    whole = message_of(parser.feed(text, last=True))
    assert (whole[0].rstrip("\n"), *whole[1:]) == streamed
    return streamed


def as_tool_calls(calls, encode=dict):
    return [
        {"type": "function", "id": f"call0000{index}", "function": {"name": name, "arguments": encode(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]


def has_library_template_for_calls(tokenizer):
    with suppress(ValueError):
        return "tool_calls" in add_response_schema(tokenizer).response_template["fields"]
    return False


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("with_tokens", [True, pytest.param(False, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_comes_back_as_the_template_rendered_it(name, with_tokens):
    tokenizer = family_tokenizer(name, with_tokens)
    chat_format = ChatFormat(tokenizer, "some_type")
    prompt, answer = written_answer(tokenizer, [], content=CONTENT, reasoning_content=REASONING)
    if with_tokens or REASONING in answer:  # Only a parser would take the end of a turn out of ordinary text.
        content, reasoning, calls = parse(chat_format, tokenizer, [], prompt, answer)
        assert (content.lstrip(" "), reasoning, calls) == (CONTENT, REASONING * (REASONING in answer), [])

    if not is_documented_as_parsed(name):
        with pytest.raises(ApiError, match=r"some_type.*response_template"):
            parse(chat_format, tokenizer, TOOLS, "", "No.")
        assert not has_library_template_for_calls(tokenizer)
        return

    rendered = 0
    for fields in (
        {"content": CONTENT, "reasoning_content": REASONING, "tool_calls": as_tool_calls(CALLS)},
        {"reasoning_content": REASONING, "tool_calls": as_tool_calls(CALLS[:1])},
        {"content": CONTENT},
    ):
        try:
            prompt, answer = written_answer(tokenizer, TOOLS, **fields)
        except TemplateError:  # Llama 3 takes one call, and gpt-oss no content beside reasoning and a call.
            continue
        rendered += 1
        content, reasoning, calls = parse(chat_format, tokenizer, TOOLS, prompt, answer)
        assert (content, reasoning) == (CONTENT * (CONTENT in answer), REASONING * (REASONING in answer))
        assert json.dumps(dict(calls), sort_keys=True) == json.dumps(
            {tool: arguments for tool, arguments in CALLS if tool in answer}, sort_keys=True
        )
        if calls:
            message = {"role": "assistant", "content": content, "tool_calls": as_tool_calls(calls, json.dumps)}
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in message["tool_calls"]
            ]
            history = [QUESTION, message | {"reasoning_content": reasoning}, *results]
            text = render_chat(tokenizer, history, {"tools": TOOLS, "enable_thinking": True}, opens_answer=True)
            before, _, after = text.rpartition(QUESTION["content"])
            assert "looks_like_json" in before and after.count("Done.") == len(calls)
            assert all(part in after for part in (content, reasoning, "return 1", *dict(calls)))
    assert rendered >= 2
