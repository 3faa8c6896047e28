"""Logprobs in OpenAI's formats for chats and for completions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fullpipe.generation.detokenizer import REPLACEMENT, decode, fallback_byte
from fullpipe.generation.requests import TokenLogprobs

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


class ScoredToken(NamedTuple):
    token: int
    logprobs: TokenLogprobs | None
    text: str  # what it adds to the choice's text
    offset: int  # of the character that holds its first byte


@lru_cache(maxsize=1 << 16)
def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Returns the bytes that a token adds in the middle of a text. They may be part of a character."""
    alone = decode(tokenizer, [token])
    if byte := fallback_byte(tokenizer, token, alone):
        return byte
    piece = tokenizer.convert_ids_to_tokens(token) if REPLACEMENT in alone else None
    if piece is not None and _BYTES.keys() >= set(piece):
        return bytes(map(_BYTES.__getitem__, piece))
    # Only a text's first token loses its leading space, or keeps WordPiece's ##.
    return decode(tokenizer, [token, token])[len(alone) :].encode()


class LogprobsFormatter:
    """The builder of a choice's `logprobs` field. With `as_ids`, a token is named `token_id:N`, as in vLLM."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def for_chat(self, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
        content = []
        for chosen in tokens:
            if chosen.logprobs:
                top = [self._chat_entry(token, logprob, chosen) for token, logprob in chosen.logprobs.top]
                content.append(self._chat_entry(chosen.token, chosen.logprobs.logprob, chosen) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def for_completion(self, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
        return {
            "tokens": [self._name(scored.token, scored) for scored in tokens],
            "token_logprobs": [scored.logprobs and scored.logprobs.logprob for scored in tokens],
            "top_logprobs": [scored.logprobs and self._top_logprobs(scored, scored.logprobs) for scored in tokens],
            "text_offset": [scored.offset for scored in tokens],
        }

    def _top_logprobs(self, chosen: ScoredToken, logprobs: TokenLogprobs) -> dict[str, float]:
        """Returns one position's top logprobs and the chosen token's, by text. Of equal texts the likelier wins."""
        top: dict[str, float] = {}
        for token, logprob in (*logprobs.top, (chosen.token, logprobs.logprob)):
            top.setdefault(self._name(token, chosen), logprob)
        return top

    def _chat_entry(self, token: int, logprob: float, chosen: ScoredToken) -> dict[str, Any]:
        return {"token": self._name(token, chosen), "logprob": logprob, "bytes": list(self._bytes(token, chosen))}

    def _name(self, token: int, chosen: ScoredToken) -> str:
        return f"token_id:{token}" if self._as_ids else self._bytes(token, chosen).decode(errors="backslashreplace")

    def _bytes(self, token: int, chosen: ScoredToken) -> bytes:
        """Returns a candidate token's bytes. The chosen first token has no leading space if the text has none."""
        data = token_bytes(self._tokenizer, token)
        lost_space = token == chosen.token and chosen.offset == 0 and not chosen.text.startswith(" ")
        return data.removeprefix(b" ") if lost_space else data
