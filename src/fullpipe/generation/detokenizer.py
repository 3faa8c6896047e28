"""Incremental detokenization, with the very text that `tokenizer.decode` gives for all the tokens at once.

The `DecodeStream` of tokenizers does not do: it cannot give up an unfinished character at the end, and it raises an
error when an invalid byte changes the text of the byte-fallback tokens before it. Imports no torch.
"""

import codecs
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

REPLACEMENT = "\ufffd"  # what invalid bytes and an unfinished character decode to
_WINDOW = 4  # tokens of context, which is enough for the longest character
_MAX_CONTEXT = 64  # tokens of a prompt
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenText(NamedTuple):
    """The text that one token completes. A special token has its spelling here, even if that is to be skipped."""

    token: int
    text: str
    special: bool = False


class Detokenizer:
    """An incremental detokenizer, which gives each token's text, in order, once no later token can change it.

    Two things stay pending: a token that ends within a character, and a run of byte-fallback tokens such as `<0xE2>`,
    all of which become U+FFFD if one is invalid. Each token takes constant time, amortised over such a run.
    """

    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self.skip_special_tokens = skip_special_tokens
        self.preview: list[str] = []  # the pending text, as far as it is whole characters
        self._window: list[int] = []  # the last tokens, on which the text of the next depends
        self._window_text = ""
        self._pending: list[TokenText] = []
        self._byte_run: list[int] = []  # the indices of the byte-fallback tokens in `_pending`
        self._utf8: codecs.IncrementalDecoder | None = None  # for the run; None once that is invalid

    @property
    def last_pending(self) -> TokenText | None:
        return self._pending[-1] if self._pending else None

    def add(self, token: int) -> list[TokenText]:
        """Takes the next token, and returns the texts of the tokens that are now final."""
        alone = decode(self._tokenizer, [token], skip_special_tokens=True)
        spelling = "" if alone else decode(self._tokenizer, [token])
        unknown = not (alone or spelling) and self._tokenizer.convert_ids_to_tokens(token) is None
        if unknown or (spelling and self.skip_special_tokens):
            self._pending.append(TokenText(token, spelling, special=not unknown))
            return self.flush() if len(self._pending) == 1 else []
        if (byte := fallback_byte(self._tokenizer, token, alone)) is not None:
            self._extend_byte_run(token, byte)
            return []
        final = self.flush()
        before, after = self._extend_window([token])
        start = len(before)
        # Bytes that continue a character take fewer characters in place than they do alone.
        if final and before.endswith(REPLACEMENT) and len(after) < start + len(alone) and alone[0] == REPLACEMENT:
            final[0] = final[0]._replace(text=final[0].text[:-1])
            start -= 1
        if len(self._window) > 4 * _WINDOW:
            self._window = self._window[-_WINDOW:]
            self._window_text = decode(self._tokenizer, self._window)
        piece = TokenText(token, after[start:], special=bool(spelling))
        if not piece.text.endswith(REPLACEMENT):
            return [*final, piece]
        self._pending = [piece]
        self.preview = [piece.text[:-1]]
        return final

    def flush(self) -> list[TokenText]:
        """Returns the pending tokens' texts, as they are if no token follows."""
        if self._byte_run:
            self._end_byte_run()
        pieces = self._pending
        self._pending, self.preview = [], []
        return pieces

    def _extend_window(self, tokens: list[int]) -> tuple[str, str]:
        """Appends tokens to the decoding window, and returns its text before and after."""
        before = self._window_text
        self._window += tokens
        self._window_text = decode(self._tokenizer, self._window)
        return before, self._window_text

    def _extend_byte_run(self, token: int, byte: bytes) -> None:
        if not self._byte_run:
            self._utf8 = codecs.getincrementaldecoder("utf-8")()
        try:
            character = self._utf8.decode(byte) if self._utf8 else ""
        except UnicodeDecodeError:
            self._utf8, character = None, ""
        self.preview += character
        self._byte_run.append(len(self._pending))
        self._pending.append(TokenText(token, character))

    def _end_byte_run(self) -> None:
        """Divides the run's decoded text among its tokens, from the end, since a leading space may be stripped."""
        pieces = self._pending
        before, after = self._extend_window([pieces[index].token for index in self._byte_run])
        text = after[len(before) :]
        valid = self._utf8 is not None and not self._utf8.getstate()[0]
        end = len(text)
        for index in reversed(self._byte_run):
            size = len(pieces[index].text) if valid else 1
            start = 0 if index == self._byte_run[0] else max(0, end - size)
            pieces[index] = pieces[index]._replace(text=text[start:end])
            end = start
        self._byte_run = []


def decode(tokenizer: Any, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
    text = tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
    return str(text)


def fallback_byte(tokenizer: Any, token: int, text: str) -> bytes | None:
    """Returns the byte of a byte-fallback token, or None for any other. `text` is what the token decodes to alone."""
    if len(text) > 1 or not (text.isascii() or text == REPLACEMENT):
        return None
    found = _BYTE_TOKEN.fullmatch(tokenizer.convert_ids_to_tokens(token) or "")
    return bytes.fromhex(found[1]) if found else None


def prompt_context(tokenizer: Any, prompt: Sequence[int]) -> Sequence[int]:
    """Returns the prompt's last tokens, on which the output's text depends. They start at a whole character."""
    starts_a_character, words = len(prompt), 0
    for start in reversed(range(max(0, len(prompt) - _MAX_CONTEXT), len(prompt))):
        text = decode(tokenizer, prompt[start : start + 1], skip_special_tokens=True)
        byte = fallback_byte(tokenizer, prompt[start], text)
        words += bool(text) and byte is None
        if words == _WINDOW or start == 0:
            return prompt[start:]
        if byte is None or byte[0] >> 6 != 0b10:
            starts_a_character = start
    return prompt[starts_a_character:]
