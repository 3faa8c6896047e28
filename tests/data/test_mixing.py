"""Sources with weights, and tokenising on several cores."""

import json
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe import FullpipeError
from fullpipe.data import workers
from fullpipe.data.corpus import count_draws
from fullpipe.data.preparing import prepare_corpus
from tests.data.tools import prepared, texts, tokenizer


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=6), st.integers(0, 10**12), st.integers(0, 99))
def test_each_position_draws_from_one_source_and_the_shares_hold_at_every_length(weights, position, seed):
    weights = list(map(Fraction, weights))
    before, after = (count_draws(at, weights, seed) for at in (position, position + 1))
    assert sorted(b - a for a, b in zip(before, after, strict=True)) == [0] * (len(weights) - 1) + [1]
    assert count_draws(0, weights, seed) == [0] * len(weights)
    for count, weight in zip(before, weights, strict=True):
        assert abs(count - position * weight / sum(weights)) < len(weights)


def test_a_small_source_repeats_only_once_all_of_it_has_come(tmp_path):
    for name, rows in (("a", 40), ("b", 6)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": f"{name}{n}"}) + "\n" for n in range(rows)))
    sources, options = [str(tmp_path / f"{name}.jsonl") for name in "ab"], {"pack": False, "cache": tmp_path / "cache"}
    corpus, held_out = prepare_corpus(
        sources, tokenizer(), 16, holdout=0.2, weights=[Fraction(1), Fraction(3)], **options
    )
    all_texts, numbers = texts(corpus), [corpus.index_at(at, seed=1) for at in range(64)]
    seen = Counter(all_texts[number] for number in numbers)
    assert Counter((text[0], times) for text, times in seen.items()) == {("a", 1): 16, ("b", 9): 2, ("b", 10): 3}
    assert Counter(text[0] for text in texts(held_out)) == {"a": 8, "b": 1} and not seen.keys() & texts(held_out)
    assert numbers != [corpus.index_at(at, seed=2) for at in range(64)]
    assert corpus.indices_in(range(5, 64), 1) == set(numbers[5:])
    assert "b.jsonl is 75.0% of the mix: 9.60 passes over its 5 sequences" in corpus.describe_mix(range(64), 1)[1]
    assert sum(text.startswith("b") for text in texts(corpus.sample(256))) == 190


def rows(count):
    for n in range(count):
        chat = [{"role": "user", "content": f"Is {n} odd?"}, {"role": "assistant", "content": "Yes." * (n % 9)}]
        yield [{"messages": chat, "id": n}, {"text": "word " * (n % 40 + 1)}, {"prompt": "a", "completion": str(n)}][
            n % 3
        ]


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(workers, "_TASK_BYTES", 2000)
    monkeypatch.setattr(workers, "available_cores", lambda: 3)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("kind", [None, "kto"])
def test_workers_give_the_tokens_and_the_summary_of_one_process(tmp_path, monkeypatch, small_tasks, kind):
    data = [{"prompt": f"{n}?", "completion": "ab" * (n % 7 + 1), "label": n % 3 > 0} for n in range(900)]
    found, sent, submit = [], [], workers.ProcessPoolExecutor.submit
    monkeypatch.setattr(workers.ProcessPoolExecutor, "submit", lambda *args: sent.append(None) or submit(*args))
    for name in ("several", "one"):
        (tmp_path / name).mkdir()
        corpora = prepared(tmp_path / name, data if kind else rows(900), holdout=0.1, pack=not kind, preferences=kind)
        found.append([(corpus.fingerprint, corpus.summary) for corpus in corpora])
        monkeypatch.setattr(workers, "available_cores", lambda: 1)
    assert found[0] == found[1] and len(sent) > 20


def test_a_workers_refusal_names_its_line(tmp_path, small_tasks):
    with pytest.raises(FullpipeError, match="line 601: token 999 is outside"):
        prepared(tmp_path, [*rows(600), {"input_ids": [1, 999]}, *rows(600)], vocabulary=300)
