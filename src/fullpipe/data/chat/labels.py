"""Find what the assistant says in a rendered chat: from the end of its prompt to the token on which it stops.

    ...Why?<|end|><|assistant|><call>look{"at": "sky"}</call><|end|><|tool|>...
           ^ traced            ^ start           traced ^           ^ end

Tracers tell where a turn's texts are. What the template writes around them is told apart by rendering the few
messages before the turn, so a turn costs the same however long the chat is.
"""

import re
from collections.abc import Collection, Iterator
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.messages import Message
from fullpipe.data.chat.template import PROBE_QUESTION, PROBE_WORD, ChatTemplate
from fullpipe.data.chat.tracing import RESULT_FIELD, TAG, ChatTrace, Rendering


class Span(NamedTuple):
    start: int
    end: int
    stop: str | None = ""  # the token on which the model is to stop, or None if the template has none


class LabelledText(NamedTuple):
    text: str
    spans: Iterator[Span]  # in order, and found only as they are taken
    notes: list[str]


class TurnFormat:
    """A template, and the tokens on which its turns end."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate, stop_tokens: Collection[int]
    ) -> None:
        self.template, self.eos = template, tokenizer.eos_token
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
        # An earlier turn may end otherwise. That is a stop token too, unless it also parts reasoning from the answer.
        if (
            self.end_of_turn
            and not self.common_prefix_end(last.strip(), followed.strip())
            and (other := self.next_token.match(followed))
        ):
            thought = {"role": "assistant", "content": "Yes.", "thinking": PROBE_WORD, "reasoning_content": PROBE_WORD}
            if other[1] not in template.probe([PROBE_QUESTION, thought]).partition(PROBE_WORD)[2]:
                self.stops.add(other[1])

    def common_prefix_end(self, one: str, text: str, start: int = 0) -> int:
        """Where `text`, from `start` on, parts from `one`. That is never inside a word or a token."""
        if text.startswith(one, start):
            return start + len(one)
        for atom in self._atom.findall(one):
            if not text.startswith(atom, start):
                break
            start += len(atom)
        return start


class TurnLabeller:
    """The turns of one rendering of a chat."""

    def __init__(self, format: TurnFormat, trace: ChatTrace, rendering: Rendering) -> None:
        self._format, self._trace = format, trace
        self._text, self._places = rendering
        self._following = dict(zip(self._places, list(self._places.values())[1:], strict=False))

    def label(self, learned: Collection[int]) -> LabelledText:
        """The text, and the spans of the answers that are to be learned in it."""
        trace, notes = self._trace, list[str]()

        def speaker(number: int) -> int:
            return trace.pieces[number].message if trace.pieces[number].by_assistant else -1

        # A tool's result that the template puts inside a turn cuts the turn in two.
        runs = [(index, list(numbers)) for index, numbers in groupby(self._places, speaker)]
        turns = [
            (numbers, runs[at - 1][1][-1] if at else None)
            for at, (index, numbers) in enumerate(runs)
            if index in learned
        ]
        last = []
        if turns and turns[-1][0] is runs[-1][1]:
            last = [self._span(*turns.pop())]
            if last[0].stop is None:
                last = [self._append_stop_token(last[0], runs[-1][1][-1], notes)]
        spans = (span for some in ((self._span(*turn) for turn in turns), last) for span in some)
        return LabelledText(self._text, spans, notes)

    def _span(self, numbers: list[int], before: int | None) -> Span:
        return Span(self._find_start(numbers[0], before), *self._find_end(numbers[-1]))

    def _find_start(self, number: int, before: int | None) -> int:
        trace, text = self._trace, self._text
        piece, place = trace.pieces[number], self._places[number]
        start = 0 if before is None else self._places[before]
        resumed = before is not None and trace.pieces[before].message >= piece.message and piece.field == "the content"
        if not resumed and (rendered := trace.render_window_prompt(piece.message)):
            prompt, places = rendered
            earlier = [other for other in places if self._places.get(other, place) < place]
            anchor = max(earlier, key=self._places.__getitem__, default=None)
            prompt, at = (prompt, 0) if anchor is None else (prompt[places[anchor] :], self._places[anchor])
            parted = self._format.common_prefix_end(prompt, text, at)
            if start <= parted < place and (parted == at + len(prompt) or piece.field != "the content"):
                return parted
            start = parted if start <= parted < place else start
        # The prompt is not what stands before the turn, so only the turn's own text is sure to be the assistant's.
        pairs = zip(piece.text[: piece.end][::-1], text[max(start, place - piece.end) : place][::-1], strict=False)
        return place - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _find_end(self, number: int) -> tuple[int, str | None]:
        format, text, place = self._format, self._text, self._places[number]
        if (token := format.next_token.match(text, place)) and token[1] in format.stops:
            return token.end(), token[1]
        tail = self._text_after(number, [])  # as the template ends the turn when nothing follows
        parted = format.common_prefix_end(tail, text, place)
        tokens = list(format.token.finditer(text, place, parted))
        if stop := next((token for token in tokens if token[0] in format.stops), None):
            return stop.end(), stop[0]
        end = place + len(text[place:parted].rstrip())
        piece, token = self._trace.pieces[number], format.next_token.match(text, parted)
        if token and token[1] in format.stops:  # the header of the next turn
            return token.end(), token[1]
        last = [other for other in format.token.findall(tail, parted - place) if other in format.stops]
        if token and last and piece.field == "the content":
            return token.end(), last[0]  # the template rewrites the stop token once another turn follows
        closes = tokens and tokens[-1].end() == end and not tail[parted - place :].strip()
        if closes and format.end_of_turn and tokens[-1][0] in format.special and piece.field == "the tool_calls":
            return end, tokens[-1][0]  # calls have an end of their own
        # The template may write a call otherwise once its result follows, and yet close it as it would have.
        following = self._following.get(number, parted)
        for token in format.token.finditer(text, parted, following) if piece.field == "the tool_calls" else ():
            if token[0] not in tail:
                break
            if token[0] in format.stops:
                return token.end(), token[0]
        return end, None

    def _append_stop_token(self, span: Span, number: int, notes: list[str]) -> Span:
        """Gives the last turn its stop token: the header that would follow it, or else EOS."""
        format, place, index = self._format, self._places[number], self._trace.pieces[number].message
        if self._text[span.end :].strip():
            return span
        role = "tool" if "tool_calls" in self._trace.messages[index] else "user"
        tail, said = self._text_after(number, [{"role": role, "content": "x"}]), self._text[place : span.end]
        token = format.next_token.match(tail, len(said)) if tail.startswith(said) else None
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
        """What the template writes after a piece, in a chat that ends with the piece's message and `following`."""
        piece = self._trace.pieces[number]
        message = _without_results(self._trace.messages[piece.message])
        text, places = self._trace.render_window(piece.message, [message, *following]) or ("", {})
        if number not in places:
            return piece.text[piece.end :].rstrip() if piece.field == "the content" else ""
        return text[places[number] :]


def _without_results(fields: dict[str, Any]) -> dict[str, Any]:
    """A message, or a call in it, as it was before the tools answered."""
    kept = {name: value for name, value in fields.items() if not RESULT_FIELD.search(name)}
    if "tool_calls" in kept:
        kept["tool_calls"] = list(map(_without_results, kept["tool_calls"]))
    return kept
