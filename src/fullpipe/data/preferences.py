"""Parses preference rows: a chosen and a rejected answer, or for KTO one answer with a true or false label."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fullpipe.data.chat.messages import read_messages
from fullpipe.data.fields import (
    SYSTEM_COLUMNS,
    is_blank,
    is_repeated_in,
    iter_strings,
    maybe_parse_json,
    normalize_keys,
    normalize_name,
    unused_column_error,
)
from fullpipe.data.media import refuse_media_fields
from fullpipe.data.rows import QUESTION_COLUMNS, Fields, are_messages, check_record_size, pop_question, pop_skip_note
from fullpipe.errors import FullpipeError

PreferenceKind = Literal["dpo", "kto", "reward"]

_PAIR, _UNPAIRED = ("chosen", "rejected"), ("completion", "label")
_LABEL_VALUES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_SENTENCE = re.compile(r"\w\W*\s+\w+\W*\s+\w|[?\uff1f\u3002]\s*$")  # three words, or a closing mark
_NAME = re.compile(r"[\w.:/@#-]*", re.ASCII)  # such as an id, a split or a language
_CHATS = ("conversations", "messages")
_METADATA = re.compile(r"(\w+_)?(id|source|dataset|subset|category|topic|domain|model|license|url|date|tag|type)s?")


class PreferenceExample(NamedTuple):
    """A prompt with its chosen and rejected answers, or with one labelled answer."""

    where: str
    prompt: Any = None
    answers: tuple[Any, ...] = ()
    fields: Mapping[str, Any] = {}  # the other columns, such as tools
    label: bool | None = None  # None for a pair
    skip_note: str = ""  # if the example is skipped, the note that says why


def parse_example(kind: PreferenceKind, record: object, where: str) -> PreferenceExample | None:
    """Returns the preference example in a record, or None for an empty record."""
    names = ("prompt", *_PAIR, *_UNPAIRED * (kind == "kto"))
    fields = normalize_keys(record, where, names) if isinstance(record, Mapping) else {"text": record}
    fields = {name: None if value != value else value for name, value in fields.items()}  # pandas' NaN for no value
    if all(map(is_blank, fields.values())):
        return None
    if "kto_tag" in fields and "label" not in fields:  # LLaMA-Factory's name
        fields["label"] = fields.pop("kto_tag")
    if kind == "kto" and "label" in fields and fields.keys().isdisjoint(("completion", *_PAIR)):
        chats = list(filter(are_messages, (maybe_parse_json(fields.get(name)) for name in _CHATS)))
        if chats:  # the label is that of the chat's last message
            fields = {"prompt": None, **fields, "completion": chats[0][-1:]}
        elif "output" in fields:
            fields["completion"] = fields.pop("output")
    is_pair = kind != "kto" or (fields.keys() >= set(_PAIR) and is_blank(fields.get("completion")))
    if is_pair and not fields.keys().isdisjoint(_PAIR):  # many writers of JSON leave out a key whose value is null
        fields = dict.fromkeys(_PAIR) | fields
    if missing := [name for name in (_PAIR if is_pair else _UNPAIRED) if name not in fields]:
        raise _missing_column_error(missing[0], kind, where)
    check_record_size(fields.values(), where)
    refuse_media_fields({name: value for name, value in fields.items() if name not in names}, where, fields)
    # A prompt that is null is an empty one. None stands for a row without that column.
    prompt = None
    if "prompt" in fields:
        given = fields.pop("prompt")
        prompt = _parse_messages("" if given is None else given)
    return _parse_pair(prompt, fields, where) if is_pair else _parse_unpaired(prompt, fields, where)


def _missing_column_error(name: str, kind: PreferenceKind, where: str) -> FullpipeError:
    needs = "prompt, completion and label, or " * (kind == "kto") + "chosen and rejected, with or without a prompt"
    return FullpipeError(f"{where}: the row has no {name}, but --objective {kind} needs {needs}.")


def _parse_unpaired(prompt: Any, fields: Fields, where: str) -> PreferenceExample:
    answer, label = _parse_messages(fields.pop("completion")), fields.pop("label")
    if is_blank(label):
        return PreferenceExample(where, skip_note="left out, as its label is empty")
    if (is_good := _LABEL_VALUES.get(normalize_name(label))) is None:
        raise FullpipeError(f"{where}: label is {label!r:.60}; write true for a good answer, and false for a bad one.")
    if is_blank(prompt):
        prompt = _pop_prompt_columns(fields, answer, where) or prompt
    if prompt is None:
        raise _missing_column_error("prompt", "kto", where)
    if is_blank(prompt) or is_blank(answer):
        return PreferenceExample(where, skip_note="left out, as the prompt or the completion is empty")
    return PreferenceExample(where, prompt, (answer,), fields, is_good, _pop_skip_note(fields))


def _parse_pair(prompt: Any, fields: Fields, where: str) -> PreferenceExample:
    chosen, rejected = (_parse_messages(fields.pop(name)) for name in _PAIR)
    if _has_no_answer(chosen, rejected, where) or _has_no_answer(rejected, chosen, where):
        return PreferenceExample(where, skip_note="left out, as chosen or rejected is empty")
    if isinstance(chosen, list) != isinstance(rejected, list):
        raise FullpipeError(f"{where}: one of chosen and rejected is text and the other messages; make them alike.")
    if any(are_messages(side) and _roles(side[-1:], where) == ["user"] for side in (chosen, rejected)):
        return PreferenceExample(where, skip_note="left out, as chosen or rejected ends with the user's turn")
    chosen, rejected = (side if isinstance(side, list | dict) else str(side) for side in (chosen, rejected))
    if chosen == rejected:
        return PreferenceExample(where, skip_note="left out, as chosen and rejected are the same")
    has_prompt = not is_blank(prompt)
    questions = [] if prompt is None else [prompt]
    if not isinstance(chosen, dict) and not isinstance(rejected, dict):
        prompt, shared = _extract_prompt(prompt, chosen, rejected, fields, where)
        chosen, rejected = chosen[shared:], rejected[shared:]
    questions += [fields[name] for name in QUESTION_COLUMNS if name in fields]
    has_prompt = has_prompt or are_messages(prompt) or bool(_SENTENCE.search(str(prompt)))  # answers may start alike
    if questions and all(map(is_blank, questions)) and not has_prompt:
        return PreferenceExample(where, skip_note="left out, as its question is empty")
    return PreferenceExample(where, prompt, (chosen, rejected), fields, None, _pop_skip_note(fields))


def _pop_skip_note(fields: Fields) -> str:
    """Pops the train flags but `label`, which is no such flag in a pair, and returns a note if they exclude the row."""
    label = {"label": fields.pop("label")} if "label" in fields else {}
    note = pop_skip_note(fields)
    fields |= label
    return note


def _has_no_answer(side: Any, other: Any, where: str) -> bool:
    """Returns whether a side is blank, ends with a blank answer, or is only the start of the other side."""
    if not are_messages(side):
        return is_blank(side) or side == "[]"
    last = side[-1]
    if all(is_blank(value) for name, value in last.items() if name not in ("role", "from")):
        return True
    is_start = isinstance(other, list) and len(side) < len(other) and other[: len(side)] == side
    return is_start and _roles([last], where) != ["assistant"]


def _parse_messages(value: Any) -> Any:
    """Returns the messages in a JSON string or a single object as a list, and any other value unchanged."""
    parsed = maybe_parse_json(value)
    parsed = [parsed] if isinstance(parsed, dict) else parsed
    return parsed if are_messages(parsed) or (isinstance(value, list) and value) else value


def _extract_prompt(given: Any, chosen: Any, rejected: Any, fields: Fields, where: str) -> tuple[Any, int]:
    """Returns a pair's prompt, and the length of the prefix to strip from both sides.

    An implicit prompt is the prefix that both sides share. Some datasets also repeat it in a column.
    """
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((index for index, (first, second) in pairs if first != second), len(chosen))
    prefix = chosen[:shared]
    prefix_has_question = isinstance(chosen, list) and "user" in _roles(prefix, where)
    if not is_blank(given):
        if not (prefix_has_question and (isinstance(given, str) or chosen[: len(given)] == given)):
            return given, 0
        if not is_repeated_in(given, prefix):
            raise unused_column_error("prompt", given, where)
    elif not prefix_has_question:
        if question := _pop_prompt_columns(fields, chosen, where, prefix):
            return question, 0
        _refuse_unknown_prompt(fields, prefix, [chosen, rejected], where)
    shared = min(shared, len(chosen) - 1, len(rejected) - 1)
    shared -= chosen[shared - 1 : shared] == " "  # a space belongs to the word after it
    return chosen[:shared], shared


def _pop_prompt_columns(fields: Fields, answer: Any, where: str, prefix: Any = "") -> list[Any]:
    """Removes and returns the prompt in other layouts' columns, unless the answers' shared `prefix` repeats it."""
    for name in _CHATS:
        messages = maybe_parse_json(fields.get(name))
        if are_messages(messages) and not is_repeated_in(messages, prefix):
            del fields[name]
            ends_with_answer = _roles(messages[-1:], where) == ["assistant"] and is_repeated_in(messages[-1], answer)
            return list(messages[:-1] if ends_with_answer else messages)
    if is_repeated_in([fields.get(name) for name in QUESTION_COLUMNS], prefix):
        return []
    return pop_question(fields, where)


def _refuse_unknown_prompt(fields: Fields, prefix: Any, sides: list[Any], where: str) -> None:
    """Raises FullpipeError if an unread column has more text than the shared `prefix`, and so is likely the prompt."""
    shares_sentence = bool(_SENTENCE.search(str(prefix)))
    for name, value in fields.items():
        if name in (*SYSTEM_COLUMNS, "tools", "chat_template_kwargs") or len(str(value)) <= len(str(prefix)):
            continue
        if _may_be_prompt(name, value, shares_sentence) and not is_repeated_in(value, sides):
            raise FullpipeError(
                f"{where}: the row has no prompt, and the column {name!r} ({value!r:.60}) is not read; "
                "rename it to prompt, or remove it."
            )


def _may_be_prompt(name: str, value: Any, shares_sentence: bool) -> bool:
    """Returns whether a column looks like a prompt. The bar is lower if the answers share no opening sentence."""
    is_sentence = isinstance(value, str) and bool(_SENTENCE.search(value))
    if _METADATA.fullmatch(name):
        return is_sentence and not shares_sentence
    if shares_sentence:
        return is_sentence or are_messages(maybe_parse_json(value))
    return not all(map(_NAME.fullmatch, iter_strings(value)))


def _roles(messages: list[Any], where: str) -> list[str]:
    return [message["role"] for message in read_messages(messages, where).messages]
