import errno
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console
from transformers import ByT5Tokenizer

from fullpipe.data import encoding, store
from fullpipe.data.preparing import prepare_corpus
from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.errors import FullpipeError
from tests.data.tools import TEMPLATE, learned, prepared, save, texts, tokenizer

TURNS = [("user", "Hi"), ("assistant", "Hi"), ("user", "And?"), ("assistant", "Bye")]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}
ROWS = [{"text": f"row {number}"} for number in range(100)]


@pytest.mark.parametrize(
    ("adds_bos", "pieces"), [(False, ["one tw", "o thre", "e</s>"]), (True, ["<s>one t", "<s>wo th", "<s>ree</s>"])]
)
def test_long_text_is_split_and_none_is_lost(tmp_path, monkeypatch, adds_bos, pieces):
    monkeypatch.setattr(encoding, "_CHUNK_CHARACTERS", 5)
    corpus, held_out = prepared(tmp_path, [{"text": "one two three"}], 6, tokenizer(adds_bos))
    assert texts(corpus) == pieces and held_out is None
    assert "1 split" in corpus.summary


@pytest.mark.parametrize("make", [tokenizer, ByT5Tokenizer])
def test_only_completions_carry_loss_and_losses_are_counted(tmp_path, make):
    pairs = [("2+2=", 4), ("long", "completion"), ("a very long prompt", "x"), ("none", "")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    corpus, _ = prepared(tmp_path, rows, 8, make(), pack=False)
    assert learned(corpus, make()) == ["4</s>", "comp"]
    assert "4 rows, 14 tokens (6 labelled)" in corpus.summary
    assert "2 rows cut short, 0 split over sequences, 2 left out" in corpus.summary


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        TEMPLATE + "{% if not add_generation_prompt %}END{% endif %}",
        TEMPLATE.replace("assistant: ", "assistant: <think>"),
    ],
)
def test_only_the_assistants_turns_carry_loss(tmp_path, template):
    corpus, _ = prepared(tmp_path, [CHAT], using=tokenizer(template=template))
    assert learned(corpus) == ["Hi</s>Bye</s>"]


def test_smollm2s_template(tmp_path):
    smol = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    corpus, _ = prepared(tmp_path, [CHAT], using=smol)
    assert (corpus[0] % store.START_BIT).tolist() == smol.apply_chat_template(CHAT["messages"])["input_ids"]
    assert learned(corpus, smol) == ["Hi<|im_end|>Bye<|im_end|>"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "is empty"),
        ([CHAT], {"seq_len": 4}, "none of the 1 row.* raise --seq-len"),
        ([CHAT], {"using": tokenizer(template=None)}, "line 1: .* no chat template"),
        ([CHAT], {"using": tokenizer(template="{{ raise_exception('no') }}")}, "line 1: .* refuses the row: no"),
        ([{}, {"text": "a b"}], {"vocabulary": 200}, "line 2: token 220 .* vocabulary of 200"),
        (ROWS[:1], {"holdout": 0.1}, "nothing to train on"),
    ],
)
def test_refusals_leave_no_cache(tmp_path, rows, options, message):
    with pytest.raises(FullpipeError, match=message):
        prepared(tmp_path, rows, **options)
    assert not list(tmp_path.rglob("*.tokens"))


def test_held_out_rows_are_a_share_and_not_trained_on(tmp_path):
    training, held_out = map(texts, prepared(tmp_path, ROWS, holdout=0.1, pack=False))
    assert len(held_out) == 10
    assert sorted(training + held_out) == sorted(row["text"] + "</s>" for row in ROWS)


def test_one_text_file_is_held_out_by_sequences(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 159)
    assert list(map(len, prepare_corpus(str(tmp_path / "a.txt"), tokenizer(), 8, holdout=0.2, cache=tmp_path))) == [
        16,
        4,
    ]


def test_the_fingerprint_follows_the_tokens_and_not_the_file(tmp_path):
    (tmp_path / "a.csv").write_text("Text\r\n" + "\r\n".join(row["text"] for row in ROWS), encoding="utf-16")
    fingerprint = prepare_corpus(str(tmp_path / "a.csv"), tokenizer(), 64, cache=tmp_path)[0].fingerprint
    assert prepared(tmp_path, ROWS)[0].fingerprint == fingerprint
    changed = prepared(tmp_path, [{"text": "row X"}, *ROWS[1:]])[0].fingerprint
    assert [key for key in changed if changed[key] != fingerprint[key]] == ["token checksum"]


def builds(source, folder, using=None):
    console = Console(file=io.StringIO())
    prepare_corpus(source, using or tokenizer(), 64, cache=folder / "cache", console=console)
    return console.file.getvalue().count("tokenising")


def test_one_of_many_callers_builds_and_another_template_builds_again(tmp_path):
    source = save(tmp_path, [CHAT] * 50)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: builds(source, tmp_path), range(4))) == 1
    assert builds(source, tmp_path, tokenizer(template="!" + TEMPLATE)) == 1


@pytest.mark.parametrize("name", ["training.tokens", "training.index", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda raw: raw[:-4], lambda raw: raw.replace(b"\0", b"\1").replace(b"1", b"2")])
def test_a_broken_cache_is_rebuilt(tmp_path, name, damage):
    source = save(tmp_path, ROWS)
    builds(source, tmp_path)
    (path,) = tmp_path.rglob(name)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert [builds(source, tmp_path), builds(source, tmp_path)] == [1, 0]
    assert path.read_bytes() == whole


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def write(self, sequence):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store.SequenceWriter, "write", write)
    with pytest.raises(FullpipeError, match=r"cannot write the data cache .* No space left"):
        prepared(tmp_path, ROWS)


def test_a_hub_data_set_gives_the_tokens_of_its_rows(tmp_path, monkeypatch):
    import datasets

    def load_dataset(name, config, split):
        assert (name, config, split) == ("owner/name", "en", "test")
        return datasets.Dataset.from_json(save(tmp_path, [CHAT] * 3), cache_dir=str(tmp_path / "hub"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    corpus, _ = prepare_corpus("owner/name:en@test", tokenizer(), 64, cache=tmp_path)
    assert corpus.fingerprint == prepared(tmp_path, [CHAT] * 3)[0].fingerprint
    with pytest.raises(FullpipeError, match="owner/typo is not a local path, and the hub"):
        prepare_corpus("owner/typo", tokenizer(), 64, cache=tmp_path)
