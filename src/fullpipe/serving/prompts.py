"""Reading prompts from flags, a file or standard input."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from fullpipe.data.chat.messages import read_messages
from fullpipe.data.fields import is_blank, normalize_name
from fullpipe.data.files.json_files import json_records
from fullpipe.data.rows import parse_row
from fullpipe.errors import FullpipeError
from fullpipe.text import decode_chunks, read_text

Messages = list[dict[str, Any]]

_STDIN = Path("standard input")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["\']')
_FLAGS = ("max_new_tokens", "max_tokens", "temperature", "top_k", "top_p", "seed", "stop")


class Prompt(NamedTuple):
    """A text or a chat to answer. `where` says, for error messages, where it was read."""

    where: str
    content: str | Messages
    id: Any = None


def gather_prompts(given: Sequence[str], path: Path | None, form: str | None) -> list[Prompt]:
    """Returns the prompts of `--prompt` and then those of the file, or with neither those of standard input."""
    prompts = [_prompt_from_record(text, f"--prompt number {number}") for number, text in enumerate(given, 1)]
    if path is None and given:
        return prompts
    if path is None or str(path) == "-":
        path, text = _STDIN, _read_stdin()
    elif form is None and path.suffix.lower() in _TABLE_SUFFIXES:
        raise FullpipeError(f"{path} is a table; save its prompts as JSON Lines, or one on each line of a text file.")
    else:
        text = read_text(path)
    if not (read := list(_parse_prompts(text, path, form))):
        raise FullpipeError(f"{path} holds no prompt; give --prompt TEXT, or a file with --prompts.")
    return prompts + read


def as_text(value: object, where: str) -> str:
    """Returns `value` if it is a valid text prompt, and raises FullpipeError about `where` otherwise."""
    if not isinstance(value, str):
        raise FullpipeError(f"{where}: the prompt must be a string, not {value!r:.60}.")
    if not value:
        raise FullpipeError(f"{where}: the prompt is empty; give some text.")
    parse_row(value, where)  # refuses what a row of data may not hold
    return value


def as_messages(value: object, where: str) -> Messages:
    """Returns `value` as a non-empty list of chat messages, or raises FullpipeError about `where`."""
    if is_blank(value) or not (messages := read_messages(value, where).messages):
        raise FullpipeError(f"{where}: there are no messages; give at least one, with role and content.")
    return messages


def _read_stdin() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise FullpipeError("there is no prompt; give --prompt TEXT or --prompts FILE, or pipe some in.")
    return "".join(decode_chunks(BytesIO(sys.stdin.buffer.read()), _STDIN))


def _parse_prompts(text: str, path: Path, form: str | None) -> Iterator[Prompt]:
    """Yields the prompts in a file's text, which is JSON or has one on each line."""
    text = text.removesuffix("\x1a")  # old Windows tools end a file with Ctrl-Z
    if form == "json" or (form is None and (path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text))):
        try:
            records = list(json_records(iter([text]), path))
        except FullpipeError as error:
            raise FullpipeError(f"{error} For one plain prompt on each line, add --format lines.") from None
        yield from (_prompt_from_record(record, where) for where, record in records)
    else:
        lines = enumerate(text.split("\n"), 1)
        yield from (Prompt(f"{path}, line {number}", line) for number, line in lines if line.strip())


def _prompt_from_record(record: object, where: str) -> Prompt:
    if not isinstance(record, Mapping):
        return Prompt(where, as_text(record, where))
    fields = {normalize_name(name): value for name, value in record.items() if value is not None}
    if settings := [name for name in _FLAGS if name in fields]:
        raise FullpipeError(f"{where}: a row cannot set {settings[0]}; remove it, and set it for all with a flag.")
    for name in ("tools", "functions", "documents", "chat_template_kwargs"):
        if fields.get(name):
            raise FullpipeError(f"{where}: {name} are not supported; remove them.")
    if ("prompt" in fields) == ("messages" in fields):
        names = ", ".join(map(repr, record)) or "no field"
        raise FullpipeError(f"{where}: the row has {names:.200}, but needs either prompt or messages, with a value.")
    value = fields.get("messages", fields.get("prompt"))
    is_chat = "messages" in fields or isinstance(value, list)
    return Prompt(where, as_messages(value, where) if is_chat else as_text(value, where), fields.get("id"))
