"""Learn each answer of a chat once, after the history that the model would see when it writes that answer.

Many templates rewrite a turn once another follows: they drop its reasoning, change its stop token, or move the system
prompt to the newest question. Such a chat becomes several rows. Brackets mark what is learned:

    Q1 [R1 A1]
    Q1 A1 Q2 [R2 call] result [R3 A2]

Rendering the chat up to each answer takes quadratic time. So each answer is first rendered in a window of a few
messages, and if all of those agree with the whole chat, that is the only row.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.labels import LabelledText, TurnFormat, TurnLabeller
from fullpipe.data.chat.template import ChatTemplate, TemplateError
from fullpipe.data.chat.tracing import ChatTrace, Piece, Rendering
from fullpipe.data.rows import ChatRow
from fullpipe.errors import FullpipeError

_DATE = datetime(2025, 1, 1)  # some templates print today's date, which would change the tokens overnight
_FIRST_LENGTH_CHECK = 16  # answers


class _TrainingRow(NamedTuple):
    rendering: Rendering
    learned: set[int]  # the indices of the answers that are learned in it


class ChatRenderer:
    """Renders chats. `overflows` tells whether a text fills a sequence, so that nothing after it can be learned."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_tokens: Sequence[int], overflows: Callable[[str], bool]
    ) -> None:
        self._tokenizer, self._overflows = tokenizer, overflows
        self.turn_format = cache(
            lambda tools, scored: TurnFormat(tokenizer, ChatTemplate(tokenizer, tools, _DATE, not scored), stop_tokens)
        )

    def render(self, chat: ChatRow) -> list[LabelledText]:
        """The chat's rows, of which there is at least one."""
        if not self._tokenizer.chat_template:
            raise FullpipeError(
                f"{chat.where}: the row is a chat, but the tokenizer has no chat template; "
                "give --chat-template a file or an instruct model's name, or use rows of prompt and completion."
            )
        try:
            format = self.turn_format("tools" in chat.variables, chat.use == "scored")
            return _ChatSplitter(format, chat, self._overflows).label()
        except TemplateError as error:
            raise FullpipeError(f"{chat.where}: the chat template refuses the row: {error}.") from None


class _ChatSplitter:
    def __init__(self, format: TurnFormat, chat: ChatRow, overflows: Callable[[str], bool]) -> None:
        self._format, self._chat = format, chat
        template, closing = format.template, format.end_of_turn or ""
        messages = template.adapt_messages(chat.messages)
        for message in messages:  # some files spell out the token that the template ends a turn with
            if closing and message["role"] == "assistant" and message["content"].rstrip().endswith(closing):
                message["content"] = message["content"].rstrip().removesuffix(closing)
        self._trace = trace = ChatTrace(template, messages, template.adapt_variables(chat.variables))
        self._learned = {index for index in trace.answers if index not in chat.masked}
        self._last = len(messages) - 1
        ends_with_answer = self._last in self._learned and chat.use != "scored"
        self._whole = trace.render_through_answer(self._last) if ends_with_answer else trace.whole
        self._answers = list(self._answers_within(overflows))

    def label(self) -> list[LabelledText]:
        earlier = [index for index in self._answers if index < self._last]
        rewritten = (
            self._chat.use != "scored"
            and not self._learned.isdisjoint(earlier)
            and not all(map(self._is_never_rewritten, earlier))
        )
        rows = self._split_into_rows(earlier) if rewritten else [_TrainingRow(self._whole, self._learned)]
        notes = []
        if self._chat.use == "compared" and len(rows) > 1:
            rows = [_TrainingRow(self._whole, self._learned)]
            notes.append("a side has several answers, and the earlier ones are read as the template rewrites them")
        kept = {number for row in rows for number in row.rendering.offsets}
        notes += _check_dropped(self._chat, self._trace, kept, self._learned.intersection(self._answers))
        found = [TurnLabeller(self._format, self._trace, row.rendering).label(row.learned) for row in rows]
        found[0].notes.extend(notes)
        return found

    def _answers_within(self, overflows: Callable[[str], bool]) -> Iterator[int]:
        """The answers, but for most of those that start beyond the sequence. Measuring costs, so it is done rarely."""
        text, places = self._whole
        ends = {self._trace.pieces[number].message: place for number, place in places.items()}
        check, end = _FIRST_LENGTH_CHECK, 0
        for count, index in enumerate(self._trace.answers):
            if count == check:
                if overflows(text[:end]):
                    return
                check *= 2
            end = ends.get(index, end)
            yield index

    def _split_into_rows(self, earlier: list[int]) -> list[_TrainingRow]:
        """An answer shares a later answer's row if that row starts with its own."""
        rows: list[_TrainingRow] = []
        in_whole, previous = set(self._learned), ""
        for index in filter(self._learned.__contains__, earlier):
            try:
                own = self._trace.render_through_answer(index)
            except TemplateError:  # the template lets no chat end here, so the whole chat is all there is to go by
                continue
            said = own.text[: self._turn_end(own, index)]
            if self._whole.text.startswith(said):
                continue
            in_whole.remove(index)
            shared = rows.pop().learned if rows and said.startswith(previous) else set()
            rows.append(_TrainingRow(own, shared | {index}))
            previous = said
        return [*rows, _TrainingRow(self._whole, in_whole)] if in_whole else rows

    def _is_never_rewritten(self, index: int) -> bool:
        """Whether the whole chat has the answer, and the window before it, as they are when the answer is new."""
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
        """Whether the whole chat goes on after a piece, or from its start, as the window does up to `end`."""
        if after is None:
            return self._whole.text.startswith(window.text[:end])
        if after not in window.offsets:
            return False
        return self._whole.text.startswith(window.text[window.offsets[after] : end], self._whole.offsets[after])

    def _turn_end(self, rendering: Rendering, index: int) -> int:
        """Where the newest answer ends: after its stop token, or else its last text. 0 if it has no text."""
        pieces = self._trace.pieces
        own = (place for n, place in rendering.offsets.items() if pieces[n].message == index and pieces[n].by_assistant)
        if not (place := max(own, default=0)):
            return 0
        tokens = self._format.token.finditer(rendering.text, place)
        return next((token.end() for token in tokens if token[0] in self._format.stops), place)


_CONTEXT = ("the content", "the tool_calls", "the tools", "the documents")


def _check_dropped(chat: ChatRow, trace: ChatTrace, kept: Collection[int], learned: Collection[int]) -> list[str]:
    """Notes on the pieces that are not among `kept`. Messages after the last of the `learned` answers do not count."""
    last = max(learned, default=-2)
    lost = [piece for number, piece in enumerate(trace.pieces) if number not in kept and piece.message <= last]
    present = {trace.pieces[number][:2] for number in kept} if lost else set()
    for piece in lost:
        if piece.by_assistant and piece.message in learned and chat.use != "scored":
            needed = _is_answer(piece, (piece.message, "the tool_calls") in present)
        else:
            needed = piece[:2] not in present and _is_context(piece, chat, trace)
        if needed:
            raise _dropped_error(piece, chat)
    for index, name, usual in trace.misnamed:
        if index in learned and chat.use != "scored":
            raise FullpipeError(
                f"{chat.where}: the chat template drops the field {name!r} of an answer, so the model would be trained "
                f"without it; rename it to {usual}, or remove it from the data."
            )
    return [
        f"the chat template drops {field}" + (f" of {chat.messages[index]['role']} messages" if index >= 0 else "")
        for index, field in [*(piece[:2] for piece in lost), *trace.unread]
    ]


def _is_answer(piece: Piece, has_call: bool) -> bool:
    """Some formats have no place for text beside a call, so their models never write any."""
    if piece.field == "the content":
        return not has_call
    return piece.field in ("the reasoning", "the tool_calls") and not piece.is_detail


def _is_context(piece: Piece, chat: ChatRow, trace: ChatTrace) -> bool:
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
