"""Streaming of an output's text, up to its first stop string. Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fullpipe.errors import FullpipeError
from fullpipe.generation.detokenizer import Detokenizer, TokenText, prompt_context


@dataclass(frozen=True)
class TextOptions:
    stop: Sequence[str] = ()
    include_stop: bool = False  # whether the text keeps the stop string or stop token that ends it
    min_tokens: int = 0  # a stop string within so many tokens is ignored
    skip_special_tokens: bool = True
    is_parsed: bool = False  # whether a parser reads the text, and so gets all special tokens
    strip_space: bool = False  # whether a space at the start belongs to the chat template
    special_in_prompt: bool = False  # whether the prompt's special tokens count as text, as they do in an echo


class TextStream:
    """The text that an output's tokens add to its prompt, released as soon as it cannot be part of a stop string.

    A character that the prompt leaves unfinished belongs to the output that completes it. A stop string may spell out
    a special token that is skipped, but cannot match a mere part of one.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], options: TextOptions) -> None:
        self.stopped = False
        self.texts: list[str] = []  # of each output token whose text is final, whatever a stop string cuts off
        self._options, self._stop = options, stop_strings(options.stop)
        self._max_stop_length = max(map(len, self._stop), default=0)
        self._skips_special = options.skip_special_tokens and not options.is_parsed
        self._held: list[TokenText] = []
        self._num_tokens = 0
        self._at_start = True
        self._detokenizer = Detokenizer(tokenizer, self._skips_special and not options.special_in_prompt)
        context = prompt_context(tokenizer, prompt)
        self._tail_size = len(context) - sum(len(self._detokenizer.add(token)) for token in context)
        self._tail: list[str] = []
        self._detokenizer.skip_special_tokens = self._skips_special
        self._detokenizer.preview.clear()

    @property
    def prompt_tail(self) -> list[str] | None:
        """The texts of the prompt's last tokens, as far as the output can change them, or None until they are final."""
        return self._tail if len(self._tail) == self._tail_size else None

    def add(self, token: int) -> list[TokenText]:
        """Takes the next token, and returns the text that is now safe to show. A stop string sets `stopped`."""
        if self.stopped:
            return []
        self._num_tokens += 1
        self._record(self._detokenizer.add(token))
        if self._stop and self._pending_text_has_stop():
            self._record(self._detokenizer.flush())
        return self._release_safe_text(final=False)

    def finish(self) -> list[TokenText]:
        """Ends the stream, and returns the text that was held back."""
        self._record(self._detokenizer.flush())
        return [] if self.stopped else self._release_safe_text(final=True)

    def _record(self, pieces: list[TokenText]) -> None:
        """Files newly detokenized text: under the prompt's tail, or in `texts` and the held-back text."""
        for piece in pieces:
            hidden = piece.special and self._skips_special
            if self.prompt_tail is None:
                self._tail.append("" if hidden and not self._options.special_in_prompt else piece.text)
                continue
            if self._at_start and piece.text and not hidden:
                self._at_start = False
                if self._options.strip_space:
                    piece = piece._replace(text=piece.text.removeprefix(" "))
            self.texts.append("" if hidden else piece.text)
            if piece.text and (not hidden or self._is_in_stop_string(piece)):
                self._held.append(piece)

    def _is_in_stop_string(self, special: TokenText) -> bool:
        return any(special.text in stop for stop in self._stop)

    def _pending_text_has_stop(self) -> bool:
        """Returns whether the detokenizer's pending text would complete a stop string if the output ended here."""
        last = self._detokenizer.last_pending
        if last is None or self._num_tokens <= self._options.min_tokens:
            return False
        if last.special:
            return self._is_in_stop_string(last)
        preview = self._detokenizer.preview
        held = [piece.text for piece in self._held] if len(preview) <= self._max_stop_length else []
        text = "".join([*held, *preview[-self._max_stop_length :]])
        return any(stop in text for stop in self._stop)

    def _release_safe_text(self, final: bool) -> list[TokenText]:
        """Returns the held text up to a stop string, or up to where one may yet begin unless the call is `final`."""
        text = "".join(piece.text for piece in self._held)
        inside = set(self._offsets_in_special_tokens())
        if self._num_tokens > self._options.min_tokens and (matches := list(self._stop_matches(text, inside))):
            self.stopped = True
            start, end = min(matches)
            return self._pop_held(end if self._options.include_stop else start)
        for start in () if final else range(max(0, len(text) - self._max_stop_length + 1), len(text)):
            rest = text[start:]
            if start not in inside and any(stop.startswith(rest) and stop != rest for stop in self._stop):
                return self._pop_held(start)
        return self._pop_held(len(text))

    def _offsets_in_special_tokens(self) -> Iterator[int]:
        """Yields the held text's offsets that lie inside a special token, where no stop string may start or end."""
        start = 0
        for piece in self._held:
            if piece.special and self._options.skip_special_tokens:
                yield from range(start + len(piece.text) - len(piece.text.lstrip()) + 1, start + len(piece.text))
            start += len(piece.text)

    def _stop_matches(self, text: str, inside: set[int]) -> Iterator[tuple[int, int]]:
        """Yields the span of each stop string's first match that neither starts nor ends at an offset in `inside`."""
        for stop in self._stop:
            start = text.find(stop)
            while start >= 0 and not inside.isdisjoint((start, start + len(stop))):
                start = text.find(stop, start + 1)
            if start >= 0:
                yield start, start + len(stop)

    def _pop_held(self, size: int) -> list[TokenText]:
        """Removes the first `size` characters from the held text, and returns them without skipped special tokens."""
        shown, rest = [], []
        for piece in self._held:
            if size and not (piece.special and self._skips_special):
                shown.append(piece._replace(text=piece.text[:size]))
            if size < len(piece.text):
                rest.append(piece._replace(text=piece.text[size:]))
            size = max(0, size - len(piece.text))
        self._held = rest
        return shown


def stop_strings(stop: Sequence[str]) -> tuple[str, ...]:
    """Returns the `stop` argument as a tuple. Raises FullpipeError unless it is one or more non-empty strings."""
    strings = (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise FullpipeError(f"stop={stop!r} must be a list of strings, none of them empty.")
    return tuple(strings)
