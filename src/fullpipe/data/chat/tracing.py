"""Finds where each text of a chat lands in what the template renders, or that it lands nowhere.

The chat is rendered a second time, with a numbered marker after each text:

    given     {"role": "user", "content": "Hi"}     <|user|>Hi<|end|>
    traced    {"role": "user", "content": "Hi(0)"}  <|user|>Hi(0)<|end|>

A search for the text itself would not do: it may be escaped, or stand elsewhere by chance.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from fullpipe.data.chat.messages import REASONING_FIELDS, Message
from fullpipe.data.chat.template import ChatTemplate, TemplateError
from fullpipe.data.fields import is_blank, is_reasoning, maybe_parse_json

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
RESULT_FIELD = re.compile("response|result|output|observation")  # fields of an answer that hold a tool's result

# Letters and digits pass through any escaping. Templates cut content at tags such as </think>, so each piece gets one.
_MARKER = re.compile(r"[zZ][qQ]7[xX](\d{1,9})[xX][qQ]7[zZ]")  # IGNORECASE would make the search slower
_TAG = re.compile(TAG)
_CALLS = re.compile(r"(tool|function)_?(call|use)s?")
_NOT_TEXT = ("role", "type", "id", "tool_call_id", "index")


class Piece(NamedTuple):
    """A stretch of one string in a chat, which gets a marker of its own."""

    message: int  # -1 for tools and documents
    field: str
    text: str
    end: int  # of the piece in that text
    by_assistant: bool
    is_detail: bool = False  # a field of a call other than its name and its arguments


class Rendering(NamedTuple):
    """A rendered chat, and where each piece ends in it."""

    text: str
    offsets: dict[int, int]  # by the piece's number, in the order of the text


class ChatTrace:
    """A chat with a marker after each piece, and renderings of its parts. A piece has one number in all of them."""

    def __init__(self, template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any]) -> None:
        self._template = template
        self._given = messages
        self._given_variables = variables
        self.answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        self._previous = dict(zip(self.answers[1:], self.answers, strict=False))
        self._has_calls = any("tool_calls" in message for message in messages)
        self._prompts: dict[tuple[int, int], Rendering | None] = {}
        text = template.render(messages, variables)
        try:
            traced = self._render_with_markers(variables, mark_names=True)
        except TemplateError:  # the template may look functions up by name
            traced = self._render_with_markers(variables, mark_names=False)
        self.full_rendering = _align_offsets(self._strip_markers(traced), text)

    def render_through_answer(self, index: int) -> Rendering:
        """Renders the chat up to and including an answer, after the history that the model sees when it writes it.

        A template may render that history differently once the answer is there, so it is taken from the prompt.
        """
        is_last = index == len(self._given) - 1
        answered = self.full_rendering if is_last else self._render_prefix(index + 1, prompt=False)
        prompt = self._render_prompt(self.answers[0], index)
        if prompt is None or self._splice(prompt, answered, index).text == answered.text:
            return answered
        return self._splice(self._render_prefix(index, prompt=True), answered, index)

    def window_start(self, index: int) -> int:
        """Returns the previous answer's index, from which this answer's window resumes after the chat's opening."""
        return self._previous.get(index, self.answers[0])

    def render_window(self, index: int, then: list[Message]) -> Rendering | None:
        """Renders the window before the answer `index`, followed by `then`. Returns None if the template refuses."""
        return self._try_render(self.window_start(index), index, then, prompt=False)

    def render_window_prompt(self, index: int) -> Rendering | None:
        """Renders the window before the answer `index`, followed by the generation prompt."""
        return self._render_prompt(self.window_start(index), index)

    def _render_prompt(self, start: int, index: int) -> Rendering | None:
        """Renders the opening, the messages from `start` up to `index`, and the generation prompt. Cached."""
        if (start, index) not in self._prompts:
            self._prompts[start, index] = self._try_render(start, index, [], prompt=True)
        return self._prompts[start, index]

    def _try_render(self, start: int, index: int, then: list[Message], prompt: bool) -> Rendering | None:
        """Renders the opening, the messages from `start` up to `index`, and `then`, or returns None if refused."""
        messages = self.messages[: self.answers[0]] + self.messages[start:index] + then
        try:
            return self._strip_markers(self._template.render(messages, self.variables, prompt))
        except TemplateError:
            return None

    def _render_prefix(self, count: int, prompt: bool) -> Rendering:
        """Renders the first `count` messages, with offsets into the exact text that they have without markers."""
        traced = self._template.render(self.messages[:count], self.variables, prompt)
        text = self._template.render(self._given[:count], self._given_variables, prompt)
        return _align_offsets(self._strip_markers(traced), text)

    def _splice(self, prompt: Rendering, answered: Rendering, index: int) -> Rendering:
        """Joins `prompt`, up to the last piece that both have before the answer `index`, to the rest of `answered`."""
        history = takewhile(lambda number: self.pieces[number].message != index, answered.offsets)
        shared = [number for number in history if number in prompt.offsets]
        if not shared:
            return answered
        end, start = prompt.offsets[shared[-1]], answered.offsets[shared[-1]]
        offsets = {number: offset for number, offset in prompt.offsets.items() if offset <= end}
        for number, offset in answered.offsets.items():
            if offset > start:
                offsets.setdefault(number, offset - start + end)
        return Rendering(prompt.text[:end] + answered.text[start:], offsets)

    def _strip_markers(self, traced: str) -> Rendering:
        """Returns the text without its markers, and the offset at which each marker first stood."""
        parts = _MARKER.split(self._without_early_echoes(traced))
        offsets: dict[int, int] = {}
        for number, offset in zip(map(int, parts[1::2]), accumulate(map(len, parts[::2])), strict=False):
            if number < len(self.pieces):
                offsets.setdefault(number, offset)
        return Rendering("".join(parts[::2]), offsets)

    def _render_with_markers(self, variables: Mapping[str, Any], mark_names: bool) -> str:
        """Marks every piece of the chat and renders it. Without `mark_names`, the names of functions stay unmarked."""
        self.pieces: list[Piece] = []
        self._numbers: dict[Piece, int] = {}
        others = (name for name in variables if name not in ("tools", "documents"))
        self.unread = [(-1, f"the variable {name!r}") for name in others if not self._template_mentions(name)]
        self.misnamed: list[tuple[int, str, str]] = []  # an answer's index, an unread field, and the name that is read
        self._marks_names = mark_names
        self.messages = [self._mark_message(index, message) for index, message in enumerate(self._given)]
        self.variables = dict(variables)
        for name, keys in (("tools", ("name", "description")[not mark_names :]), ("documents", None)):
            if name in variables:
                self.variables[name] = self._mark_value(variables[name], Piece(-1, f"the {name}", "", 0, False), keys)
        return self._template.render(self.messages, self.variables)

    def _without_early_echoes(self, traced: str) -> str:
        """Removes a call's markers from an earlier tool result, which may echo the name of a call with its id."""
        if not self._has_calls:
            return traced
        markers = (match for match in _MARKER.finditer(traced) if int(match[1]) < len(self.pieces))
        found = [(match, self.pieces[int(match[1])]) for match in markers]
        starts = {piece.message: match.start() for match, piece in reversed(found) if piece.field != "the tool_calls"}
        last = {match[0]: match.start() for match, _ in found}
        early = {
            match.start()
            for match, piece in found
            if piece.field == "the tool_calls" and match.start() < starts.get(piece.message - 1, 0) < last[match[0]]
        }
        return _MARKER.sub(lambda match: "" if match.start() in early else match[0], traced)

    def _template_mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self._template.source))

    def _mark_message(self, index: int, message: Message) -> Message:
        traced, assistant = dict(message), message["role"] == "assistant"
        for name, value in message.items():
            # A result's name only repeats its call's.
            if name in _NOT_TEXT or is_blank(value) or (name == "name" and message["role"] in ("tool", "ipython")):
                continue
            field = "reasoning" if name in REASONING_FIELDS else name
            known = field in ("content", "reasoning", "tool_calls")
            piece = Piece(index, f"the {field}", "", 0, assistant and name != "name" and not RESULT_FIELD.search(name))
            if not known and not self._template_mentions(name):
                self.unread.append((index, f"the field {name!r}"))
                if assistant and (standard := _standard_field_name(name, message)):
                    self.misnamed.append((index, name, standard))
            elif known or name == "name" or RESULT_FIELD.search(name) or " " in str(value):  # one word may be a switch
                mark = self._mark_calls if field == "tool_calls" else self._mark_value
                traced[name] = mark(value, piece)
        return traced

    def _mark_calls(self, calls: list[dict[str, Any]], piece: Piece) -> list[dict[str, Any]]:
        def traced(call: dict[str, Any], piece: Piece) -> dict[str, Any]:
            changed = dict(call)
            for key, value in call.items():
                if key == "function" and isinstance(value, dict):
                    changed[key] = traced(value, piece)
                elif RESULT_FIELD.search(key):
                    changed[key] = self._mark_value(value, piece._replace(by_assistant=False))
                elif key not in _NOT_TEXT and (self._marks_names or key != "name"):
                    changed[key] = self._mark_value(value, piece._replace(is_detail=key not in ("name", "arguments")))
            return changed

        return [traced(call, piece) for call in calls]

    def _mark_value(self, value: Any, piece: Piece, keys: Collection[str] | None = None, key: str = "") -> Any:
        """Returns `value` with a marker after each piece of its strings, or only of those under `keys` if given."""
        if isinstance(value, dict):
            return {name: self._mark_value(item, piece, keys, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._mark_value(item, piece, keys) for item in value]
        if not isinstance(value, str) or not value.strip() or (keys is not None and key not in keys):
            return value
        ends, start = [], 0
        for tag_start, tag_end in (*(tag.span() for tag in _TAG.finditer(value)), (len(value), len(value))):
            if length := len(value[start:tag_start].rstrip()):
                ends.append(start + length)
            start = tag_end
        parts, start = [], 0
        for end in ends or [len(value.rstrip())]:
            found, number = piece._replace(text=value, end=end), len(self.pieces)
            if piece.field == "the reasoning":  # one text may stand under several names
                number = self._numbers.setdefault(found, number)
            self.pieces[number : number + 1] = [found]
            parts.append(f"{value[start:end]}zq7x{number}xq7z")
            start = end
        return "".join(parts) + value[start:]


def _standard_field_name(name: str, message: Message) -> str | None:
    """Returns the name that templates read, if this field holds an answer's only reasoning or tool calls."""
    if is_reasoning(name, message[name]) and all(is_blank(message.get(standard)) for standard in REASONING_FIELDS):
        return REASONING_FIELDS[0]
    has_calls = _CALLS.fullmatch(name) and isinstance(maybe_parse_json(message[name]), dict | list)
    return "tool_calls" if has_calls and "tool_calls" not in message else None


def _align_offsets(rendering: Rendering, text: str) -> Rendering:
    """Moves offsets onto a similar `text`, for templates whose output the markers change, as by measuring a string."""
    if rendering.text == text:
        return rendering
    old_words, new_words = (re.findall(r"\w+|\W", version) for version in (rendering.text, text))
    old_starts, new_starts = ([0, *accumulate(map(len, words))] for words in (old_words, new_words))
    blocks = SequenceMatcher(None, old_words, new_words).get_opcodes()
    starts = [old_starts[block[1]] for block in blocks]
    moved = {}
    for number, offset in rendering.offsets.items():
        kind, old_first, _, first, last = blocks[max(0, bisect_right(starts, offset - 1) - 1)]
        moved[number] = new_starts[first] + offset - old_starts[old_first] if kind == "equal" else new_starts[last]
    return Rendering(text, moved)
