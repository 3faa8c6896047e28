"""Turning a request's tokens into the deltas of an OpenAI message."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.generation.detokenizer import decode
from fullpipe.generation.requests import NO_TOKEN, TokenOutput
from fullpipe.generation.text_stream import TextOptions, TextStream
from fullpipe.serving.chat.calls import Json
from fullpipe.serving.chat.parsing import Parser


class OutputProcessor:
    """One request's detokenizer, stop conditions and parser."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int],
        options: TextOptions,
        parser: Parser,
        stop_tokens: Collection[int] = (),
    ) -> None:
        self.tokenizer, self._parser = tokenizer, parser
        self._stop_tokens = stop_tokens
        self._options = replace(options, is_parsed=parser.reads_markup)
        self.stream = TextStream(tokenizer, prompt, self._options)
        self.tokens: list[int] = []  # with the stop token
        self.text_length = 0  # of the text that the parser has been given
        self.finish_reason: str | None = None

    def add(self, token: TokenOutput) -> list[Json]:
        """Returns the deltas for a new token. If only this object then has a `finish_reason`, cancel the request."""
        if token.token in self._stop_tokens:
            token = token._replace(finish_reason="stop")
        pieces = []
        if token.token != NO_TOKEN:
            self.tokens.append(token.token)
            if token.finish_reason != "stop" or self._options.include_stop:
                pieces = self.stream.add(token.token)
        if token.finish_reason or self.stream.stopped:
            pieces += self.stream.finish()
            self.stream.texts += [""] * (len(self.tokens) - len(self.stream.texts))  # the stop token's
        self.finish_reason = "stop" if self.stream.stopped else token.finish_reason
        deltas = []
        for piece in pieces:
            self.text_length += len(piece.text)
            deltas += self._parser.feed(piece.text, False, TokenOutput(token.request_id, piece.token, None))
        if not self.finish_reason:
            return deltas
        if token.finish_reason == "stop" and self._options.is_parsed and not self.stream.stopped:
            # A markup parser also gets the stop token, which closes a call in some formats.
            return deltas + self._parser.feed(decode(self.tokenizer, [token.token]), True, token)
        end = TokenOutput(token.request_id, NO_TOKEN, "length" if self.finish_reason == "length" else None)
        return deltas + self._parser.feed("", True, end)


def merge_deltas(deltas: Sequence[Json]) -> Json:
    """Returns the message that streamed deltas add up to, with texts concatenated and tool calls in one list."""
    parts: dict[str, list[Any]] = {}
    for field, value in (item for delta in deltas for item in delta.items()):
        parts.setdefault(field, []).append(value)
    return {key: list(chain(*values)) if key == "tool_calls" else "".join(values) for key, values in parts.items()}
