"""The tokens that a grammar allows next. Imports neither torch nor transformers."""

import re
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from fullpipe.errors import FullpipeError

_END = "<|end of the grammar|>"


class GrammarError(FullpipeError):
    """A grammar is invalid, allows nothing, or is over one of llguidance's limits."""


class GrammarVocabulary:
    """A tokenizer as llguidance reads it. `size` counts the model's logits.

    llguidance's end token is one that is added for the purpose, so one vocabulary serves any request's stop tokens.
    """

    def __init__(self, tokenizer_json: str, size: int) -> None:
        tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.add_special_tokens([_END])
        self.size = size
        self.end: int = tokenizer.get_vocab()[_END]
        self.tokenizer = LLTokenizer(tokenizer.to_str(), n_vocab=max(size, self.end + 1), eos_token=self.end)


class GrammarMatcher:
    """One answer's position in a grammar. It allows a stop token only if the answer is complete with or before it."""

    def __init__(self, matcher: LLMatcher, vocabulary: GrammarVocabulary, stop_tokens: frozenset[int]) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._stop_tokens = stop_tokens

    @classmethod
    def compile(cls, vocabulary: GrammarVocabulary, grammar: str, stop_tokens: frozenset[int]) -> Self:
        matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return cls(matcher, vocabulary, frozenset(token for token in stop_tokens if token < vocabulary.size))

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._vocabulary, self._stop_tokens)

    def accept(self, token: int) -> None:
        """Advances past a sampled token. A token that the grammar does not allow makes the next `mask` fail."""
        self._matcher.consume_token(token)

    def mask(self) -> bytes:
        """Returns a bit for each token that may come next, lowest first. Raises GrammarError if there is none."""
        bits = int.from_bytes(self._matcher.compute_bitmask(), "little")
        if self._matcher.is_error():
            # Around the reason stand a place in the grammar's text, an excerpt of that, and llguidance's own state.
            reason = re.split(r"\n<|\n\s*\d+ \|", re.sub(r"\Aat \d+\(\d+\): ", "", self._matcher.get_error()))[0]
            raise GrammarError("no text matches it" if reason.startswith("NoExtension") else " ".join(reason.split()))
        is_whole = bits >> self._vocabulary.end & 1
        bits ^= is_whole << self._vocabulary.end
        for token in self._stop_tokens:
            if is_whole:
                bits |= 1 << token
            elif bits >> token & 1 and not self._is_complete_with(token):
                bits ^= 1 << token
        bits &= (1 << self._vocabulary.size) - 1
        if not bits:
            raise GrammarError("none of the model's tokens can continue the answer")
        return bits.to_bytes(-(-self._vocabulary.size // 8), "little")

    def _is_complete_with(self, token: int) -> bool:
        """Returns whether the answer would match the whole grammar after one more `token`."""
        trial = self._matcher.deep_copy()
        return trial.consume_token(token) and trial.is_accepting()
