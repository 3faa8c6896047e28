import json

import pytest

from fullpipe.data.preparing import iter_documents, prepare_corpus
from fullpipe.data.rows import parse_row
from fullpipe.errors import FullpipeError
from tests.data.templates import HEADERS, PLAIN, Seen, answer, call, result, user, using
from tests.data.tools import prepared, save, texts, tokenizer

SYSTEM = {"role": "system", "content": "S"}
CHAT = [user("Q"), answer("A")]
FUNCTION = {"name": "sky", "description": "Looks up."}
ASKED = {"name": "sky", "arguments": '{"city": "Oslo"}'}
AGENT = {
    "messages": [SYSTEM, user("Q"), call({"city": "Oslo"}), result("Rain"), answer("A")],
    "tools": [{"type": "function", "function": FUNCTION}],
}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, CHAT),
        (
            {"instruction": "Add", "input": "2+2", "output": 4, "system": "S", "history": [["Q", "A"]]},
            [SYSTEM, *CHAT, user("Add\n\n2+2"), answer("4")],
        ),
        ({"conversations": sharegpt(("system", "S"), ("Human", "Q"), ("gpt", "A"))}, [SYSTEM, *CHAT]),
        ({"conversations": json.dumps(CHAT), "system": "S"}, [SYSTEM, *CHAT]),
        (
            {
                "conversations": sharegpt(
                    ("human", "Q"), ("function_call", json.dumps(ASKED)), ("observation", "Rain"), ("gpt", "A")
                ),
                "system": "S",
                "tools": json.dumps(AGENT["tools"]),
            },
            AGENT,
        ),
        (
            {
                "messages": [
                    SYSTEM,
                    user("Q"),
                    answer(None, function_call=ASKED),
                    result("Rain") | {"role": "function"},
                    answer("A"),
                ],
                "functions": [FUNCTION],
            },
            AGENT,
        ),
        ({"instruction": "Add", "context": "2+2", "output": "4"}, [user("Add\n\n2+2"), answer("4")]),
        ({"messages": CHAT, "system_prompt": "S"}, [SYSTEM, *CHAT]),
        ({"prompt": "Q", "completion": "A", "system": "S"}, {"prompt": "S\n\nQ", "completion": "A"}),
        ({"prompt": "Q", "completion": [answer("A", tool_calls=[])], "label": True}, CHAT),
        ([user([{"type": "text", "value": "Q"}]), answer([{"type": "output_text", "text": "A"}], weight=1)], CHAT),
    ],
)
def test_every_layout_is_the_same_chat(row, same):
    assert vars(Seen(row)) == vars(Seen(same))


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": "0.0"}, {"train": False}, {"mask": True}, {"loss": 0}])
def test_an_answer_that_is_marked_so_is_seen_but_not_learned(flag):
    seen = Seen({"messages": [user("Q"), answer("Wrong", **flag), *CHAT], "system": "S"})
    assert "Wrong" in seen.text and seen.learned == ["A<|end|>"]


@pytest.mark.parametrize(
    ("row", "learned", "note"),
    [
        ({"messages": CHAT, "label": False}, [], "left out, as the column 'label' says"),
        ({"prompt": "Q", "completion": "A", "label": "False"}, [], "left out, as the column 'label' says"),
        ({"messages": CHAT, "weight": 0}, [], "left out, as the column 'weight' says"),
        ({"messages": CHAT, "prompt": "Q", "id": 1, "source": "a web page"}, ["A<|end|>"], "'id', 'source' are not"),
        ({"messages": CHAT, "reasoning": "off", "images": [], "num_images": 0}, ["A<|end|>"], "'reasoning', 'num_"),
        ({"text": "ab", "image": "a.png"}, ["b</s>"], "the column 'image' is not used"),
        ({"messages": CHAT, "file_name": "a.png", "answer": "42"}, ["A<|end|>"], "'file_name', 'answer' are not"),
        ([user("Q"), answer("A", thought="off", tool_use=False)], ["A<|end|>"], "drops the field 'thought'"),
        ({"text": "", "body": "Words"}, [], "the column 'body' is not used"),
        ({"text": "ab", "label": 0}, ["b</s>"], "the column 'label' is not used"),
        ({"messages": CHAT, "rejected": CHAT, "weight": 2}, ["A<|end|>"], "'rejected', 'weight' are not used"),
        ([user("Q", train=True), answer("A")], ["A<|end|>"], "only answers are"),
        ({"instruction": "Q", "output": "A", "text": "QA"}, ["A</s>"], "to train on instruction and output instead"),
    ],
)
def test_a_field_is_obeyed_or_named(row, learned, note):
    seen = Seen(row)
    assert seen.learned == learned and note in seen.notes


@pytest.mark.parametrize(
    ("field", "usual"),
    [({"thought": "It is so."}, "reasoning_content"), ({"function_calls": [FUNCTION]}, "tool_calls")],
)
def test_an_answers_reasoning_or_calls_under_a_name_that_is_not_read_are_refused(field, usual):
    with pytest.raises(FullpipeError, match=f"rename it to {usual}"):
        Seen([user("Q"), answer("A", **field)])
    assert Seen([user("Q"), answer("B", weight=0, **field), *CHAT]).learned == ["A<|end|>"]


IDS = tokenizer().encode("abcd</s>")


@pytest.mark.parametrize(
    ("others", "text", "learned"),
    [
        ({}, "abcd</s>", ["bcd</s>"]),
        ({"labels": [-100, -100, *IDS[2:]]}, "abcd</s>", ["cd</s>"]),
        ({"completion_mask": "[0, 0, 0, 1, 1]"}, "abcd</s>", ["d</s>"]),
        ({"assistant_masks": [0, 1, 0, 1, 1], "labels": IDS}, "abcd</s>", ["b", "d</s>"]),
        ({"attention_mask": [0, 1, 1, 1, 1]}, "bcd</s>", ["cd</s>"]),
    ],
)
def test_ready_tokens_are_taken_as_they_are(others, text, learned):
    seen = Seen({"input_ids": IDS, **others}, template=None, adds_bos=True)
    assert (seen.text, seen.learned, seen.stops, seen.notes) == (text, learned, {"</s>"}, "")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, -2]}, r"input_ids\[1\] is -2"),
        ({"input_ids": [[1, 2]]}, r"input_ids\[0\] is \[1, 2\]"),
        ({"input_ids": [1, 2], "labels": [2]}, "1 values for 2 input_ids"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "do not shift"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "rename chosen"),
        ({"messages": [answer("A", weight=-1)]}, "the weight is -1"),
        ({"messages": [answer("A", weight=0.5)]}, "the weight is 0.5"),
        ({"messages": [SYSTEM, *CHAT], "system": "Other"}, "the column 'system' holds text"),
        ({"messages": CHAT, "context": "Facts."}, "the column 'context' holds text"),
        ({"prompt": "Q", "input": "2+2", "completion": "A"}, "the column 'input' holds text"),
        ({"prompt": "Q", "completion": "A", "tools": [FUNCTION]}, "the column 'tools' holds text"),
        ({"prompt": "Q", "completion": "A", "reasoning": "It is so."}, "the column 'reasoning' holds text"),
        ({"text": "Why?", "response": "Because."}, "the column 'response' holds text"),
        ({"messages": [*CHAT, user("Why?")], "response": "Because."}, "the column 'response' holds text"),
        ({"messages": [user("<video>Q"), answer("A")], "media": ["a b.mp4"]}, "'media', but only text is read"),
        ({"messages": [user("<image>Q"), answer("A")], "images": ["a.png"]}, "'images', but only text is read"),
        ({"prompt": "Q", "completion": "A", "audio_path": "a.wav"}, "'audio_path', but only text is read"),
        ({"text": "<video>A cat.", "video": b"..."}, "'video', but only text is read"),
        ({"input_ids": [1, 2], "pixel_values": [[0.5]]}, "'pixel_values', but only text is read"),
        ({"messages": [user("Q", images=["a.png"]), answer("A")]}, "message 1: it has 'images'"),
        ({"messages": [user([{"type": "input_audio"}]), answer("A")]}, "message 1: it has a part of type"),
        ({"messages": [user([{"type": "text", "words": "Q"}])]}, "a part of content must be"),
        ({"messages": CHAT, "tools": "sky"}, "tools must be a JSON list"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "history must be"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused(row, message):
    with pytest.raises(FullpipeError, match=f"here.*{message}"):
        parse_row(row, "here")


def test_the_summary_counts_rows_by_what_they_lose_and_is_kept_in_the_cache(tmp_path):
    named = {"messages": [user("Q", name="Ann"), answer("A")]}
    rows = [named, named, {"messages": CHAT, "id": 7}, {"messages": CHAT, "label": False}]
    for _ in range(2):
        lines = prepared(tmp_path, rows, using=using(PLAIN))[0].summary.split("\n")
        assert "1 left out" in lines[1]
        assert set(lines[2:]) == {
            "2 rows: the chat template drops the field 'name' of user messages",
            "1 row: the column 'id' is not used",
            "1 row: left out, as the column 'label' says",
        }


def test_stop_tokens_follow_the_labels_and_the_models_own(tmp_path):
    made = using(HEADERS)
    header = made.convert_tokens_to_ids("<|user|>")
    for known, stops in (([], [made.eos_token_id]), ([header], [header])):
        assert prepared(tmp_path, [{"messages": CHAT}], using=made, stop_tokens=known)[0].stop_tokens == stops


def test_sources_are_read_in_turn_and_none_may_add_nothing(tmp_path):
    def source(name, *rows):
        (tmp_path / name).mkdir()
        return save(tmp_path / name, rows)

    both = [source("b", {"text": "one"}, {"text": "no", "label": False}), source("a", {"text": "two"})]
    corpus, _ = prepare_corpus(both, tokenizer(), 8, pack=False, cache=tmp_path)
    assert texts(corpus) == ["one</s>", "two</s>"]
    listed = list(iter_documents(both, tokenizer(), 8))
    assert [document.tokens.tolist() for document in listed] == [sequence.tolist() for sequence in corpus]
    assert listed[1].where == f"{both[1]}, line 1"
    with pytest.raises(FullpipeError, match=r"c/rows\.jsonl is empty"):
        prepare_corpus([*both, source("c")], tokenizer(), 8, cache=tmp_path)
    with pytest.raises(FullpipeError, match=r"(?s)d/rows\.jsonl holds a label.*'label' says"):
        prepare_corpus([source("d", {"text": "no", "label": False}), *both], tokenizer(), 8, cache=tmp_path)


@pytest.mark.parametrize(
    ("row", "advice"), [({"text": "ab"}, "--resize-embeddings"), ({"input_ids": [1, 999]}, "make the input_ids with")]
)
def test_a_token_with_no_embedding_is_refused_with_the_mend(tmp_path, row, advice):
    with pytest.raises(FullpipeError, match=advice):
        prepared(tmp_path, [row], vocabulary=len(tokenizer()) - 1)


def test_a_tables_cells_of_prompt_and_completion_may_hold_messages():
    sides = {"prompt": [{"role": "user", "content": "q"}], "completion": [{"role": "assistant", "content": "z"}]}
    assert parse_row({name: json.dumps(side) for name, side in sides.items()}, "row") == parse_row(sides, "row")


def test_functions_that_are_no_tools_are_an_unused_column():
    row = parse_row({"messages": [{"role": "assistant", "content": "z"}], "functions": "def f(): pass"}, "row")
    assert row.notes == ["the column 'functions' is not used"]


def test_a_parquet_file_is_refused_at_its_first_image(tmp_path):
    import pyarrow.parquet

    rows = [{"messages": CHAT, "images": images} for images in ([], None, [{"bytes": b"PNG"}])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    with pytest.raises(FullpipeError, match="row 3: it has 'images'"):
        prepare_corpus(str(path), tokenizer(), 64, cache=tmp_path)
