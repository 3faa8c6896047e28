"""Turns texts into tokens, and finds the tokens at a text's characters.

Most of a tokenizer's time goes into splitting a text, and most words have occurred before. So where no token can reach
from a word into the space after it, each distinct word is tokenized once, and a text's tokens are those of its words.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from fullpipe.data.store import Tokens
from fullpipe.models import compat

_SPACE_AFTER_WORD = re.compile(r" (?<=\S )")
# The patterns of Llama 3, Qwen and gpt-oss. Like GPT-2's, they start a piece at each such space, and never look back.
_CONTRACTION, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _SYMBOLS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+"
WORD_PATTERNS = (
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|\p{{N}}{{1,3}}"
    rf"|{_SYMBOLS}[\r\n/]*|{_SPACES}",
)
_MAX_CACHED_CHARACTERS = 1 << 21  # whose words take about 40 MB
_MAX_MEAN_WORD = 16  # characters; longer words seldom repeat, as in a script without spaces
_TOKEN_BYTES = 4


class Place(NamedTuple):
    """How many tokens have ended by a character, and how many have started before it."""

    ended: int
    started: int


class Tokenized(NamedTuple):
    tokens: Tokens
    locate: Callable[[int], Place] | None  # None if it was not asked for, or the tokenizer has no offsets


def tokenize_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str], locate: bool) -> list[Tokenized]:
    """Returns each text's tokens, with no special ones added."""
    if not locate and (backend := compat.plain_backend(tokenizer)):
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)  # which tracks no offsets
        return [Tokenized(np.array(encoding.ids, np.uint32), None) for encoding in encodings]
    batch = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return [
        Tokenized(np.array(ids, np.uint32), partial(_locate, batch.encodings[index]) if batch.encodings else None)
        for index, ids in enumerate(batch["input_ids"])
    ]


class WordCache:
    """A tokenizer that remembers the tokens of words. It works on one thread, where a tokenizer would use them all."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._backend = tokenizer, compat.plain_backend(tokenizer)
        self.is_usable = self._backend is not None and _splits_after_words(self._backend)
        self._tokens: dict[str, bytes] = {}  # of each word, with the space before it
        self._characters = 0

    def tokenize(self, texts: list[str], locate: bool) -> list[Tokenized]:
        """Returns what `tokenize_texts` does."""
        split = [_SPACE_AFTER_WORD.split(text) for text in texts] if self.is_usable else []
        if not split or sum(map(len, texts)) > _MAX_MEAN_WORD * sum(map(len, split)):
            return tokenize_texts(self._tokenizer, texts, locate)
        if self._characters > _MAX_CACHED_CHARACTERS:
            self._tokens, self._characters = {}, 0
        new = list(set[str]().union(*split).difference(self._tokens))
        self._tokens.update(zip(new, self._encode([f" {word}" for word in new]), strict=True))
        self._characters += sum(map(len, new))
        results = []
        for words, first in zip(split, self._encode([words[0] for words in split]), strict=True):
            parts = [first, *map(self._tokens.__getitem__, words[1:])]
            tokens = np.frombuffer(bytearray().join(parts), np.uint32)
            results.append(Tokenized(tokens, self._locator(words, parts) if locate else None))
        return results

    def _encode(self, texts: list[str]) -> list[bytes]:
        return [result.tokens.tobytes() for result in tokenize_texts(self._tokenizer, texts, locate=False)]

    def _locator(self, words: Sequence[str], parts: Sequence[bytes]) -> Callable[[int], Place]:
        """Returns a function that finds a character's word, and tokenizes that again for its offsets."""
        letters, sizes = [0, *accumulate(map(len, words))], [0, *accumulate(map(len, parts))]

        def word_start(index: int) -> int:
            return letters[index] + max(0, index - 1)

        def locate(character: int) -> Place:
            index = bisect_right(range(len(words)), character, key=word_start) - 1
            # A post-processor may treat the offsets of a text's first token apart, so a letter goes first.
            lead = "a " if index else ""
            encoding = self._backend.encode(lead + words[index], add_special_tokens=False)
            place = _locate(encoding, character - word_start(index) + bool(lead))
            earlier = sizes[index + 1] // _TOKEN_BYTES - len(encoding)
            return Place(earlier + place.ended, earlier + place.started)

        return locate


def _locate(encoding: Any, character: int) -> Place:
    """Searches the offsets in place, since copying them all out would take a fifth as long as tokenizing."""
    tokens, offsets = range(len(encoding)), encoding.token_to_chars
    ended = bisect_right(tokens, character, key=lambda token: offsets(token)[1])
    return Place(ended, bisect_left(tokens, character, key=lambda token: offsets(token)[0]))


def _splits_after_words(backend: Any) -> bool:
    """Returns whether the text on each side of a space that follows a word is sure to be tokenized by itself."""
    if getattr(backend.model, "dropout", None) or type(backend.normalizer).__name__ not in ("NoneType", "NFC"):
        return False
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or _SPACE_AFTER_WORD.search(token.content) for token in added):
        return False
    try:
        described = json.loads(backend.pre_tokenizer.__getstate__())
    except Exception:  # there is none, or it is written in Python
        return False
    match [step for step in described.get("pretokenizers", [described]) if step["type"] != "Digits"]:
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False},
        ]:
            return pattern in WORD_PATTERNS
    return False
