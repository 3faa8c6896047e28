"""The oracle is `tokenizer.decode` on all the tokens at once."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.generation.detokenizer import Detokenizer
from fullpipe.generation.offline import OfflineSource
from fullpipe.generation.requests import Request, SamplingParams, TokenOutput
from fullpipe.generation.text_stream import TextOptions, TextStream
from tests.generation.vocabularies import KINDS, SPECIAL, tokenizer_of

seeded = settings(max_examples=150, deadline=None, derandomize=True)
each_kind = pytest.mark.parametrize("kind", KINDS)


def tokens_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def decode(tokenizer, tokens, skip=True):
    return tokenizer.decode(tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def sequences(tokenizer):
    """Whole characters, their parts, odd tokens, and an id that only pads the model's vocabulary."""
    whole = [tokens_of(tokenizer, text) for text in ("It leaves", "a", "ab", " ", "\n", "é", "€", "😀", "\ufffd")]
    rare = ["<0x20>", "<0xFF>", "▁▁", "##b", *SPECIAL]
    vocabulary = tokenizer.get_vocab()
    odd = {vocabulary[name] for name in rare if name in vocabulary} | {len(tokenizer) + 1}
    odd |= {token for tokens in whole for token in tokens} | set(range(len(tokenizer) - 10, len(tokenizer) - 3))
    parts = st.sampled_from(whole) | st.sampled_from([[token] for token in sorted(odd)])
    return st.lists(parts, max_size=24).map(lambda some: [token for part in some for token in part])


def run(tokenizer, prompt, answer, **options):
    """The stream, and the text that it released for each token that it took and at the end."""
    stream, released = TextStream(tokenizer, prompt, TextOptions(**options)), []
    for token in answer:
        if not stream.stopped:
            released.append("".join(piece.text for piece in stream.add(token)))
    return stream, [*released, "".join(piece.text for piece in stream.finish())]


@pytest.mark.every_case
@pytest.mark.sweep
@each_kind
@seeded
@given(data=st.data(), skip=st.booleans())
def test_the_pieces_are_the_text_of_all_the_tokens_wherever_the_prompt_ends(kind, data, skip):
    tokenizer = tokenizer_of(kind)
    tokens = data.draw(sequences(tokenizer))
    detokenizer = Detokenizer(tokenizer, skip)
    pieces = [piece for token in tokens for piece in detokenizer.add(token)] + detokenizer.flush()
    texts = ["" if skip and piece.special else piece.text for piece in pieces]
    assert [piece.token for piece in pieces] == tokens
    assert "".join(texts) == decode(tokenizer, tokens, skip)

    cut = data.draw(st.integers(0, min(len(tokens), 64)))
    stream, released = run(tokenizer, tokens[:cut], tokens[cut:], skip_special_tokens=skip)
    assert "".join(released) == "".join(texts[cut:]) and stream.texts == texts[cut:]
    assert stream.prompt_tail == texts[cut - len(stream.prompt_tail) : cut]


@each_kind
@seeded
@given(data=st.data(), stop=st.lists(st.text("abé😀\n <s", min_size=1, max_size=2), min_size=1, max_size=2))
def test_an_answer_ends_at_the_first_token_whose_text_holds_a_stop(kind, data, stop):
    tokenizer = tokenizer_of(kind)
    prompt, answer = tokens_of(tokenizer, "It leaves at"), data.draw(sequences(tokenizer))
    texts = [decode(tokenizer, prompt + answer[:count])[len("It leaves at") :] for count in range(len(answer) + 1)]
    count = next((count for count, text in enumerate(texts) if any(one in text for one in stop)), len(answer))
    stream, released = run(tokenizer, prompt, answer, stop=stop)
    assert len(released) - 1 == count
    end = min((texts[count].index(one) for one in stop if one in texts[count]), default=None)
    assert ("".join(released), stream.stopped) == (texts[count][:end], end is not None)


@each_kind
def test_the_first_word_keeps_its_space(kind):
    tokenizer = tokenizer_of(kind)
    tokens = tokenizer.encode("It leaves at seven")
    assert run(tokenizer, tokens[:-1], tokens[-1:])[1] == [" seven", ""]
    source = OfflineSource([Request(0, tuple(tokens[:-1]), 9, SamplingParams(), frozenset())], [" seven"], tokenizer)
    source.poll(False)
    source.emit([TokenOutput(0, tokens[-1], None)])
    assert source.poll(False).cancelled == [0]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_character_that_the_prompt_starts_belongs_to_the_answer(kind):
    tokenizer = tokenizer_of(kind)
    tokens = tokenizer.encode("a" + "😀" * 30)
    assert "".join(run(tokenizer, tokens[:-6], tokens[-6:])[1]) == "😀😀"


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("markup", [False, True])
def test_a_stop_may_spell_a_special_token_but_matches_no_part_of_one(kind, markup):
    tokenizer = tokenizer_of(kind)
    prompt, answer = tokenizer.encode("It"), tokens_of(tokenizer, "a\n<|im_start|>user\nb")
    whole = decode(tokenizer, prompt[1:] + answer, skip=False).removeprefix("It")
    for stop in ("<|im_start|>", "\n<|im_start|>", "<|im_start|>user"):
        stream, released = run(tokenizer, prompt, answer, stop=[stop], is_parsed=markup)
        assert stream.stopped and "".join(released) == whole.partition(stop)[0]
        assert decode(tokenizer, answer[: len(released) - 1], skip=False).endswith(stop)
    stream, released = run(tokenizer, prompt, answer, stop=["<", "start", "<|im_start|>system"], is_parsed=markup)
    assert not stream.stopped and "".join(released) == (whole if markup else whole.replace("<|im_start|>", ""))


def test_only_what_may_become_a_stop_or_a_character_is_held_back():
    tokenizer = tokenizer_of("byte-level")
    assert run(tokenizer, [], [*b"a<bc\xc3"], stop=["<end>", "!"])[1] == ["a", "", "<b", "c", "", "\ufffd"]


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("text", ["a", "😀", "\ufffd", "<s>", None])
def test_the_work_is_linear_in_the_answer(kind, text):
    tokenizer = tokenizer_of(kind)
    unit = tokens_of(tokenizer, text) if text else tokens_of(tokenizer, "é")[-1:]  # or an invalid byte
    answer = unit * (600 // len(unit))
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as spy:
        run(tokenizer, [], answer, stop=["end"])
    assert sum(len(call.args[0]) for call in spy.call_args_list) < 20 * len(answer)
