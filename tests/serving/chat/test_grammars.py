"""Grammars let a model reason first, and then hold it to JSON or to calls."""

import json

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from fullpipe.generation.requests import TokenOutput
from fullpipe.serving.chat.format import ChatFormat
from fullpipe.serving.chat.rendering import render_chat
from fullpipe.serving.protocol.errors import ApiError
from fullpipe.serving.protocol.requests import ChatBody
from tests.serving.families import family_tokenizer, feed_tokens, message_of
from tests.serving.models import user

PLACE = {"type": "object", "properties": {"note": {"$ref": "#/$defs/Note"}}, "required": ["note"]}
PLACE |= {"$defs": {"Note": {"type": "string"}}, "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": PLACE}}
    for name in ("say", "say_more")
]
JSON = '{"note": "hi"}'
THOUGHT = "Is 1 < 2? {Yes}"
BAR, GAP = "\uff5c", "\u2581"
# What comes before the content when the model reasons, what comes before it otherwise, and a call.
FAMILIES = {
    "qwen3": (
        f"<think>\n{THOUGHT}\n</think>\n\n",
        "",
        f'<tool_call>\n{{"name": "say", "arguments": {JSON}}}\n</tool_call>',
    ),
    "qwen3_5_think": (
        f"{THOUGHT}\n</think>\n\n",
        None,
        "<tool_call>\n<function=say>\n<parameter=note>\nhi\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm4moe": (
        f"\n<think>{THOUGHT}</think>\n",
        "",
        "<tool_call>say\n<arg_key>note</arg_key>\n<arg_value>hi</arg_value>\n</tool_call>",
    ),
    "gptoss": (
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
        f"<|channel|>commentary to=functions.say <|constrain|>json<|message|>{JSON}",
    ),
    "gemma4": (f"<|channel>thought\n{THOUGHT}\n<channel|>", "", '<|tool_call>call:say{note:<|"|>hi<|"|>}<tool_call|>'),
    "lfm2_2_5_v3": (f"{THOUGHT}</think>", None, "<|tool_call_start|>[say(note='hi')]<|tool_call_end|>"),
    "deepseekv3": (
        f"{THOUGHT}\n</think>\n\n",
        None,
        "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>say\n```json\n{}\n```<|tool_call_end|><|tool_calls_end|>".replace(
            "|", BAR
        )
        .replace("_", GAP)
        .format(JSON),
    ),
    "llama3_1": (None, "", f'{{"name": "say", "parameters": {JSON}}}'),
    "mistral_large_4": (f"[THINK]{THOUGHT}[/THINK]", "", None),
    "muse_spark": (
        f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant to=user<|message|>",
        " to=user<|message|>",
        None,
    ),
}


class Model:
    def __init__(self, name, with_tokens=True):
        self.tokenizer = family_tokenizer(name, with_tokens)
        self.format, self.vocabulary = ChatFormat(self.tokenizer, "some_type"), from_tokenizer(self.tokenizer)

    def request(self, **options):
        body = ChatBody.parse(json.dumps({"messages": user("Hi"), **options}).encode())
        return body, self.tokenizer.encode(render_chat(self.tokenizer, user("Hi"), body.template_variables(), True))

    def says(self, text, **options):
        """The message, or None if a mask forbids one of the text's tokens or the stop token after them."""
        body, prompt = self.request(**options)
        matcher = LLMatcher(self.vocabulary, self.format.grammar(body, prompt), log_level=0)
        tokens = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        for token in tokens:
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[token // 8] >> token % 8 & 1:
                return None
            assert matcher.consume_token(token), matcher.get_error()
        return message_of(feed_tokens(self.format.parser(body, prompt), self.tokenizer, tokens))


@pytest.mark.parametrize("with_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_comes_first_and_then_what_was_asked_for(name, with_tokens):
    model, (reasoned, direct, call) = Model(name, with_tokens), FAMILIES[name]
    said = [("say", {"note": "hi"})]
    if direct is None:  # The prompt has opened the reasoning, so the model cannot stop within it.
        assert model.says(JSON, response_format=FORMAT) is None
    for start, thought in ((reasoned, THOUGHT), (direct, "")):
        if start is None:
            continue
        assert model.says(start + JSON, response_format=FORMAT) == (JSON, thought, [])
        assert model.says(start + "Prose.", response_format=FORMAT) is None
        assert model.says(start + '{"note": 1}', response_format=FORMAT) is None
        listed = f'[{{"name": "say", "arguments": {JSON}}}]'
        assert model.says(start + listed, tools=TOOLS, tool_choice="required") == ("", thought, said)
        other = {"type": "function", "function": {"name": "say_more"}}
        assert model.says(start + listed, tools=TOOLS, tool_choice=other) is None
        if call:
            both, before_call = {"tools": TOOLS, "response_format": FORMAT}, start.removesuffix(direct or "")
            assert model.says(start + JSON, **both) == (JSON, thought, [])
            assert model.says(before_call + call, **both) == ("", thought, said)
            assert model.says(before_call + call.replace("say", "unknown"), **both) is None


def test_a_model_that_is_told_not_to_reason_cannot():
    reasoned, model = FAMILIES["qwen3"][0] + JSON, Model("qwen3")
    for options in ({"chat_template_kwargs": {"enable_thinking": False}}, {"separate_reasoning": False}):
        assert model.says(reasoned, response_format=FORMAT, **options) is None
        assert model.says(JSON, response_format=FORMAT, **options) == (JSON, "", [])


def test_a_regex_or_a_choice_follows_the_reasoning():
    model, reasoned = Model("qwen3"), FAMILIES["qwen3"][0]
    assert model.says(f"{reasoned}a/b", structured_outputs={"choice": ["a/b", "c"]}) == ("a/b", THOUGHT, [])
    assert model.says("1/2", structured_outputs={"regex": r"\d+/\d+"}) == ("1/2", "", [])
    assert model.says("1/", structured_outputs={"regex": r"\d+/\d+"}) is None


@pytest.mark.parametrize(
    ("parameters", "allowed"),
    [
        ({"properties": {"note": {}}}, False),
        ({"properties": {"note": {}}, "additionalProperties": True}, True),
        ({"properties": {"note": {}}, "required": ["other"]}, True),
        ({"type": "object"}, True),
    ],
)
def test_a_forced_call_invents_no_argument(parameters, allowed):
    tools = [{"type": "function", "function": {"name": "say", "parameters": parameters}}]
    text = '[{"name": "say", "arguments": {"note": 1, "other": 2}}]'
    assert (Model("qwen3").says(text, tools=tools, tool_choice="required") is not None) == allowed


def test_many_tools_fit_in_one_grammar():
    tools = [{"type": "function", "function": {"name": f"tool{index}", "parameters": PLACE}} for index in range(300)]
    text = f'[{{"name": "tool299", "arguments": {JSON}}}]'
    assert Model("qwen3").says(text, tools=tools, tool_choice="required") == ("", "", [("tool299", {"note": "hi"})])


@pytest.mark.parametrize("options", [{"response_format": FORMAT}, {"tools": TOOLS, "tool_choice": "required"}])
def test_only_max_tokens_may_leave_json_unfinished(options):
    model = Model("qwen2_5")
    body, prompt = model.request(**options)
    tokens = model.tokenizer.encode('{"no')
    assert message_of(feed_tokens(model.format.parser(body, prompt), model.tokenizer, tokens, "length"))[0] == '{"no'
    with pytest.raises(ApiError, match="neither whole JSON nor a call"):
        feed_tokens(model.format.parser(body, prompt), model.tokenizer, [*tokens, model.tokenizer.eos_token_id])
    with pytest.raises(ApiError, match="leave out stop"):
        model.format.parser(body, prompt).feed('{"no', True, TokenOutput(0, tokens[-1], None))
