"""Labels each answer of a chat once, after the history that the model would see when it writes that answer.

Many templates rewrite a turn once another follows: they drop its reasoning, change its stop token, or move the system
prompt to the newest question. Such a chat becomes several rows. Brackets mark what is labelled:

    Q1 [R1 A1]
    Q1 A1 Q2 [R2 call] result [R3 A2]

Rendering the chat up to each answer takes quadratic time. So each answer is first rendered in a window of a few
messages, and if all of those agree with the whole chat, that is the only row.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from fullpipe.data.chat.labels import LabelledText, TurnFormat, TurnLabeller
from fullpipe.data.chat.template import TemplateError
from fullpipe.data.chat.tracing import ChatTrace, Piece, Rendering
from fullpipe.data.rows import ChatRow
from fullpipe.errors import FullpipeError

_FIRST_LENGTH_CHECK = 16  # answers
_CONTEXT = ("the content", "the tool_calls", "the tools", "the documents")


class _TrainingRow(NamedTuple):
    """One rendering of a chat or of its beginning, and the answers that are trained on in it."""

    rendering: Rendering
    trained: set[int]  # the indices of the answers that are labelled in it


class ChatSplitter:
    """One chat and its division into training rows. `overflows(text)` tells whether a text fills a sequence."""

    def __init__(self, format: TurnFormat, chat: ChatRow, overflows: Callable[[str], bool]) -> None:
        self._format, self._chat = format, chat
        template, closing = format.template, format.end_of_turn or ""
        messages = template.adapt_messages(chat.messages)
        for message in messages:  # some files spell out the token that the template ends a turn with
            if closing and message["role"] == "assistant" and message["content"].rstrip().endswith(closing):
                message["content"] = message["content"].rstrip().removesuffix(closing)
        self._trace = trace = ChatTrace(template, messages, template.adapt_variables(chat.variables))
        self._trained = {index for index in trace.answers if index not in chat.masked}
        self._last = len(messages) - 1
        ends_with_answer = self._last in self._trained and chat.use != "scored"
        self._whole = trace.render_through_answer(self._last) if ends_with_answer else trace.full_rendering
        self._answers = list(self._answers_within(overflows))

    def label(self) -> list[LabelledText]:
        """Returns the labelled text of each row. The first carries the notes on the whole chat."""
        earlier = [index for index in self._answers if index < self._last]
        rewritten = (
            self._chat.use != "scored"
            and not self._trained.isdisjoint(earlier)
            and not all(map(self._is_never_rewritten, earlier))
        )
        rows = self._split_into_rows(earlier) if rewritten else [_TrainingRow(self._whole, self._trained)]
        notes = []
        if self._chat.use == "compared" and len(rows) > 1:
            rows = [_TrainingRow(self._whole, self._trained)]
            notes.append("a side has several answers, and the earlier ones are read as the template rewrites them")
        kept = {number for row in rows for number in row.rendering.offsets}
        notes += _check_dropped(self._chat, self._trace, kept, self._trained.intersection(self._answers))
        texts = [TurnLabeller(self._format, self._trace, row.rendering).label(row.trained) for row in rows]
        texts[0].notes.extend(notes)
        return texts

    def _answers_within(self, overflows: Callable[[str], bool]) -> Iterator[int]:
        """Yields the answers' indices, but stops soon after the sequence is full. Measuring is slow, so it is rare."""
        text, offsets = self._whole
        ends = {self._trace.pieces[number].message: offset for number, offset in offsets.items()}
        next_check, end = _FIRST_LENGTH_CHECK, 0
        for count, index in enumerate(self._trace.answers):
            if count == next_check:
                if overflows(text[:end]):
                    return
                next_check *= 2
            end = ends.get(index, end)
            yield index

    def _split_into_rows(self, earlier: list[int]) -> list[_TrainingRow]:
        """Returns rows for the answers that are rewritten later. Two share a row if one's text starts the other's."""
        rows: list[_TrainingRow] = []
        in_whole, previous = set(self._trained), ""
        for index in filter(self._trained.__contains__, earlier):
            try:
                rendering = self._trace.render_through_answer(index)
            except TemplateError:  # the template lets no chat end here, so the whole chat is all there is to go by
                continue
            prefix = rendering.text[: self._turn_end(rendering, index)]
            if self._whole.text.startswith(prefix):
                continue
            in_whole.remove(index)
            shared = rows.pop().trained if rows and prefix.startswith(previous) else set()
            rows.append(_TrainingRow(rendering, shared | {index}))
            previous = prefix
        return [*rows, _TrainingRow(self._whole, in_whole)] if in_whole else rows

    def _is_never_rewritten(self, index: int) -> bool:
        """Returns whether the whole chat renders an answer and its window just as when that answer is the newest."""
        trace = self._trace
        prompt, answered = trace.render_window_prompt(index), trace.render_window(index, [trace.messages[index]])
        if answered is None or (prompt is None and index):
            return False
        history = [None, *(prompt.offsets if prompt else ())]
        # The window leaves messages out, so the text between its opening and the rest is not the whole chat's.
        start = trace.window_start(index)
        recent = (number for number in history if number is not None and trace.pieces[number].message >= start)
        seam = next(recent, None) if start > trace.answers[0] else None
        if prompt and not all(
            number in self._whole.offsets and (number == seam or self._matches(prompt, before, prompt.offsets[number]))
            for before, number in pairwise(history)
            if number is not None
        ):
            return False
        end = self._turn_end(answered, index)
        return not end or self._matches(answered, history[-1], end)

    def _matches(self, window: Rendering, after: int | None, end: int) -> bool:
        """Returns whether the whole chat continues from piece `after`, or its start, as `window` does up to `end`."""
        if after is None:
            return self._whole.text.startswith(window.text[:end])
        if after not in window.offsets:
            return False
        return self._whole.text.startswith(window.text[window.offsets[after] : end], self._whole.offsets[after])

    def _turn_end(self, rendering: Rendering, index: int) -> int:
        """Returns the offset after the newest answer's stop token, or else after its last text; 0 if it has no text."""
        pieces = self._trace.pieces
        spoken = (n for n in rendering.offsets if pieces[n].message == index and pieces[n].by_assistant)
        offset = max((rendering.offsets[number] for number in spoken), default=0)
        if not offset:
            return 0
        tokens = self._format.token.finditer(rendering.text, offset)
        return next((token.end() for token in tokens if token[0] in self._format.stops), offset)


def _check_dropped(chat: ChatRow, trace: ChatTrace, kept: Collection[int], trained: Collection[int]) -> list[str]:
    """Returns notes on the pieces that the template dropped, which are those not in `kept`.

    Raises FullpipeError if an answer consists of such a piece or depends on it. Messages after the last of the
    `trained` answers do not count.
    """
    last = max(trained, default=-2)
    dropped = [piece for number, piece in enumerate(trace.pieces) if number not in kept and piece.message <= last]
    present = {trace.pieces[number][:2] for number in kept} if dropped else set()
    for piece in dropped:
        if not piece.by_assistant or piece.message not in trained or chat.use == "scored":
            needed = piece[:2] not in present and _is_context(piece, chat, trace)
        elif piece.field == "the content":  # some formats never have text beside a tool call
            needed = (piece.message, "the tool_calls") not in present
        else:
            needed = piece.field in ("the reasoning", "the tool_calls") and not piece.is_detail
        if needed:
            raise _dropped_error(piece, chat)
    for index, name, standard in trace.misnamed:
        if index in trained and chat.use != "scored":
            raise FullpipeError(
                f"{chat.where}: the chat template drops the field {name!r} of an answer, so the model would be trained "
                f"without it; rename it to {standard}, or remove it from the data."
            )
    return [
        f"the chat template drops {field}" + (f" of {chat.messages[index]['role']} messages" if index >= 0 else "")
        for index, field in [*(piece[:2] for piece in dropped), *trace.unread]
    ]


def _is_context(piece: Piece, chat: ChatRow, trace: ChatTrace) -> bool:
    """Returns whether a dropped piece is context that an answer depends on."""
    if piece.field == "the tools":  # some files also spell them out in the system prompt
        opening = " ".join(str(message["content"]) for message in chat.messages[: trace.answers[0]])
        names = (tool.get("function", tool).get("name") for tool in chat.variables["tools"] if isinstance(tool, dict))
        return not all(str(name) in opening for name in names)
    return piece.field in _CONTEXT and not (piece.by_assistant and piece.field == "the content")


def _dropped_error(piece: Piece, chat: ChatRow) -> FullpipeError:
    what = piece.field
    if piece.message >= 0:
        part = "a part of " * (piece.field == "the content" and piece.end < len(piece.text.rstrip()))
        what = f"{part}{what} of a message from the {chat.messages[piece.message]['role']}"
    is_reasoning = piece.field == "the reasoning"
    several = chat.use == "compared" and piece.by_assistant and 0 <= piece.message < len(chat.messages) - 1
    return FullpipeError(
        f"{chat.where}: the chat template drops {what} ({piece.text!r:.60}), so the model would be trained without it; "
        + "end the row after that answer, " * several
        + "turn reasoning on in the row's chat_template_kwargs if the template has a switch, " * is_reasoning
        + "give --chat-template a template that writes it, or remove it from the data."
    )
