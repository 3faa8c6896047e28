import csv
import json
import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fullpipe.data.examples import split_example
from fullpipe.data.preferences import parse_example
from fullpipe.data.preparing import prepare_corpus
from fullpipe.data.store import LABEL_BIT, START_BIT
from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.errors import FullpipeError
from tests.data.templates import PLAIN, using
from tests.data.tools import prepared, texts
from tests.training.tiny import byte_tokenizer

ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "A?"), ("assistant", "y"), ("assistant", "n"))
)
PAIR = {"prompt": "A?", "chosen": " yes", "rejected": " no"}


def read(tmp_path, rows, kind="dpo", suffix="jsonl", seq_len=32):
    """Each example's rows as (prompt, answer) and its label, and the summary."""
    tokenizer, path = byte_tokenizer(), tmp_path / f"rows.{suffix}"
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<s>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}a:{% endif %}"
    with path.open("w", newline="") as file:
        if suffix == "csv":
            writer = csv.writer(file, delimiter=";")
            cells = [[v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows]
            writer.writerows([[name.title() for name in rows[0]], [], *cells])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    corpus, _ = prepare_corpus(str(path), tokenizer, seq_len, pack=False, cache=tmp_path / "cache", preferences=kind)

    def parts(tokens):
        return tuple(
            tokenizer.decode(part % START_BIT) for part in (tokens[tokens < LABEL_BIT], tokens[tokens >= LABEL_BIT])
        )

    return [(*map(parts, sides), label) for sides, label in map(split_example, corpus)], corpus.summary


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"prompt": "A?", "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "A?", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
        {"prompt": [ASK], "chosen": YES, "rejected": NO},
        {"system": "", "question": "A?", "chosen": "y", "rejected": "n"},
        {"instruction": "A?", "input": "", "chosen": "y", "rejected": "n"},
        {"input": "A?", "chosen": [YES], "rejected": [NO]},
        {"question": "A?", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"messages": [ASK, YES], "chosen": YES, "rejected": NO},
        {
            "conversations": [{"from": "human", "value": "A?"}],
            "chosen": {"from": "gpt", "value": "y"},
            "rejected": {"from": "gpt", "value": "n"},
        },
    ],
)
def test_each_way_to_write_a_pair_of_chats_gives_the_same(tmp_path, row, suffix):
    assert read(tmp_path, [row], suffix=suffix)[0] == [(("u:A?<s>a:", "y<s>"), ("u:A?<s>a:", "n<s>"), False)]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(*[st.text("ab ", min_size=1, max_size=6).filter(str.strip)] * 2)
def test_an_implicit_prompt_loses_no_text_and_leaves_each_side_some(chosen, rejected):
    assume(chosen != rejected)
    example = parse_example("dpo", {"chosen": chosen, "rejected": rejected}, "")
    assert all(example.answers) and [(example.prompt or "") + side for side in example.answers] == [chosen, rejected]


def test_a_labelled_row_has_the_answer_of_the_one_before_for_the_kl_term(tmp_path):
    rows = [{"prompt": p, "completion": c, "label": label} for p, c, label in (("a", "x", "TRUE"), ("b", "y", 0))]
    assert read(tmp_path, rows, "kto")[0] == [(("b", "y"), ("b", "x"), False), (("a", "x"), ("a", "y"), True)]


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        ("dpo", PAIR | {"rejected": " yes"}, "chosen and rejected are the same"),
        ("dpo", {"prompt": "A?", "chosen": [ASK, YES], "rejected": [ASK, YES]}, "chosen and rejected are the same"),
        ("kto", PAIR | {"rejected": " yes"}, "chosen and rejected are the same"),
        ("dpo", PAIR | {"rejected": ""}, "chosen or rejected is empty"),
        ("reward", PAIR | {"chosen": None}, "chosen or rejected is empty"),
        ("dpo", {"chosen": [ASK, YES], "rejected": [ASK]}, "chosen or rejected is empty"),
        ("dpo", {"chosen": [ASK, YES], "rejected": [ASK, NO | {"content": None}]}, "chosen or rejected is empty"),
        ("kto", {"prompt": "A?", "completion": "", "label": 0}, "the completion is empty"),
        ("dpo", {"question": "", "chosen": "It is.", "rejected": "It was."}, "its question is empty"),
        ("dpo", {"prompt": None, "chosen": "It is.", "rejected": "It was."}, "its question is empty"),
        ("kto", {"question": math.nan, "chosen": "y", "rejected": "n"}, "its question is empty"),
        ("dpo", {"prompt": "A?", "chosen": "y"}, "chosen or rejected is empty"),
        ("dpo", {"prompt": [ASK], "chosen": [YES, ASK], "rejected": [NO]}, "ends with the user's turn"),
        ("kto", {"prompt": "A?", "completion": "y", "label": None}, "its label is empty"),
        ("dpo", PAIR | {"rejected": math.nan}, "chosen or rejected is empty"),
        ("dpo", PAIR | {"weight": 0}, "as the column 'weight' says"),
        ("reward", PAIR | {"chosen": " yes" * 9}, "beyond --seq-len"),
    ],
)
def test_what_is_left_out_is_said(tmp_path, kind, row, words):
    examples, summary = read(tmp_path, [row, PAIR], kind)
    assert words in summary and "1 left out" in summary and examples == read(tmp_path, [PAIR], kind)[0]


@pytest.mark.parametrize("kind", ["dpo", "kto", "reward"])
def test_all_that_asks_is_in_the_prompt_and_metadata_passes(tmp_path, kind):
    answers = {"completion": "y", "label": True} if kind == "kto" else {"chosen": "y", "rejected": "n"}
    row = {
        "system": "S",
        "history": [["H", "h"]],
        "instruction": "Add",
        "input": "2+2",
        "source": "a b c d",
        "score": 3,
    }
    ((first, *_),), summary = read(tmp_path, [row | answers], kind, seq_len=64)
    assert first == ("s:S<s>u:H<s>a:h<s>u:Add\n\n2+2<s>a:", "y<s>") and "'source', 'score' are not used" in summary


def test_kto_reads_alpaca_rows_with_a_tag(tmp_path):
    rows = [
        {"instruction": "A?", "output": "y", "kto_tag": True},
        {"instruction": "B?", "output": "n", "kto_tag": False},
    ]
    plain = [{"question": row["instruction"], "completion": row["output"], "label": row["kto_tag"]} for row in rows]
    examples = read(tmp_path, rows, "kto")[0]
    assert len(examples) == 2 and examples == read(tmp_path, plain, "kto")[0]


@pytest.mark.parametrize("bad_row_at", [0, 2, 5])
def test_kl_comes_from_all_the_answers_to_other_prompts(tmp_path, bad_row_at):
    rows = [{"prompt": prompt, "completion": f"{prompt}{n}", "label": n < 2} for prompt in "abca" for n in range(4)]
    answers = sorted(row["completion"] for row in rows)
    rows.insert(bad_row_at, {"prompt": "a", "completion": "", "label": False})
    examples = read(tmp_path, rows, "kto")[0]
    assert sorted(own[1] for own, _, _ in examples) == answers
    assert all(own[0] == other[0] != other[1][0] for own, other, _ in examples)
    assert {other[1][1] for _, other, _ in examples} == set("0123")


def test_a_labelled_chat_is_read_as_its_last_answer(tmp_path):
    row = {"prompt": [ASK], "completion": [YES], "label": True}
    assert read(tmp_path, [{"messages": [ASK, YES], "label": True}], "kto") == read(tmp_path, [row], "kto")


def test_a_parquet_file_of_labelled_answers_may_name_its_prompt_otherwise(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"question": ["A?"], "completion": ["y"], "label": [True]})
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
    assert len(prepare_corpus(str(path), using(PLAIN), 64, pack=False, cache=tmp_path, preferences="kto")[0]) == 1


def test_names_and_numbers_beside_answers_with_no_prompt_pass():
    row = {"chosen": "y", "rejected": "n", "split": "train", "meta": {"by": "gpt-4", "score": 2}, "source": "My set"}
    assert parse_example("reward", row, "").answers == ("y", "n")


def test_a_pair_is_two_rows_under_kto_which_are_held_out_together(tmp_path):
    pairs = [{"prompt": prompt, "chosen": f"{prompt}+", "rejected": f"{prompt}-"} for prompt in "abcd"]
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    assert read(tmp_path, pairs, "kto") == read(tmp_path, rows, "kto")
    sides = prepared(tmp_path, pairs, pack=False, preferences="kto", holdout=0.5)
    training, held_out = ({text[0] for text in texts(corpus)} for corpus in sides)
    assert len(training) == len(held_out) == 2 and training.isdisjoint(held_out)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    "endings", [("Sunday", "Sun up"), ("Sun up", "Sunday"), ("Yes", "No"), ("seventy", "seven up")]
)
def test_both_sides_labels_start_where_trl_starts_them(tmp_path, endings):
    from trl.data_utils import common_prefix_length, extract_prompt

    smol = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    row = {side: f"Human: When?\n\nAssistant: {end}" for side, end in zip(("chosen", "rejected"), endings, strict=True)}
    prompt, *whole = (smol.encode(text) for text in (extract_prompt(row)["prompt"], *row.values()))
    start = min(common_prefix_length(prompt, ids) for ids in whole)
    sides, _ = split_example(prepared(tmp_path, [row], using=smol, pack=False, preferences="dpo")[0][0])
    assert [(side[side >= LABEL_BIT] % START_BIT).tolist() for side in sides] == [
        [*ids[start:], smol.eos_token_id] for ids in whole
    ]


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        ("dpo", {"prompt": "A?", "chosen": "y"}, "1 row: left out, as chosen or rejected is empty"),
        ("reward", {"prompt": "A?", "completion": "y"}, "has no chosen"),
        ("kto", {"prompt": "A?", "label": True}, "has no completion"),
        ("kto", {"completion": "y", "label": True}, "has no prompt"),
        ("dpo", PAIR | {"context": "Facts."}, "the column 'context' holds text"),
        ("dpo", {"prompt": "B?", "chosen": [ASK, YES], "rejected": [ASK, NO]}, "the column 'prompt' holds text"),
        ("dpo", {"frage": "Ist das so?", "chosen": "Ja", "rejected": "Jein"}, "no prompt, and the column 'frage'"),
        ("dpo", {"问题": "写一首诗", "chosen": "y", "rejected": "n"}, "no prompt, and the column '问题'"),
        ("kto", {"q": "2+2=", "chosen": "4", "rejected": "5"}, "no prompt, and the column 'q'"),
        ("dpo", {"source": "A good morning", "chosen": "Moin", "rejected": "Ade"}, "and the column 'source'"),
        ("reward", {"info": {"post": "Long story"}, "chosen": "y", "rejected": "n"}, "and the column 'info'"),
        ("dpo", PAIR | {"prompt": "<image>A?", "image_id": "a.JPG"}, "'image_id', but only text is read"),
        ("reward", PAIR | {"images": ["a.png"]}, "only text is read"),
        ("kto", {"prompt": "A?", "completion": "y", "label": 2}, "label is 2"),
        ("dpo", PAIR | {"chosen": [YES]}, "text and the other messages"),
        ("kto", {"prompt": [ASK], "completion": [YES, ASK], "label": True}, "ends with the user"),
        (None, {"messages": [ASK, YES, ASK], "chosen": YES | {"content": "z"}, "rejected": NO}, "add --objective dpo"),
        (None, PAIR, "Add --objective dpo"),
    ],
)
def test_a_row_that_does_not_suit_is_refused(tmp_path, kind, row, words):
    with pytest.raises(FullpipeError, match=words):
        read(tmp_path, [row], kind)
