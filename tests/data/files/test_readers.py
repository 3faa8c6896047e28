import csv
import gzip
import io
import json
import tracemalloc
from datetime import date, datetime
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import ipc, parquet

from fullpipe import text
from fullpipe.data import rows
from fullpipe.data.files.json_files import json_records
from fullpipe.data.files.readers import read_rows
from fullpipe.errors import FullpipeError

PAIRS = [("Café, please", 'He said "no"; twice'), ("two\nlines", "007")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("prompt", "completion")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, PAIRS[0], (), ("", ""), PAIRS[1]])
    return out.getvalue()


FILES = [
    ("a.jsonl", LINES),
    ("a.JSONL.txt", "\n" + LINES.replace("\n", "\n \n").replace('"prompt"', '" Prompt "')),
    ("no-extension", LINES),
    ("a.json", json.dumps(RECORDS, indent=2)),
    ("a.json", json.dumps({"version": 1, "data": RECORDS})),
    ("a.json", json.dumps({"conversations": RECORDS})),
    ("a.csv", table()),
    ("a. CSV ", "Text, cleaned, 2024\n\n" + table(";", ("PROMPT ", " Completion"))),
    ("a.csv", "sep=;\n" + table(";") + "prompt;completion\n"),
    ("a.csv", f"```csv\n{table()}```\n"),
    ("a.csv", "A title\n" * 49 + table("|")),
    ("a.csv", table(header=("prompt", "completion", "note", "note"))),
    ("a.tsv", table("\t")),
    ("a.txt", json.dumps([{"id": "x" * 5000, **record} for record in RECORDS], indent=2)),
    ("a.txt", json.dumps({"version": 1, "data": RECORDS}, indent=2)),
]
SAVINGS = [
    str.encode,
    lambda content: content.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda content: gzip.compress(content.encode("utf-16")),
]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(("name", "content"), FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, content, saving):
    (tmp_path / name).write_bytes(saving(content))
    assert [row[1:3] for row in read_rows(tmp_path / name)] == PAIRS


def test_parquet(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist([*RECORDS, {}]), tmp_path / "a.parquet", row_group_size=1)
    assert [row[1:3] for row in read_rows(tmp_path / "a.parquet")] == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_whole_across_the_pieces_it_is_read_in(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "_CHUNK", 3)
    clean = "  é🙂 a\n\n" * 900 + "end"
    (tmp_path / "a.txt").write_bytes(f"\n{clean}\n\n".replace("\n", "\r\r\n").encode(encoding))
    assert ["".join(row.chunks) for row in read_rows(tmp_path / "a.txt")] == [clean]


@pytest.mark.sweep
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.fixed_dictionaries({"text": st.text(), "n": st.none() | st.integers()})), st.integers(1, 9))
def test_json_is_whole_across_the_pieces_it_is_read_in(records, size):
    content = json.dumps(records, indent=1)
    chunks = (content[start : start + size] for start in range(0, len(content), size))
    assert [record for _, record in json_records(chunks, Path("a"))] == records


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b}\n{"text": "c"}', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: the row has 'body', but needs text"),
        ("a.jsonl", b'{"text": "a", "prompt": "b", "completion": "c"}', "line 1: .* text as well as prompt"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: text is given twice"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: text must be a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": ""}]}', "line 1, message 1: the role is 'bot'"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .* cut short"),
        ("a.txt", b'{"question": "a"}\n{"question": "b"}', "line 1: the row has 'question'"),
        ("a.txt", b"{'text': 'a'}\n{'text': 'b'}", "line 1: not valid JSON"),
        ("a.txt", b'{"text": "a"}\nand prose', "line 2: not valid JSON"),
        ("a.json", b'[\n{"id": 1,\n"text" "a"}]', "line 2: not valid JSON: .* on line 3"),
        ("a.csv", b"prompt,completion\na", "line 2: the row has 1 cell"),
        ("a.csv", b"question,answer\na,b", "line 1: no header"),
        ("a.csv", b"text,Text\na,b", "line 2: text is given twice"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d', "line 4: the row has 3 cell"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c', "line 3: a quote is never closed"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: byte 0xe9"),
        ("a.csv.gz", gzip.compress(b"text\nabc", mtime=0)[:-6], "line 1 .* gzip data is broken"),
        ("a.csv", b"id,text\n1,a\0\n", "line 2: byte 0x00"),
        ("a.parquet", b"PAR1 and no more", "row 1: not valid Parquet"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FullpipeError, match=f"{name}, {message}"):
        list(read_rows(tmp_path / name))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", "text\n")])
def test_a_huge_record_is_refused_before_its_end(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(rows, "MAX_RECORD_CHARACTERS", 1000)
    (tmp_path / name).write_bytes(start.encode() + b"a" * 2_000_000 + b"\xff")
    with pytest.raises(FullpipeError, match=r"line 2: .* limit of 1,000"):
        list(read_rows(tmp_path / name))


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nText, and more\nHello, world", ["Text, and more", "Hello, world"]),
        ("text\ntext;more\nHello,world", ["text;more", "Hello,world"]),
        ("Text\nMessages, and more\nText", ["Messages, and more", "Text"]),
        ("id,text\n1,text\n2,b", ["text", "b"]),
        ("Text\n\nid,text\n1,a", ["a"]),
        ("text,id\nText; a; b,1\nc,2", ["Text; a; b", "c"]),
        ("Text, cleaned\nid,text\n1,a", ["a"]),
        ("Text, cleaned\ntext\na, b", ["a, b"]),
    ],
)
def test_a_row_or_title_that_looks_like_a_header_is_not_one(tmp_path, content, texts):
    (tmp_path / "a.csv").write_text(content)
    assert ["".join(row.chunks) for row in read_rows(tmp_path / "a.csv")] == texts


@pytest.mark.parametrize("content", ['{"title": "A"}\n\nProse below it.', "[1] A note", '{"Hi," she said}', "{a}"])
def test_prose_may_start_with_a_bracket(tmp_path, content):
    (tmp_path / "a.md").write_text(content)
    assert ["".join(row.chunks) for row in read_rows(tmp_path / "a.md")] == [content]


@pytest.fixture
def records_of():
    return lambda path: list(read_rows(path, parse=lambda record, where: record))


def write_arrow(table, path):
    if path.suffix == ".parquet":
        return parquet.write_table(table, path)
    with ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table)


def chat(**arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    tool = {"name": "f", "parameters": {"properties": {name: {"type": "string"} for name in arguments}}}
    return {"messages": [{"role": "user", "content": "Go"}, call], "tools": [tool], "label": True}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_structs_gain_no_keys_from_other_rows(tmp_path, records_of, name):
    records = [chat(city="Oslo"), chat(query="plums", binary=[{"a": 1}, {"b": 0.5}, None]), chat()]
    write_arrow(pyarrow.Table.from_pylist(records), tmp_path / name)
    assert records_of(tmp_path / name) == records


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_maps_and_json_cells_keep_their_order_nulls_and_numbers(tmp_path, records_of, name):
    cell = {"z": None, "n": 1, "a": 2.0}
    cells = pyarrow.array([json.dumps(cell)], pyarrow.json_())
    columns = {
        "text": ["a"],
        "map": pyarrow.array([[("z", None), ("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "calls": pyarrow.ListArray.from_arrays([0, 1], pyarrow.StructArray.from_arrays([cells], ["arguments"])),
        "day": [date(2024, 2, 1)],
        "when": [datetime(2024, 2, 1)],
        "image": [{"bytes": b"\x89PNG"}],
    }
    write_arrow(pyarrow.table(columns), tmp_path / name)
    expected = {"text": "a", "map": {"z": None, "a": 1}, "calls": [{"arguments": cell}], "day": "2024-02-01"}
    assert repr(records_of(tmp_path / name)) == repr([expected | {"when": "2024-02-01", "image": b"..."}])


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.json", "[", '{"text": "%s"},', "]"), ("a.csv", "text\n", "%s\n", ""), ("a.txt", "", "%s\n", "")],
)
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name, start, row, end):
    monkeypatch.setattr(text, "_CHUNK", 10_000)
    (tmp_path / name).write_text(start + row % ("a" * 4000) * 1000 + end)
    tracemalloc.start()
    try:
        letters = sum(part.count("a") for row in read_rows(tmp_path / name) for part in row.chunks)
        assert (letters, tracemalloc.get_traced_memory()[1] < 1_000_000) == (4_000_000, True)
    finally:
        tracemalloc.stop()
