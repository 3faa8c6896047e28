import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.data.chat.template import ChatTemplate
from fullpipe.errors import FullpipeError
from fullpipe.serving.tokenizing import encode
from tests.data.templates import (
    CALLING,
    CALLS,
    CHANNELS,
    HEADERS,
    PLAIN,
    THINKING,
    Seen,
    answer,
    call,
    result,
    turns,
    user,
    using,
)

CHAT = [user("Q1"), answer("A1"), user("Q2"), answer("A2")]
OSLO = {"city": "Oslo"}
AGENT = [user("Q"), call(OSLO), result("Rain"), answer("Wet")]
CALLED = '<call>sky{"city": "Oslo"}</call>'
TOOL = {"type": "function", "function": {"name": "sky", "description": "Looks up."}}
DATED = "\n{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %-d.%m.') }}{% endif %}" + PLAIN


def test_the_date_is_fixed_in_training_and_todays_in_generation():
    assert Seen(CHAT, DATED).text == "\n01 Jan 2025, 1.01." + Seen(CHAT, PLAIN).text
    made = using(DATED)
    expected = made.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    assert list(encode(made, CHAT[:1])) == expected


@pytest.mark.parametrize("arguments", [OSLO, json.dumps(OSLO)])
@pytest.mark.parametrize(
    "written",
    [
        "c.function.arguments | tojson",
        "c.function.arguments",
        "'' + c.function.arguments",
        "dict(c.function.arguments.items()) | tojson",
        "c.function.arguments if c.function.arguments is string else c.function.arguments | tojson",
    ],
)
def test_arguments_are_written_once_as_json(arguments, written):
    seen = Seen([user("Q"), call(arguments)], CALLING.replace("c.function.arguments | tojson", written))
    assert (seen.learned, seen.notes) == ([CALLED + "<|end|>"], "")


def test_a_template_that_takes_both_gets_arguments_as_they_are_spelled():
    template = CALLING.replace(
        "| tojson }}</call>", "if c.function.arguments is string else c.function.arguments | tojson }}"
    )
    assert '{"a":1}' in Seen([user("Q"), call('{"a":1}')], template).text


def test_values_take_the_shape_that_the_template_reads():
    parts = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert Seen(CHAT, parts).text == Seen(CHAT, PLAIN).text
    bare = [user("Q"), answer("", tool_calls=[{"name": "sky", "arguments": OSLO}])]
    assert Seen(bare).learned == [CALLED + "<|end|>"]
    assert '<|tool|>{"mm": 3}<|end|>' in Seen([*AGENT[:2], result({"mm": 3})]).text
    names = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    assert Seen({"messages": CHAT, "tools": [TOOL["function"]]}, names + PLAIN).text.startswith("sky<|user|>")


def test_a_template_gets_all_that_the_row_brings():
    source = "{{ mood }}{% for document in documents or [] %}{{ document.text }}{% endfor %}" + CALLING
    templates = {"default": PLAIN, "tool_use": source}
    brought = {"tools": [TOOL], "documents": [{"text": "Facts."}]}
    expected = using(templates).apply_chat_template(CHAT, tokenize=False, mood="calm", **brought)
    row = brought | {"chat_template_kwargs": {"mood": "calm"}}
    for given_as in (row, {name: json.dumps(value) for name, value in row.items()}):
        for layout in ({"messages": CHAT}, {"prompt": CHAT[:3], "completion": CHAT[3:]}):
            seen = Seen(given_as | layout, templates)
            assert (seen.text, seen.notes) == (expected, "")
    assert seen.learned == ["A2<|end|>"]
    with pytest.raises(FullpipeError, match="cannot set tokenize"):
        Seen({"messages": CHAT, "chat_template_kwargs": {"tokenize": True}})


@pytest.mark.parametrize(
    ("row", "template", "dropped"),
    [
        ({"messages": CHAT, "chat_template_kwargs": {"mood": "calm"}}, PLAIN, "the variable 'mood'"),
        ({"messages": [user("You may call sky."), answer("A")], "tools": [TOOL]}, PLAIN, "the tools"),
        ([user("Q", name="Ann"), answer("A")], CALLING, "the name of user messages"),
        ([user("Q"), answer("A", score=3)], PLAIN, "the field 'score' of assistant messages"),
        ([user("Q"), call(OSLO, status="done")], CALLING, "the tool_calls of assistant messages"),
        ([user("Q"), call(OSLO, "I will look.")], CHANNELS, "the content of assistant messages"),
        (
            {"prompt": [user("Q"), answer("A", reasoning_content="R"), user("Q")], "completion": "A"},
            THINKING,
            "the reasoning of assistant messages",
        ),
    ],
)
def test_what_a_template_drops_is_said(row, template, dropped):
    assert set(Seen(row, template).notes.split("\n")) == {f"the chat template drops {dropped}"}


@pytest.mark.parametrize(
    ("row", "template", "dropped"),
    [
        (AGENT, PLAIN, "the tool_calls of a message from the assistant"),
        ({"prompt": AGENT[:3], "completion": AGENT[3:]}, PLAIN, "the tool_calls of a message from the assistant"),
        ({"messages": CHAT, "tools": [TOOL]}, PLAIN, "the tools"),
        ({"messages": CHAT, "documents": ["Facts."]}, PLAIN, "the documents"),
        # The same words stand elsewhere in the text.
        (
            [{"role": "system", "content": "Q1"}, *CHAT],
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            "the content of a message from the system",
        ),
        ([user("Q"), answer("A", reasoning_content="R")], PLAIN, "the reasoning"),
        ([user("Q"), answer("<r>R</r>A")], PLAIN.replace("content", "content.split('</r>')[-1]"), "a part of"),
        ([user("Q"), answer("", tool_calls=call(OSLO)["tool_calls"] * 2)], CHANNELS, "the tool_calls"),
    ],
)
def test_a_row_is_refused_if_the_template_drops_an_answer_or_what_it_replies_to(row, template, dropped):
    with pytest.raises(FullpipeError, match=f"row: the chat template drops {dropped}.*--chat-template"):
        Seen(row, template)


@pytest.mark.parametrize(
    ("row", "template", "learned", "stops"),
    [
        (AGENT, CALLING, [CALLED + "<|end|>", "Wet<|end|>"], {"<|end|>"}),
        (
            CHAT,
            PLAIN.replace("\n", "") + "{% if not add_generation_prompt %}</s>{% endif %}",
            ["A1<|end|>", "A2<|end|>"],
            {"<|end|>"},
        ),
        (CHAT, PLAIN.replace("<|end|>", "<|said|><|end|>"), ["A1<|said|><|end|>", "A2<|said|><|end|>"], {"<|end|>"}),
        (
            CHAT,
            PLAIN.replace("<|end|>", "{{ '</s>' if loop.last else '<|end|>' }}"),
            ["A1</s>", "A2</s>"],
            {"</s>"},
        ),
        (
            [user("Q"), answer("<b>A</b>"), *CHAT[2:]],
            THINKING,
            ["</think><b>A</b><|end|>", "</think>A2<|end|>"],
            {"<|end|>"},
        ),
        ([user("Q"), answer("A", reasoning_content="R")], THINKING, ["R</think>A<|end|>"], {"<|end|>"}),
        (
            {"messages": CHAT[:2], "chat_template_kwargs": {"enable_thinking": False}},
            THINKING,
            ["A1<|end|>"],
            {"<|end|>"},
        ),
        (AGENT, THINKING, ["</think>" + CALLED + "<|end|>", "</think>Wet<|end|>"], {"<|end|>"}),
        (
            [*AGENT, user("Q"), answer("A", thinking="R")],
            CHANNELS,
            [
                "final<|say|>Wet<|return|>",
                ' to=sky<|say|>{"city": "Oslo"}<|call|>',
                "analysis<|say|>R<|end|><|assistant|>final<|say|>A<|return|>",
            ],
            {"<|call|>", "<|return|>"},
        ),
        ([user("Q"), answer("A<|end|>B")], PLAIN, ["A<|end|>B<|end|>"], {"<|end|>"}),
        # These templates compare what they are given, so the traced chat renders otherwise.
        (
            AGENT,
            CALLING.replace("<call>", "<call>{{ 'own ' * (c.function.name == 'sky') }}"),
            [CALLED.replace("sky", "own sky") + "<|end|>", "Wet<|end|>"],
            {"<|end|>"},
        ),
        (
            AGENT,
            CALLING.replace(
                "<call>", "<call>{{ raise_exception('no') if c.function.name not in ('sky', 'probe') else '' }}"
            ),
            [CALLED + "<|end|>", "Wet<|end|>"],
            {"<|end|>"},
        ),
    ],
)
def test_labels_are_what_the_model_says_up_to_its_stop_token(row, template, learned, stops):
    seen = Seen(row, template)
    assert (seen.learned, seen.stops) == (learned, stops)


@pytest.mark.parametrize(
    ("row", "body"),
    [
        (
            AGENT,
            "{% if m.role == 'tool' %}<got>{{ m.content }}</got>{% else %}"
            "{% if loop.first or loop.previtem.role != 'tool' %}<|{{ m.role }}|>{% endif %}{{ m.content }}" + CALLS + ""
            "{% if not m.tool_calls %}<|end|>{% endif %}{% endif %}",
        ),
        (
            [user("Q"), call(OSLO, "Wet") | {"tool_responses": [{"response": "Rain"}]}],
            "<|{{ m.role }}|>" + CALLS + "{% for r in m.tool_responses %}<got>{{ r.response }}</got>{% endfor %}"
            "{{ m.content }}<|end|>",
        ),
        (
            [user("Q"), call(OSLO, "Wet", result="Rain")],
            "<|{{ m.role }}|>"
            + CALLS.replace("</call>", "</call>{% if c.result %}<got>{{ c.result }}</got>{% endif %}")
            + "{{ m.content }}<|end|>",
        ),
    ],
)
def test_a_result_inside_the_assistants_turn_is_not_labelled(row, body):
    seen = Seen(row, turns(body))
    assert seen.text.endswith(f"<|assistant|>{CALLED}<got>Rain</got>Wet<|end|>")
    assert seen.learned == [CALLED, "Wet<|end|>"]


def test_a_header_that_ends_a_turn_is_labelled_after_the_last_turn_too():
    stops = {"<|user|>", "<|tool|>"}
    seen = Seen([*CHAT, *AGENT[:2]], HEADERS, stops)
    assert (seen.learned, seen.stops, seen.notes) == (["A1<|user|>", "A2<|user|>", CALLED + "<|tool|>"], stops, "")
    assert Seen(CHAT, HEADERS, stops).text.endswith("A2<|user|>")


def test_without_any_stop_token_eos_is_added_and_it_is_said():
    seen = Seen(CHAT, HEADERS)
    assert (seen.learned, seen.stops) == (["A1", "A2</s>"], {"</s>"})
    assert "so </s> is added" in seen.notes and "no token on which the model stops" in seen.notes


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "", "completion": "<s>A"}, "<s>A</s>"),
        ({"prompt": "<s>Q", "completion": "A</s>\n"}, "<s>QA</s>"),
        ({"text": "<s>A</s>\n"}, "<s>A</s>\n"),
        ([user("<s>Q"), answer("A<|end|>")], "<s><|user|>Q<|end|>\n<|assistant|>A<|end|>\n"),
    ],
)
def test_no_special_token_is_added_where_the_text_has_it(row, text):
    assert Seen(row, "{{ bos_token }}" + PLAIN, adds_bos=True).text == text


def test_nor_is_one_added_to_a_prompt_that_has_it():
    made = using(PLAIN, adds_bos=True)
    assert encode(made, "<s>Q") == encode(made, "Q") == tuple(made.encode("Q"))


@pytest.mark.parametrize(
    ("template", "seq_len"), [(CALLING, 1 << 16), (HEADERS, 1 << 16), (CALLING, 64), (THINKING, 64), (CHANNELS, 64)]
)
def test_the_work_on_a_long_chat_grows_with_what_is_kept(monkeypatch, template, seq_len):
    rendered, render = [], ChatTemplate.render

    def counted(self, messages, *others, **named):
        rendered.append(len(messages))
        return render(self, messages, *others, **named)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    kept = len(Seen(CHAT * 500, template, ["<|user|>"], seq_len).learned)
    assert kept == 1000 or seq_len == 64
    assert sum(rendered) < 3 * 2000 + 12 * kept + 1000


WORDS = st.lists(st.sampled_from(["a", " ", "\n", "é🙂", "<b>", '"', "assistant", "<", "|"]), max_size=4).map("".join)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(WORDS, WORDS, st.booleans()), min_size=1, max_size=5))
def test_labels_are_the_mask_that_transformers_gets_from_generation_tags(exchanges):
    template = turns(
        "<|{{ m.role }}|>{% if m.role == 'assistant' and m.weight and m.content.strip() %}"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    )
    chat = [turn for asked, said, kept in exchanges for turn in (user(asked), answer(said, weight=int(kept)))]
    made = using(template)
    expected = made.apply_chat_template(chat, return_assistant_tokens_mask=True)
    ids, mask = expected["input_ids"], expected["assistant_masks"]
    seen = Seen(chat, template)
    assert seen.text == made.decode(ids)
    assert "".join(seen.learned) == made.decode([token for token, learned in zip(ids, mask, strict=True) if learned])


def test_a_result_that_repeats_a_later_calls_name_is_not_learned():
    latest = "{% set calls = messages | selectattr('tool_calls') | list %}"
    echo = "{% if m.role == 'tool' %}{{ calls[-1].tool_calls[0].function.name }}{% endif %}{{ m.content"
    seen = Seen([*AGENT, *AGENT], latest + CALLING.replace("{{ m.content", echo))
    assert "skyRain" in seen.text and seen.learned == [CALLED + "<|end|>", "Wet<|end|>"] * 2


def test_a_call_that_gains_an_id_once_it_is_answered_is_learned_without():
    template = CALLING.replace("{% for c in", "{% set answered = not loop.last %}{% for c in")
    seen = Seen(AGENT, template.replace("</call>", "{% if answered %} id=1{% endif %}</call>"))
    assert seen.learned == [CALLED + "<|end|>", "Wet<|end|>"] and " id=1</call>" in seen.text


@pytest.mark.parametrize("prompt", [False, True])
def test_plain_messages_render_as_by_transformers(prompt):
    source = "{{ bos_token }}{{ tools is none }}{{ documents is none }}{% set n = namespace(a=1) %}{{ n.a }}" + THINKING
    tokenizer, chat = using(source), [user("Why?"), answer("R</think>A"), user("é")]
    wanted = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=prompt)
    assert ChatTemplate(tokenizer).render(chat, {}, prompt) == wanted
