"""OpenAI's two forms of log-probabilities, and the tokens' bytes and texts in them."""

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
    """The bytes that a token adds within a text. They may be a part of a character."""
    alone = decode(tokenizer, [token])
    if byte := fallback_byte(tokenizer, token, alone):
        return byte
    if REPLACEMENT in alone and _BYTES.keys() >= set(piece := tokenizer.convert_ids_to_tokens(token)):
        return bytes(map(_BYTES.__getitem__, piece))
    # Only a text's first token loses its leading space, or keeps WordPiece's ##.
    return decode(tokenizer, [token, token])[len(alone) :].encode()


class LogprobsFormatter:
    """With `as_ids`, a token is named `token_id:N`, as in vLLM."""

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
            "tokens": [self._token_name(one.token, one) for one in tokens],
            "token_logprobs": [one.logprobs and one.logprobs.logprob for one in tokens],
            "top_logprobs": [one.logprobs and self._top_logprobs(one, one.logprobs) for one in tokens],
            "text_offset": [one.offset for one in tokens],
        }

    def _top_logprobs(self, chosen: ScoredToken, score: TokenLogprobs) -> dict[str, float]:
        """The chosen token is always among them. Of two tokens with one text, the likelier is listed."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (chosen.token, score.logprob)):
            top.setdefault(self._token_name(token, chosen), logprob)
        return top

    def _chat_entry(self, token: int, logprob: float, chosen: ScoredToken) -> dict[str, Any]:
        return {
            "token": self._token_name(token, chosen),
            "logprob": logprob,
            "bytes": list(self._token_bytes(token, chosen)),
        }

    def _token_name(self, token: int, chosen: ScoredToken) -> str:
        return (
            f"token_id:{token}" if self._as_ids else self._token_bytes(token, chosen).decode(errors="backslashreplace")
        )

    def _token_bytes(self, token: int, chosen: ScoredToken) -> bytes:
        """The token that starts a text has no leading space where the text has none."""
        own = token_bytes(self._tokenizer, token)
        lost_space = token == chosen.token and chosen.offset == 0 and not chosen.text.startswith(" ")
        return own.removeprefix(b" ") if lost_space else own
