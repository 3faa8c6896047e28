"""Chats whose template rewrites earlier turns, under the templates of real families that TRL ships."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

from fullpipe.data.chat.loops import with_early_exits
from fullpipe.data.examples import split_example
from fullpipe.data.store import LABEL_BIT, START_BIT
from fullpipe.errors import FullpipeError
from tests.data.templates import PLAIN, THINKING, Seen, answer, call, result, turns, user, using
from tests.data.tools import learned, prepared, texts

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Looks up.", "parameters": PARAMETERS}}]
STOPS = ("<|im_end|>", "<|return|>", "<|call|>", "<|user|>", "<|observation|>", "<turn|>", "<|tool_response>")


def shipped(name):
    """The tokenizer with that template, and the tokens on which its model stops."""
    source = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    made, stops = using(source), [stop for stop in STOPS if stop in source]
    made.add_tokens(stops, special_tokens=True)
    return made, made.convert_tokens_to_ids(stops)


def agent(field):
    """Each answer has reasoning in this field. `why3` and `said3` belong to the third."""
    chat = [{"role": "system", "content": "Be brief."}]
    for number, kind in enumerate(["asked call", "call", "answer", "asked call", "answer", "asked answer"]):
        chat += [user(f"Question {number}")] * kind.startswith("asked")
        turn = call({"city": f"said{number}"}, "") if kind.endswith("call") else answer(f"said{number}")
        chat += [turn | {field: f"why{number}"}, *[result(f"Rain {number}")] * kind.endswith("call")]
    return chat


def answers_in(corpus, made):
    """Each run of labelled text, and the text before it."""
    for tokens in corpus:
        ids, start = (tokens % START_BIT).tolist(), 0
        for labelled, run in groupby(tokens >= LABEL_BIT):
            end = start + len(list(run))
            if labelled:
                yield made.decode(ids[:start]), made.decode(ids[start:end])
            start = end


@pytest.mark.parametrize(
    ("name", "field", "sequences"),
    [
        ("qwen3", "reasoning_content", 3),
        ("qwen3_5_think", "reasoning_content", 3),
        ("glm4moe", "reasoning_content", 3),
        ("nemotron_3_nano", "reasoning_content", 3),
        ("gemma4_v5", "reasoning_content", 3),
        ("gptoss", "thinking", 3),
        ("qwen3_training", "reasoning_content", 1),
    ],
)
def test_each_answer_is_learned_once_with_its_reasoning_after_its_real_prompt(tmp_path, name, field, sequences):
    (made, stops), chat = shipped(name), agent(field)
    row = {"messages": agent("reasoning"), "tools": TOOLS}
    corpus, _ = prepared(tmp_path, [row], 4096, made, pack=False, stop_tokens=stops)
    prompts = [
        made.apply_chat_template(chat[:index], tools=TOOLS, add_generation_prompt=True, tokenize=False)
        for index, message in enumerate(chat)
        if message["role"] == "assistant"
    ]
    found = list(answers_in(corpus, made))
    assert [before for before, _ in found] == [re.sub(r"\d{4}-\d\d-\d\d", "2025-01-01", text) for text in prompts]
    assert [re.findall(r"why\d|said\d|Rain", said) for _, said in found] == [[f"why{n}", f"said{n}"] for n in range(6)]
    assert all(said.endswith(STOPS) for _, said in found)
    assert len(corpus) == sequences and corpus.summary.startswith("1 row,") and "drops" not in corpus.summary


@pytest.mark.parametrize(
    "given", [{"content": "<think>\nR\n</think>\n\nA"}, {"content": "A", "reasoning_content": "R"}]
)
def test_reasoning_is_learned_under_a_template_that_cuts_it_from_every_turn(tmp_path, given):
    made, _ = shipped("deepseek_r1_distill")
    chat = [user("Q"), answer("") | given, user("Q"), answer("") | given]
    found = list(answers_in(prepared(tmp_path, [{"messages": chat}], 256, made, pack=False)[0], made))
    prompts = [made.apply_chat_template(chat[:n], add_generation_prompt=True, tokenize=False) for n in (1, 3)]
    assert [before for before, _ in found] == prompts
    assert all(said.startswith("R\n</think>\n\nA") for _, said in found)


def test_a_system_prompt_that_only_a_newest_question_gets_comes_before_each_answer():
    template = turns(
        "{% if m.role != 'system' %}<|{{ m.role }}|>{{ messages[0].content if loop.last and m.role == 'user' }}"
        "{{ m.content }}<|end|>{% endif %}"
    )
    seen = Seen({"system": "S:", "messages": [user("Q1"), answer("A1"), user("Q2"), answer("A2")]}, template)
    assert [re.sub(r"<\|\w+\|>", "", text) for text in seen.texts] == ["S:Q1A1", "Q1A1S:Q2A2"]
    assert seen.learned == ["A1<|end|>", "A2<|end|>"]


def thought(number):
    return [user(f"Q{number}"), answer(f"A{number}", reasoning_content=f"R{number}")]


def test_only_answers_that_are_learned_get_a_sequence():
    row = {"prompt": [*thought(1), user("Q")], "completion": [answer("A2", reasoning_content="R2"), *thought(3)]}
    assert Seen(row, THINKING).learned == ["R2</think>A2<|end|>", "R3</think>A3<|end|>"]
    assert Seen([*thought(1), user("Thanks")], THINKING).learned == ["R1</think>A1<|end|>"]
    assert (
        len(Seen([*thought(1), *thought(2)], PLAIN.replace("m.content", "m.reasoning_content ~ m.content")).texts) == 1
    )


def test_a_chats_sequences_are_held_out_together_and_a_cut_is_counted_once(tmp_path):
    made, rows = using(THINKING), [{"messages": thought(number) * 9} for number in range(4)]
    sides = prepared(tmp_path, rows, 64, made, holdout=0.5, pack=False)
    training, held_out = ({re.search(r"Q(\d)", text)[1] for text in texts(corpus, made)} for corpus in sides)
    assert len(training) == len(held_out) == 2 and training.isdisjoint(held_out)
    assert "2 rows cut short" in sides[0].summary and "2 rows: learned in several sequences" in sides[0].summary


def test_a_side_of_a_preference_has_its_real_history_and_loses_no_reasoning(tmp_path):
    (made, stops), chat = shipped("gptoss"), agent("thinking")

    def read(start, kind="dpo"):
        row = {"prompt": chat[:start], "chosen": chat[start:7], "rejected": [answer("No", thinking="Hm")]}
        return prepared(tmp_path, [row], 4096, made, pack=False, stop_tokens=stops, preferences=kind)[0][0]

    assert re.findall(r"why\d", learned(split_example(read(2))[0], made)[0]) == ["why0", "why1", "why2"]
    assert all("why1" in text for text in texts(split_example(read(6))[0], made))
    assert "why1" not in texts(split_example(read(6, "reward"))[0], made)[0]  # as a reward model is given a chat
    row = {"prompt": [user("Q")], "chosen": [*thought(1)[1:], *thought(2)], "rejected": [answer("No")]}
    with pytest.raises(FullpipeError, match=r"drops the reasoning .*'R1'.* end the row after that answer"):
        prepared(tmp_path, [row], 256, using(THINKING), pack=False, preferences="dpo")


def test_a_template_that_searches_the_whole_chat_for_each_message_ends_its_searches():
    made, chat = shipped("gemma4_v5")[0], agent("reasoning") + agent("reasoning")[1:] * 5

    def rendered(template):
        """The text, and how often a search has asked whether it is over."""
        counting = re.sub(r"(?={%- if (not )?\w+\.(found|stopped) -%})", "{{- '§' -}}", template)
        text = made.apply_chat_template(chat, chat_template=counting, tokenize=False)
        return text.replace("§", ""), text.count("§")

    (text, before), (same, after) = map(rendered, (made.chat_template, with_early_exits(made.chat_template)))
    assert text == same and after < 5 * len(chat) < before / 4


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.found %}a{% else %}b{% endif %}",
        "{% if not ns.found %}a{% endif %}b",
        "{% if ns.found %}a{% endif %}",
        "{% if not m.content %}a{% endif %}",
        "{% if not loop.first %}a{% endif %}",
    ],
)
def test_a_loop_that_may_write_more_is_left_as_it_is(body):
    assert with_early_exits(turns(body)) == turns(body)
