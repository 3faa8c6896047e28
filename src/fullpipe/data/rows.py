"""Parses a record of any supported layout into one of four kinds of row."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from fullpipe.data.chat.messages import Message, as_function, read_messages
from fullpipe.data.fields import (
    SYSTEM_COLUMNS,
    check_unused_columns,
    is_blank,
    is_repeated_in,
    maybe_parse_json,
    normalize_keys,
    pop_train_flags,
    read_list,
    read_objects,
    read_string,
)
from fullpipe.data.media import has_placeholder, refuse_media_fields
from fullpipe.errors import FullpipeError
from fullpipe.limits import MAX_TOKEN_ID

MAX_RECORD_CHARACTERS = 1 << 24
EXPECTED_COLUMNS = (
    "text, or prompt and completion, or messages, or conversations, or instruction and output, or input_ids"
    ", or under --objective chosen and rejected"
)
# A record that fits several layouts is read by the first, but may fit only one of the exclusive ones.
_EXCLUSIVE_LAYOUTS = ("text", "prompt and completion", "messages")
_OTHER_LAYOUTS = ("input_ids", "conversations", "instruction and output", "chosen and rejected")
_LAYOUTS = {layout: set(layout.split(" and ")) for layout in (*_EXCLUSIVE_LAYOUTS, *_OTHER_LAYOUTS)}
COLUMNS = tuple(name for layout in _LAYOUTS for name in layout.split(" and "))
_IGNORED = -100
_ANSWER_COLUMNS = ("completion", "output", "response", "answer", "target")
_QUESTIONS, _INPUTS = ("instruction", "question", "query", "problem"), ("input", "context")
QUESTION_COLUMNS = (*_QUESTIONS, *_INPUTS)


class TextRow(NamedTuple):
    """Plain text, all of which is labelled. `where` is the row's file and line, for messages."""

    where: str
    chunks: Iterable[str]
    whole_file: bool = False
    notes: Sequence[str] = ()  # which parts of the record are unused


class CompletionRow(NamedTuple):
    """A prompt and a completion, of which only the completion is labelled."""

    where: str
    prompt: str
    completion: str
    notes: Sequence[str] = ()


class ChatRow(NamedTuple):
    """A conversation, of which the assistant's turns are labelled."""

    where: str
    messages: list[Message]
    masked: Collection[int] = ()  # the indices of messages that are excluded from the loss
    variables: Mapping[str, Any] = {}  # for the template: tools, documents and any others
    notes: Sequence[str] = ()
    # A side of a preference is "compared" with the other, and so must stay one row. A reward model's row is "scored"
    # just as the template renders it.
    use: Literal["learned", "compared", "scored"] = "learned"


class TokenizedRow(NamedTuple):
    """A row that is given as token ids. Without ids it stands for a skipped row, and carries only notes."""

    where: str
    ids: Sequence[int] = ()
    loss_mask: Sequence[bool] = ()
    notes: Sequence[str] = ()


Row = TextRow | CompletionRow | ChatRow | TokenizedRow
Fields = dict[str, Any]


def matching_layouts(names: Iterable[str]) -> list[str]:
    """Returns the layouts, such as "prompt and completion", whose columns are all among `names`."""
    present = set(names)
    return [layout for layout, needed in _LAYOUTS.items() if needed <= present]


def too_large_error(where: str) -> FullpipeError:
    return FullpipeError(
        f"{where}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters; "
        "look for a quote or bracket left open, or save so long a document as a text file."
    )


def check_record_size(values: Iterable[object], where: str) -> None:
    if any(isinstance(value, str) and len(value) > MAX_RECORD_CHARACTERS for value in values):
        raise too_large_error(where)


def parse_row(record: object, where: str) -> Row | None:
    """Returns the row in a record, or None for an empty record."""
    if record is None or isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, Mapping):
        raise FullpipeError(f"{where}: a row must be an object with {EXPECTED_COLUMNS}, not {record!r:.60}.")
    fields = normalize_keys(record, where, COLUMNS)
    if all(map(is_blank, fields.values())):
        return None
    check_record_size(map(fields.get, COLUMNS), where)
    layout = _choose_layout(fields, record, where)
    if left_out := pop_skip_note(fields):
        return TokenizedRow(where, notes=[left_out])
    given = dict(fields)
    row = _READERS[layout](fields, where) if layout else TokenizedRow(where)
    # Each reader has removed the fields that it used.
    used = [value for name, value in given.items() if name not in fields]
    if layout and (not isinstance(row, TextRow) or any(map(has_placeholder, row.chunks))):
        refuse_media_fields(fields, where, used)
    # The columns beside input_ids are what the ids were made from.
    used_text = None if isinstance(row, TokenizedRow) else used
    # A row without an answer of its own must not leave one unread in another column.
    answer_columns: tuple[str, ...] = _ANSWER_COLUMNS if isinstance(row, TextRow) else ()
    if isinstance(row, ChatRow) and row.messages and row.messages[-1]["role"] == "user":
        answer_columns = (*_ANSWER_COLUMNS, "chosen")
    notes = check_unused_columns(fields, used_text, where, answer_columns)
    unused = [name for name, value in fields.items() if not is_blank(value)]
    if others := [other for other in matching_layouts(unused) if other in _READERS]:
        notes.append(f"read as {layout}; remove that to train on {others[0]} instead")
    return row._replace(notes=[*row.notes, *notes])


def pop_skip_note(fields: Fields) -> str:
    """Removes the row's train flags. Returns a note if they exclude the row, and otherwise ""."""
    excluding = [name for name, train in pop_train_flags(fields).items() if not train]
    return f"left out, as the column {excluding[0]!r} says" if excluding else ""


def _choose_layout(fields: Fields, record: Mapping[str, Any], where: str) -> str | None:
    """Returns the layout by which to read a record, or None if that layout's columns are all blank."""
    filled = {name for name in COLUMNS if not is_blank(fields.get(name))}
    found = matching_layouts(filled) or [layout for layout in matching_layouts(fields) if _LAYOUTS[layout] & filled]
    found = [layout for layout in found if layout in _READERS]
    if len(found) > 1 and found[1] in _EXCLUSIVE_LAYOUTS:
        raise FullpipeError(f"{where}: the row holds {found[0]} as well as {found[1]}; keep the one to train on.")
    if not found and (filled or not matching_layouts(fields)):
        advice = " Add --objective dpo, or rename chosen to completion or messages." * ("chosen" in fields)
        raise FullpipeError(
            f"{where}: the row has {', '.join(map(repr, record)):.200}, but needs {EXPECTED_COLUMNS}.{advice}"
        )
    return found[0] if found else None


def read_completion_row(fields: Fields, where: str) -> CompletionRow | ChatRow:
    """Pops `prompt` and `completion` into a row, which is a chat if either of them is a list of messages."""
    prompt, completion = fields.pop("prompt"), fields.pop("completion")
    if are_messages(maybe_parse_json(prompt)):  # as a table's cells hold them
        prompt = maybe_parse_json(prompt)
        completion = maybe_parse_json(completion) if are_messages(maybe_parse_json(completion)) else completion
    lists = (side for side in (prompt, completion) if isinstance(side, list))
    if not any(all(isinstance(item, dict) for item in side) for side in lists):
        prompt = read_string(prompt, "prompt", where)
        name, system = _find_system_prompt(fields, where)
        if system and not is_repeated_in(system, prompt):
            prompt = f"{system}\n\n{prompt}"
            del fields[name]
        return CompletionRow(where, prompt, read_string(completion, "completion", where))
    prompt, completion = (
        side if isinstance(side, list) else [] if is_blank(side) else [{"role": role, "content": side}]
        for role, side in (("user", prompt), ("assistant", completion))
    )
    return _read_chat(prompt + completion, fields, where, prompt_messages=len(prompt))


def are_messages(value: object) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)


def pop_question(fields: Fields, where: str) -> list[Message]:
    """Pops the columns that hold an Alpaca-style question. Returns any history, followed by the user's turn."""
    history = read_list(fields.pop("history", None), "history", where)
    if not are_messages(history):
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise FullpipeError(f"{where}: history must be a list of [question, answer] pairs, not {history!r:.60}.")
        history = [
            {"role": role, "content": content}
            for turn in history
            for role, content in zip(("user", "assistant"), turn, strict=True)
        ]
    parts: list[str] = []
    for names in (_QUESTIONS, _INPUTS):
        name = next((name for name in names if not is_blank(fields.get(name))), names[0])
        # Alpaca's own two are always read. Another column may only repeat them.
        if name in ("instruction", "input") or (name in fields and not is_repeated_in(fields[name], parts)):
            parts.append(read_string(fields.pop(name, None), name, where))
    return [*history, {"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]


def _read_alpaca(fields: Fields, where: str) -> ChatRow:
    question = pop_question(fields, where)
    answer = {"role": "assistant", "content": read_string(fields.pop("output"), "output", where)}
    return _read_chat([*question, answer], fields, where)


def _find_system_prompt(fields: Fields, where: str) -> tuple[str, str]:
    """Returns the name and text of the column that holds the row's system prompt, or two empty strings."""
    for name in SYSTEM_COLUMNS:
        if isinstance(text := fields.get(name), str) and text.strip():
            return name, read_string(text, name, where)
    return "", ""


def _read_chat(given: object, fields: Fields, where: str, prompt_messages: int = 0) -> ChatRow:
    """Returns a chat with the system prompt, tools and documents popped from `fields`, and its prompt masked."""
    messages, masked, notes = read_messages(given, where)
    masked.update(range(prompt_messages))
    name, system = _find_system_prompt(fields, where)
    if system:
        has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
        if not has_system and (name == "system" or not is_repeated_in(system, messages[:1])):
            messages.insert(0, {"role": "system", "content": system})
            masked = {index + 1 for index in masked}
        if messages[0]["content"] == system:
            del fields[name]
    options = fields.pop("chat_template_kwargs", None)
    options = maybe_parse_json(None if is_blank(options) else options) or {}
    if not isinstance(options, dict):
        raise FullpipeError(f"{where}: chat_template_kwargs must be a JSON object, not {options!r:.60}.")
    variables = {name: value for name, value in options.items() if value is not None}
    tools = read_objects(fields.pop("tools", None), "tools", where)
    with suppress(FullpipeError):  # a column of this name may hold anything, and is then named as unused
        tools += map(as_function, read_objects(fields.get("functions"), "functions", where))
        fields.pop("functions", None)
    documents = maybe_parse_json(fields.get("documents"))
    if isinstance(documents, list):
        del fields["documents"]
        documents = [document if isinstance(document, dict) else {"text": document} for document in documents]
    for name, value in (("tools", tools), ("documents", documents)):
        if value and isinstance(value, list) and variables.setdefault(name, value) != value:
            raise FullpipeError(f"{where}: {name} is given twice, once in chat_template_kwargs; keep one.")
    return ChatRow(where, messages, masked, variables, notes)


def _read_tokenized(fields: Fields, where: str) -> TokenizedRow:
    """Pops input_ids with its labels and masks, and returns the row without the tokens that attention_mask hides."""

    def pop_integers(name: str, is_valid: Callable[[int, int], bool], wanted: str) -> list[int]:
        values = read_list(fields.pop(name, None), name, where)
        if values and name != "input_ids" and len(values) != len(ids):
            raise FullpipeError(
                f"{where}: {name} has {len(values)} values for {len(ids)} input_ids; give one for each."
            )
        for index, value in enumerate(values):
            if not isinstance(value, int) or not is_valid(index, value):
                raise FullpipeError(f"{where}: {name}[{index}] is {value!r:.60}, but must be {wanted}.")
        return values

    def pop_mask(name: str) -> list[int]:
        return pop_integers(name, lambda _, value: value in (0, 1), "0 or 1") or [1] * len(ids)

    ids = pop_integers(
        "input_ids", lambda _, value: type(value) is not bool and 0 <= value <= MAX_TOKEN_ID, "a token's id"
    )
    present = pop_mask("attention_mask")
    labels = pop_integers(
        "labels",
        lambda index, value: value in (_IGNORED, ids[index]) or not present[index],
        f"{_IGNORED} or the same as in input_ids; do not shift labels",
    )
    masks = map(pop_mask, ("completion_mask", "assistant_masks", "loss_mask"))
    loss_mask = [label != _IGNORED and all(flags) for label, *flags in zip(labels or ids, *masks, strict=True)]
    kept = [index for index, flag in enumerate(present) if flag]
    return TokenizedRow(where, [ids[index] for index in kept], [loss_mask[index] for index in kept])


_READERS: dict[str, Callable[[Fields, str], Row]] = {
    "text": lambda fields, where: TextRow(where, [read_string(fields.pop("text"), "text", where)]),
    "prompt and completion": read_completion_row,
    "messages": lambda fields, where: _read_chat(fields.pop("messages"), fields, where),
    "input_ids": _read_tokenized,
    "conversations": lambda fields, where: _read_chat(fields.pop("conversations"), fields, where),
    "instruction and output": _read_alpaca,
}
