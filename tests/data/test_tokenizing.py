"""The word cache gives the tokenizer's own tokens and offsets, or else is not used."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from fullpipe.data import tokenizing
from fullpipe.data.tokenizing import WORD_PATTERNS, WordCache, tokenize_texts

ATOMS = [*" " * 12, "  ", *"\n\r\t\x1c\x85\xa0\u180e\u2003\u3000\u0301", *"aBé12.'/日😀", "'s", "the", "<s>", "<m>"]
TEXTS = st.lists(st.lists(st.sampled_from(ATOMS), max_size=25).map("".join), min_size=1, max_size=3)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


@cache
def merges_across_spaces():
    """A vocabulary that joins whatever the pre-tokenizer leaves together, so that a wrong cut shows."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = BYTES
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=BYTES.alphabet(), show_progress=False)
    backend.train_from_iterator([left + right for left in ATOMS for right in ATOMS], trainer)
    return backend.to_str()


def build(pre_tokenizer=GPT2, added=(), **parts):
    backend = Tokenizer.from_str(merges_across_spaces())
    for name, part in {"pre_tokenizer": pre_tokenizer, **parts}.items():
        setattr(backend, name, part)
    backend.add_special_tokens(["<s>", AddedToken("<m>", lstrip=True), *added])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


USABLE = {
    "gpt2": lambda: build(post_processor=processors.ByteLevel(trim_offsets=True)),
    "neox": lambda: build(added=["  "], normalizer=normalizers.NFC()),
    "smollm": lambda: build(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2])),
    **{f"pattern {n}": lambda pattern=pattern: build(split_by(pattern)) for n, pattern in enumerate(WORD_PATTERNS)},
}
UNUSABLE = {
    "no splitting": lambda: build(BYTES),
    "no pre-tokenizer": lambda: build(None),
    "another pattern": lambda: build(split_by(r"\S+\s*")),
    "a prefix space": lambda: build(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "a normalizer": lambda: build(normalizer=normalizers.Strip()),
    "a token that takes the next space": lambda: build(added=[AddedToken("the", rstrip=True)]),
    "a token of two words": lambda: build(added=["a a"]),
}


@pytest.mark.parametrize("kind", [*USABLE, *UNUSABLE])
def test_tokens_and_places_are_the_tokenizers(kind, monkeypatch):
    monkeypatch.setattr(tokenizing, "_MAX_CACHED_CHARACTERS", 200)
    tokenizer = (USABLE | UNUSABLE)[kind]()
    words = WordCache(tokenizer)
    assert words.is_usable == (kind in USABLE)

    @given(TEXTS)
    @settings(max_examples=100 if words.is_usable else 5, deadline=None, derandomize=True, database=None)
    def check(texts):
        wanted = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        assert [result.tokens.tolist() for result in words.tokenize(texts, locate=False)] == wanted["input_ids"]
        for text, result, offsets in zip(texts, words.tokenize(texts, True), wanted["offset_mapping"], strict=True):
            for at in range(len(text) + 2):
                assert result.locate(at) == (
                    sum(end <= at for _, end in offsets),
                    sum(first < at for first, _ in offsets),
                )

    check()


def test_truncation_that_an_earlier_call_left_is_not_applied():
    tokenizer = build()
    wanted = tokenizer.encode("a B 1 2")
    tokenizer("a B 1 2", truncation=True, max_length=2)
    assert tokenize_texts(tokenizer, ["a B 1 2"], locate=False)[0].tokens.tolist() == wanted


def test_qwens_pattern_is_known():
    from transformers import Qwen2Tokenizer

    backend = Qwen2Tokenizer().backend_tokenizer
    assert json.loads(backend.to_str())["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] in WORD_PATTERNS
