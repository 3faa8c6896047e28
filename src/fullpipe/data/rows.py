"""The kinds of row, from records of any format and layout."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from fullpipe.data.chat.messages import Message, as_function, read_messages
from fullpipe.data.fields import (
    ANSWERS,
    SYSTEM,
    blank,
    check_unused,
    from_json,
    listed,
    named,
    objects,
    repeats,
    string,
    take_flags,
)
from fullpipe.data.media import has_placeholder, refuse_media_fields
from fullpipe.data.store import FIRST
from fullpipe.errors import FullpipeError

RECORD_LIMIT = 1 << 24  # characters
WANTED = "text, or prompt and completion, or messages, or conversations, or instruction and output, or input_ids"
WANTED += ", or under --objective chosen and rejected"
# A record that fits several layouts is read by the first, but may fit only one of the first three.
_LAYOUTS = {
    " and ".join(names): set(names)
    for names in (
        ("text",),
        ("prompt", "completion"),
        ("messages",),
        ("input_ids",),
        ("conversations",),
        ("instruction", "output"),
        ("chosen", "rejected"),
    )
}
_RIVALS = list(_LAYOUTS)[:3]
COLUMNS = tuple(name for layout in _LAYOUTS for name in layout.split(" and "))
_IGNORED = -100
_QUESTIONS, _INPUTS = ("instruction", "question", "query", "problem"), ("input", "context")
QUESTION_COLUMNS = (*_QUESTIONS, *_INPUTS)


class Text(NamedTuple):
    where: str
    parts: Iterable[str]
    whole_file: bool = False
    notes: Sequence[str] = ()  # what of the record goes unused


class Pair(NamedTuple):
    where: str
    prompt: str
    completion: str
    notes: Sequence[str] = ()


class Chat(NamedTuple):
    where: str
    messages: list[Message]
    unlearned: Collection[int] = ()  # these messages carry no loss
    variables: Mapping[str, Any] = {}  # for the template: tools, documents and any others
    notes: Sequence[str] = ()
    # A side of a preference is "compared" with the other, and so must stay one row. A reward model's row is "scored"
    # just as the template renders it.
    use: Literal["learned", "compared", "scored"] = "learned"


class Tokenised(NamedTuple):
    """With no ids, a row that is left out."""

    where: str
    ids: Sequence[int] = ()
    learned: Sequence[bool] = ()
    notes: Sequence[str] = ()


Row = Text | Pair | Chat | Tokenised
Fields = dict[str, Any]


def kinds(names: Iterable[str]) -> list[str]:
    present = set(names)
    return [kind for kind, needed in _LAYOUTS.items() if needed <= present]


def too_large(where: str) -> FullpipeError:
    return FullpipeError(
        f"{where}: the record is over the limit of {RECORD_LIMIT:,} characters; "
        "look for a quote or bracket left open, or save so long a document as a text file."
    )


def to_row(record: object, where: str) -> Row | None:
    """None for an empty record."""
    if record is None or isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, Mapping):
        raise FullpipeError(f"{where}: a row must be an object with {WANTED}, not {record!r:.60}.")
    fields = named(record, where, COLUMNS)
    if all(map(blank, fields.values())):
        return None
    if any(isinstance(value := fields.get(name), str) and len(value) > RECORD_LIMIT for name in COLUMNS):
        raise too_large(where)
    kind = _layout(fields, record, where)
    if left_out := flagged(fields):
        return Tokenised(where, notes=[left_out])
    given = dict(fields)
    row = _READERS[kind](fields, where) if kind else Tokenised(where)
    # Each reader has removed the fields that it obeys.
    used = [value for name, value in given.items() if name not in fields]
    if kind and (not isinstance(row, Text) or any(map(has_placeholder, row.parts))):
        refuse_media_fields(fields, where, used)
    # The columns beside ready tokens are what those were made from.
    notes = check_unused(fields, None if isinstance(row, Tokenised) else used, where, _missing_answers(row))
    if others := [one for one in kinds(name for name, value in fields.items() if not blank(value)) if one in _READERS]:
        notes.append(f"read as {kind}; remove that to train on {others[0]} instead")
    return row._replace(notes=[*row.notes, *notes])


def _missing_answers(row: Row) -> tuple[str, ...]:
    """The columns that would hold the row's answer, if it has none of its own."""
    if isinstance(row, Chat) and row.messages and row.messages[-1]["role"] == "user":
        return (*ANSWERS, "chosen")
    return ANSWERS if isinstance(row, Text) else ()


def flagged(fields: Fields) -> str:
    """Removes the row's flags, and returns the note for a row that they leave out."""
    against = [name for name, learned in take_flags(fields).items() if not learned]
    return f"left out, as the column {against[0]!r} says" if against else ""


def _layout(fields: Fields, record: Mapping[str, Any], where: str) -> str | None:
    filled = {name for name in COLUMNS if not blank(fields.get(name))}
    found = kinds(filled) or [kind for kind in kinds(fields) if _LAYOUTS[kind] & filled]
    found = [kind for kind in found if kind in _READERS]
    if len(found) > 1 and found[1] in _RIVALS:
        raise FullpipeError(f"{where}: the row holds {found[0]} as well as {found[1]}; keep the one to train on.")
    if not found and (filled or not kinds(fields)):
        advice = " Add --objective dpo, or rename chosen to completion or messages." * ("chosen" in fields)
        raise FullpipeError(f"{where}: the row has {', '.join(map(repr, record)):.200}, but needs {WANTED}.{advice}")
    return found[0] if found else None


def read_pair(fields: Fields, where: str) -> Pair | Chat:
    prompt, completion = fields.pop("prompt"), fields.pop("completion")
    if are_messages(from_json(prompt)):  # as a table's cells hold them
        prompt = from_json(prompt)
        completion = from_json(completion) if are_messages(from_json(completion)) else completion
    if not any(
        isinstance(side, list) and all(isinstance(item, dict) for item in side) for side in (prompt, completion)
    ):
        prompt, (name, system) = string(prompt, "prompt", where), _system(fields, where)
        if system and not repeats(system, prompt):
            prompt = f"{system}\n\n{prompt}"
            del fields[name]
        return Pair(where, prompt, string(completion, "completion", where))
    prompt, completion = (
        side if isinstance(side, list) else [] if blank(side) else [{"role": role, "content": side}]
        for role, side in (("user", prompt), ("assistant", completion))
    )
    return _chat(prompt + completion, fields, where, context=len(prompt))


def are_messages(value: object) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)


def take_question(fields: Fields, where: str) -> list[Message]:
    """Removes the columns that Alpaca and its like ask in. Returns any history, and then the user's turn."""
    history = listed(fields.pop("history", None), "history", where)
    if not are_messages(history):
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise FullpipeError(f"{where}: history must be a list of [question, answer] pairs, not {history!r:.60}.")
        history = [
            {"role": role, "content": content}
            for turn in history
            for role, content in zip(("user", "assistant"), turn, strict=True)
        ]
    asked: list[str] = []
    for names in (_QUESTIONS, _INPUTS):
        name = next((name for name in names if not blank(fields.get(name))), names[0])
        # Alpaca's own two are always read. Another column may only repeat them.
        if name in ("instruction", "input") or (name in fields and not repeats(fields[name], asked)):
            asked.append(string(fields.pop(name, None), name, where))
    return [*history, {"role": "user", "content": "\n\n".join(filter(str.strip, asked))}]


def _alpaca(fields: Fields, where: str) -> Chat:
    asked = take_question(fields, where)
    answer = {"role": "assistant", "content": string(fields.pop("output"), "output", where)}
    return _chat([*asked, answer], fields, where)


def _system(fields: Fields, where: str) -> tuple[str, str]:
    """The column that holds the row's system prompt, and its text. Both are empty if there is none."""
    for name in SYSTEM:
        if isinstance(text := fields.get(name), str) and text.strip():
            return name, string(text, name, where)
    return "", ""


def _chat(given: object, fields: Fields, where: str, context: int = 0) -> Chat:
    messages, unlearned, notes = read_messages(given, where)
    unlearned.update(range(context))
    name, system = _system(fields, where)
    if system:
        has_own = bool(messages) and messages[0]["role"] in ("system", "developer")
        if not has_own and (name == "system" or not repeats(system, messages[:1])):
            messages.insert(0, {"role": "system", "content": system})
            unlearned = {index + 1 for index in unlearned}
        if messages[0]["content"] == system:
            del fields[name]
    options = fields.pop("chat_template_kwargs", None)
    if not isinstance(options := from_json(None if blank(options) else options) or {}, dict):
        raise FullpipeError(f"{where}: chat_template_kwargs must be a JSON object, not {options!r:.60}.")
    variables = {name: value for name, value in options.items() if value is not None}
    tools = objects(fields.pop("tools", None), "tools", where)
    with suppress(FullpipeError):  # a column of this name may hold anything, and is then named as unused
        tools += map(as_function, objects(fields.get("functions"), "functions", where))
        fields.pop("functions", None)
    documents = from_json(fields.get("documents"))
    if isinstance(documents, list):
        del fields["documents"]
        documents = [document if isinstance(document, dict) else {"text": document} for document in documents]
    for name, value in (("tools", tools), ("documents", documents)):
        if value and isinstance(value, list) and variables.setdefault(name, value) != value:
            raise FullpipeError(f"{where}: {name} is given twice, once in chat_template_kwargs; keep one.")
    return Chat(where, messages, unlearned, variables, notes)


def _tokenised(fields: Fields, where: str) -> Tokenised:
    def numbers(name: str, fits: Callable[[int, int], bool], wanted: str) -> list[int]:
        values = listed(fields.pop(name, None), name, where)
        if values and name != "input_ids" and len(values) != len(ids):
            raise FullpipeError(
                f"{where}: {name} has {len(values)} values for {len(ids)} input_ids; give one for each."
            )
        for index, value in enumerate(values):
            if not isinstance(value, int) or not fits(index, value):
                raise FullpipeError(f"{where}: {name}[{index}] is {value!r:.60}, but must be {wanted}.")
        return values

    def mask(name: str) -> list[int]:
        return numbers(name, lambda _, value: value in (0, 1), "0 or 1") or [1] * len(ids)

    ids = numbers("input_ids", lambda _, value: 0 <= value < FIRST and not isinstance(value, bool), "a token's id")
    present = mask("attention_mask")
    labels = numbers(
        "labels",
        lambda index, value: value in (_IGNORED, ids[index]) or not present[index],
        f"{_IGNORED} or the same as in input_ids; do not shift labels",
    )
    masks = map(mask, ("completion_mask", "assistant_masks", "loss_mask"))
    learned = [label != _IGNORED and all(flags) for label, *flags in zip(labels or ids, *masks, strict=True)]
    kept = [index for index, flag in enumerate(present) if flag]
    return Tokenised(where, [ids[index] for index in kept], [learned[index] for index in kept])


_READERS: dict[str, Callable[[Fields, str], Row]] = {
    "text": lambda fields, where: Text(where, [string(fields.pop("text"), "text", where)]),
    "prompt and completion": read_pair,
    "messages": lambda fields, where: _chat(fields.pop("messages"), fields, where),
    "input_ids": _tokenised,
    "conversations": lambda fields, where: _chat(fields.pop("conversations"), fields, where),
    "instruction and output": _alpaca,
}
