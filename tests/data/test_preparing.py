import io
from fractions import Fraction

import pytest
from rich.console import Console

from fullpipe.data.preparing import prepare_corpus
from tests.data.templates import answer, user
from tests.data.tools import prepared, save, tokenizer

TEXT, SHORT = {"text": "word " * 700}, {"prompt": "Q", "completion": "A"}


def pair(tokens):
    return {"prompt": "Q" * (tokens - 2), "completion": "A"}


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    ("rows", "limit", "options", "length"),
    [
        ([TEXT], 4096, {"pack": False}, 512),
        ([TEXT, SHORT], 100, {}, 100),
        ([SHORT], 4096, {}, 512),
        ([SHORT], 4096, {"pack": False}, 64),
        ([pair(800), TEXT, SHORT, TEXT], 4096, {"holdout": 0.25}, 832),
        ([{"messages": [user("Q"), answer("A" * 2000)]}, TEXT], 1000, {}, 1000),
        ([{"input_ids": [5] * 640}, pair(5000)], 4096, {}, 640),
        ([{"prompt": "Q" * 90, "chosen": "A", "rejected": "B" * 90}], 4096, {"preferences": "dpo", "pack": False}, 192),
    ],
)
def test_the_length_holds_the_rows_and_gives_what_it_gives_when_passed(
    tmp_path, rows, limit, options, length, adds_bos
):
    (other := tmp_path / "other").mkdir()
    fitted = prepared(tmp_path, rows, limit, tokenizer(adds_bos), fit_length=True, **options)
    given = prepared(other, rows, length, tokenizer(adds_bos), **options)
    assert [(one.fingerprint, one.summary) for one in fitted if one] == [
        (one.fingerprint, one.summary) for one in given if one
    ]


def test_all_sources_count_and_each_is_tokenised_once(tmp_path):
    def source(name, row):
        (tmp_path / name).mkdir()
        return save(tmp_path / name, [row])

    training, evaluation = [source("a", TEXT), source("b", pair(600))], source("c", pair(700))
    console, weights = Console(file=io.StringIO()), [Fraction(1), Fraction(2)]

    def length(data, seq_len, **options):
        return prepare_corpus(data, tokenizer(), seq_len, cache=tmp_path / "cache", console=console, **options)[
            0
        ].seq_len

    for _ in range(2):
        assert length(training, 2048, weights=weights, fit_length=True, also_fit=[evaluation]) == 704
    assert length(training, 704, weights=weights) == length(evaluation, 704) == 704
    assert console.file.getvalue().count("tokenising") == 3
    assert not list(tmp_path.rglob("*.spool"))
