"""Finds what the assistant says in a rendered chat: from the end of its prompt to the token on which it stops.

    ...Why?<|end|><|assistant|><call>look{"at": "sky"}</call><|end|><|tool|>...
           ^ marker            ^ start           marker ^           ^ end

Markers tell where a turn's texts are. What the template writes around them is told apart by rendering the few
messages before the turn, so a turn costs the same however long the chat is.
"""

import re
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from fullpipe.data.chat.messages import Message
from fullpipe.data.chat.template import PROBE_QUESTION, PROBE_WORD, ChatTemplate
from fullpipe.data.chat.tracing import RESULT_FIELD, TAG, ChatTrace, Rendering

_DATE = datetime(2025, 1, 1)  # some templates print today's date, which would change the tokens overnight


class Span(NamedTuple):
    """A range of characters that is labelled: one answer, including its stop token."""

    start: int
    end: int
    stop: str | None = ""  # the token on which the model is to stop, or None if the template has none


class LabelledText(NamedTuple):
    """A rendered chat, with the spans to train on and notes for the user."""

    text: str
    spans: Iterator[Span]  # in order, and computed lazily
    notes: list[str]


class TurnFormat:
    """A chat template, and the tokens with which it ends the assistant's turns. `scored` is for a reward model."""

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int], tools: bool, scored: bool) -> None:
        self.template = template = ChatTemplate(tokenizer, tools, _DATE, keep_reasoning=not scored)
        self.eos = tokenizer.eos_token
        added = tokenizer.added_tokens_decoder
        self.special = {*tokenizer.all_special_tokens, *(str(token) for token in added.values() if token.special)}
        tokens = sorted(filter(str.strip, {*self.special, *map(str, added.values())}), key=len, reverse=True)
        token = "|".join(map(re.escape, tokens)) or "(?!)"
        self.token, self.next_token = re.compile(token), re.compile(rf"\s*({token})")
        self._atom = re.compile(rf"{token}|{TAG}|\w+|\W")
        self.stops = {str(added[stop]) for stop in stop_tokens if stop in added} | {self.eos}
        answer = [PROBE_QUESTION, {"role": "assistant", "content": PROBE_WORD}]
        last, followed = (template.probe(chat).partition(PROBE_WORD)[2] for chat in (answer, [*answer, PROBE_QUESTION]))
        # What only a last turn has may close the chat, and not the turn.
        closing = self.token.findall(last[: self.common_prefix_end(last, followed)]) or self.token.findall(last)
        known = [token for token in closing if token in self.stops]
        likely = [token for token in closing if token in self.special]
        self.end_of_turn: str | None = known[0] if known else (likely or closing or [None])[-1]
        self.stops.add(self.end_of_turn)
        # An earlier turn may end otherwise. That is a stop token too, unless it also ends the reasoning.
        other = self.next_token.match(followed)
        if other and self.end_of_turn and not self.common_prefix_end(last.strip(), followed.strip()):
            reasoned = {"role": "assistant", "content": "Yes.", "thinking": PROBE_WORD, "reasoning_content": PROBE_WORD}
            if other[1] not in template.probe([PROBE_QUESTION, reasoned]).partition(PROBE_WORD)[2]:
                self.stops.add(other[1])

    def common_prefix_end(self, prefix: str, text: str, start: int = 0) -> int:
        """Returns the offset at which `text[start:]` stops matching `prefix`, which is never inside a word or token."""
        if text.startswith(prefix, start):
            return start + len(prefix)
        for atom in self._atom.findall(prefix):
            if not text.startswith(atom, start):
                break
            start += len(atom)
        return start


class TurnLabeller:
    """A finder of the assistant's turns in one rendering of a chat. A `number` is a piece's index in the trace."""

    def __init__(self, format: TurnFormat, trace: ChatTrace, rendering: Rendering) -> None:
        self._format, self._trace = format, trace
        self._text, self._offsets = rendering
        self._following = dict(zip(self._offsets, list(self._offsets.values())[1:], strict=False))

    def label(self, trained: Collection[int]) -> LabelledText:
        """Returns the text with the spans of the answers whose message indices are in `trained`."""
        trace, notes = self._trace, list[str]()

        def speaker(number: int) -> int:
            return trace.pieces[number].message if trace.pieces[number].by_assistant else -1

        # A tool's result that the template puts inside a turn cuts the turn in two.
        runs = [(index, list(numbers)) for index, numbers in groupby(self._offsets, speaker)]
        turns = [
            (numbers, runs[position - 1][1][-1] if position else None)
            for position, (index, numbers) in enumerate(runs)
            if index in trained
        ]
        last = []
        if turns and turns[-1][0] is runs[-1][1]:
            last = [self._span(*turns.pop())]
            if last[0].stop is None:
                last = [self._append_stop_token(last[0], runs[-1][1][-1], notes)]
        spans = (span for group in ((self._span(*turn) for turn in turns), last) for span in group)
        return LabelledText(self._text, spans, notes)

    def _span(self, numbers: list[int], before: int | None) -> Span:
        """Returns the span of the turn made of these pieces. `before` is the piece that precedes it, if any."""
        return Span(self._find_start(numbers[0], before), *self._find_end(numbers[-1]))

    def _find_start(self, number: int, before: int | None) -> int:
        """Returns where the turn that opens with piece `number` starts: after its generation prompt, if any."""
        trace, text = self._trace, self._text
        piece, offset = trace.pieces[number], self._offsets[number]
        start = 0 if before is None else self._offsets[before]
        resumed = before is not None and trace.pieces[before].message >= piece.message and piece.field == "the content"
        if not resumed and (rendered := trace.render_window_prompt(piece.message)):
            prompt, prompt_offsets = rendered
            earlier = [other for other in prompt_offsets if self._offsets.get(other, offset) < offset]
            anchor = max(earlier, key=self._offsets.__getitem__, default=None)
            prompt = prompt if anchor is None else prompt[prompt_offsets[anchor] :]
            anchor_offset = 0 if anchor is None else self._offsets[anchor]
            diverges = self._format.common_prefix_end(prompt, text, anchor_offset)
            if start <= diverges < offset and (diverges == anchor_offset + len(prompt) or piece.field != "the content"):
                return diverges
            start = diverges if start <= diverges < offset else start
        # The prompt is not what stands before the turn, so only the turn's own text is sure to be the assistant's.
        pairs = zip(piece.text[: piece.end][::-1], text[max(start, offset - piece.end) : offset][::-1], strict=False)
        return offset - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _find_end(self, number: int) -> tuple[int, str | None]:
        """Returns the character offset at which the turn whose last piece is `number` ends, and its stop token."""
        format, text = self._format, self._text
        offset = self._offsets[number]
        if (token := format.next_token.match(text, offset)) and token[1] in format.stops:
            return token.end(), token[1]
        tail = self._text_after(number, [])  # as the template ends the turn when nothing follows
        diverges = format.common_prefix_end(tail, text, offset)
        tokens = list(format.token.finditer(text, offset, diverges))
        if stop := next((token for token in tokens if token[0] in format.stops), None):
            return stop.end(), stop[0]
        end = offset + len(text[offset:diverges].rstrip())
        piece, token = self._trace.pieces[number], format.next_token.match(text, diverges)
        if token and token[1] in format.stops:  # the header of the next turn
            return token.end(), token[1]
        last = [other for other in format.token.findall(tail, diverges - offset) if other in format.stops]
        if token and last and piece.field == "the content":
            return token.end(), last[0]  # the template rewrites the stop token once another turn follows
        closes = tokens and tokens[-1].end() == end and not tail[diverges - offset :].strip()
        if closes and format.end_of_turn and tokens[-1][0] in format.special and piece.field == "the tool_calls":
            return end, tokens[-1][0]  # calls have an end of their own
        # The template may write a call otherwise once its result follows, and yet close it as it would have.
        following = self._following.get(number, diverges)
        for token in format.token.finditer(text, diverges, following) if piece.field == "the tool_calls" else ():
            if token[0] not in tail:
                break
            if token[0] in format.stops:
                return token.end(), token[0]
        return end, None

    def _append_stop_token(self, span: Span, number: int, notes: list[str]) -> Span:
        """Ends the text with a stop token for its last turn: the header that would follow the turn, or else EOS."""
        format = self._format
        offset = self._offsets[number]
        index = self._trace.pieces[number].message
        if self._text[span.end :].strip():
            return span
        role = "tool" if "tool_calls" in self._trace.messages[index] else "user"
        tail, written = self._text_after(number, [{"role": role, "content": "x"}]), self._text[offset : span.end]
        token = format.next_token.match(tail, len(written)) if tail.startswith(written) else None
        if token and token[1] in format.stops:
            ending, stop = token[0], token[1]
        elif format.eos:
            ending = stop = format.eos
            notes.append(f"the chat template ends the last answer with no stop token, so {stop} is added")
        else:
            return span
        self._text = self._text[: span.end] + ending
        return Span(span.start, len(self._text), stop)

    def _text_after(self, number: int, following: list[Message]) -> str:
        """Returns what the template writes after a piece, in a chat that ends with its message and `following`."""
        piece = self._trace.pieces[number]
        message = _without_results(self._trace.messages[piece.message])
        text, offsets = self._trace.render_window(piece.message, [message, *following]) or ("", {})
        if number not in offsets:
            return piece.text[piece.end :].rstrip() if piece.field == "the content" else ""
        return text[offsets[number] :]


def _without_results(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a message, or a tool call in it, without the fields that hold the tools' results."""
    kept = {name: value for name, value in fields.items() if not RESULT_FIELD.search(name)}
    if "tool_calls" in kept:
        kept["tool_calls"] = list(map(_without_results, kept["tool_calls"]))
    return kept
