"""The request models, against the official client's own types and vLLM's options."""

import json
from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams
from transformers import GenerationConfig, LlamaConfig
from typing_extensions import get_type_hints, is_typeddict

from fullpipe.errors import FullpipeError
from fullpipe.generation.model_info import read_generation_defaults, read_stop_tokens
from fullpipe.generation.requests import SamplingParams
from fullpipe.serving.http.api_server import describe_defaults
from tests.serving.models import user
from tests.serving.protocol.prepared import LONGEST, Prepared

TOOL = {"type": "function", "function": {"name": "x"}}


@pytest.fixture(scope="module")
def server():
    return Prepared()


def examples(hint):
    """Values of a type, which between them have every field, every member of a union and every literal."""
    origin, arguments = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        fields = {name: examples(one) for name, one in get_type_hints(hint).items()}
        first = {name: values[0] for name, values in fields.items()}
        return [first, *(first | {name: value} for name, values in fields.items() for value in values[1:])]
    if origin is Literal:
        return list(arguments)
    if origin in (Union, UnionType):
        return [value for one in arguments for value in examples(one)]
    if origin in (list, Iterable, Sequence):
        return [[value] for value in examples(arguments[0])]
    if origin is dict:
        return [{"1": 1} if arguments[1] is int else {}]
    return {str: ["x"], int: [1], float: [0.5], bool: [True, False], NoneType: [None]}[hint]


def is_refused(name, value):
    """Audio, pictures, files, custom tools, OpenAI's hosted services, and the API that came before tools."""
    text = json.dumps(value)
    if any(word in text for word in ('"custom"', '"image_url"', '"input_audio"', '"file"', '"audio": {', '["audio"]')):
        return True
    if name in ("audio", "moderation", "web_search_options", "functions", "suffix"):
        return value is not None
    return (name == "function_call" and isinstance(value, dict)) or (name == "prompt" and value is None)


def each_value(params):
    for name, hint in get_type_hints(params).items():
        for value in examples(hint) if name != "model" else ():
            yield name, value
            if name == "messages" and value[0].get("audio"):  # which would hide all else in that message
                yield name, [value[0] | {"audio": None}]


@pytest.mark.parametrize("params", [ChatParams, CompletionParams], ids=["chat", "completion"])
def test_every_value_of_the_clients_types_is_taken_or_refused_by_name(server, params):
    base = {"tools": [TOOL], "logprobs": True} if params is ChatParams else {"prompt": "a"}
    values = list(each_value(params))
    assert len(values) > 30
    for name, value in values:
        if isinstance(value, dict) and "allowed_tools" in value:  # The client does not type these.
            value["allowed_tools"]["tools"] = [TOOL]
        if is_refused(name, value):
            assert server.refusal(**base | {name: value})["param"].startswith(name)
        else:
            assert server.request(**base | {name: value}).prompt


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"best_of": 3, "n": 2}, "best_of"),
        ({"messages": user("a") * (2**14 + 1)}, "messages"),
        ({"top_k": -2}, "top_k"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 5, "guided_choice": ["a"]}, "min_tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
        ({"guided_choice": []}, "structured_outputs.choice"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "structured_outputs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "reasoning_effort"),
        ({"chat_template_kwargs": {"tools": 3}}, "chat_template_kwargs"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    error = server.refusal(**fields)
    assert error["param"] == param and param in error["message"]


def test_vllms_options_reach_the_request(server):
    request = server.request(top_k=-1, min_tokens=3, stop_token_ids=[7], best_of=2, n=2, priority=0, request_id="a")
    assert (request.sampling.top_k, request.min_tokens) == (0, 3)
    assert request.stop_tokens == {7, server.tokenizer.eos_token_id}
    assert server.request(ignore_eos=True, stop_token_ids=[7]).stop_tokens == {7}
    assert server.prompt(prompt="abcdef", truncate_prompt_tokens=2) == "ef"
    assert server.prompt(prompt="a" * LONGEST + "bc", truncate_prompt_tokens=-1, max_tokens=LONGEST - 3) == "abc"
    assert server.prompt(add_generation_prompt=False) == "<|im_start|>user\nhi"


def test_the_final_message_can_be_continued():
    server = Prepared("{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}[{% endif %}")
    begun = [*user("hi"), {"role": "assistant", "content": "Well,"}]
    assert server.prompt(messages=begun, continue_final_message=True) == "[hi][Well,"


def test_only_the_allowed_tools_are_offered(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    assert server.prompt(tools=tools, tool_choice=choice) == server.prompt(tools=tools[1:])


def test_effort_and_verbosity_reach_the_template():
    server = Prepared("{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} {{ verbosity }}")
    assert server.prompt().split() == ["hi"]
    assert server.prompt(reasoning_effort="low", verbosity="high").split() == ["hi", "low", "True", "high"]
    assert server.prompt(reasoning_effort="none").split() == ["hi", "none", "False"]
    off = {"enable_thinking": False}
    assert server.prompt(reasoning_effort="max", chat_template_kwargs=off).split() == ["hi", "max", "False"]


def test_history_keeps_only_what_the_template_reads():
    server = Prepared("{{ messages | tojson }}")
    function = {"name": "x", "arguments": "{}"}
    call = {"id": "1", "type": "function", "function": function}
    kept = {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "hm"}
    parsed_call = call | {"index": 0, "function": function | {"parsed_arguments": {"a": 1}}}
    noise = {"parsed": {"a": 1}, "annotations": [{}], "refusal": None, "audio": None, "function_call": None}
    for reasoning in ({"reasoning": "hm"}, {"reasoning": "hm", "reasoning_content": "hm"}):
        sent = {"role": "assistant", "content": None, "tool_calls": [parsed_call], **noise, **reasoning}
        assert server.prompt(messages=[sent]) == server.prompt(messages=[kept])
    unclosed = {"role": "assistant", "content": "Yes."}
    assert server.prompt(messages=[unclosed | {"reasoning": "Yes."}]) == server.prompt(messages=[unclosed])
    for refusal in ({"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}):
        assert json.loads(server.prompt(messages=[{"role": "assistant", **refusal}]))[0]["content"] == "No."


def test_the_models_defaults_hold_unless_the_request_has_its_own(tmp_path):
    stored = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored | {"max_new_tokens": 7}))
    defaults = read_generation_defaults(GenerationConfig.from_pretrained(tmp_path), LlamaConfig())
    assert "top_k=20" in describe_defaults(defaults, None) and "max_new_tokens" not in describe_defaults(defaults, 30)
    server = Prepared(defaults=defaults)
    for route in ({}, {"prompt": "a"}):
        request = server.request(seed=0, top_p=None, **route)
        assert (request.sampling, request.max_new_tokens) == (SamplingParams(**stored), 7)
    off = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    request = server.request(seed=0, max_tokens=9, **off)
    assert (request.sampling, request.max_new_tokens) == (SamplingParams(1.0), 9)
    assert Prepared(defaults=defaults, max_new_tokens=30).request().max_new_tokens == 30


def test_only_what_the_file_sets_is_a_default():
    config = LlamaConfig()
    assert (
        read_generation_defaults(GenerationConfig(eos_token_id=2), config) == {} and describe_defaults({}, None) is None
    )
    assert read_generation_defaults(GenerationConfig(do_sample=False), config) == {"temperature": 0}
    config.top_k = 2  # as a router's
    assert read_generation_defaults(GenerationConfig(do_sample=True, top_k=2), config) == {}
    with pytest.raises(FullpipeError, match=r"generation_config\.json has top_p=1\.5"):
        read_generation_defaults(GenerationConfig(do_sample=True, top_p=1.5), config)


@pytest.mark.parametrize("eos", ["</s>", 2.0, [1, None], [[1]]])
def test_stop_tokens_that_are_not_ids_are_refused_by_name(eos):
    assert read_stop_tokens(GenerationConfig(eos_token_id=[-1, 7]), LlamaConfig()) == {7}
    with pytest.raises(FullpipeError, match=r"generation_config\.json has eos_token_id="):
        read_stop_tokens(GenerationConfig(eos_token_id=eos), LlamaConfig())
