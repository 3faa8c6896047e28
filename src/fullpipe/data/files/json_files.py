"""Streams the records of JSON Lines, of a JSON array, or of concatenated JSON objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fullpipe.data import rows
from fullpipe.data.fields import normalize_name
from fullpipe.errors import FullpipeError

_GAP = re.compile(r"[\s,\x1a]*")  # old Windows tools end a file with Ctrl-Z
_LONGEST_WORD = 16  # an error this near the end of a chunk may be a word or escape cut in two


def json_records(chunks: Iterator[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Yields (location, record) for each record in the chunks of a JSON file's text."""
    decoder = json.JSONDecoder(object_pairs_hook=_dict_without_duplicates)
    text, end = "", 0
    line = 1
    in_array = False
    while True:
        start = gap.end() if (gap := _GAP.match(text, end)) else end
        line += text.count("\n", end, start)
        where = f"{path}, line {line}"
        if text.startswith("]" if in_array else "[", start):
            in_array, end = not in_array, start + 1
            continue
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or len(text) - error.pos < _LONGEST_WORD
            if unfinished and len(text) - start > rows.MAX_RECORD_CHARACTERS:
                raise rows.too_large_error(where) from None
            if unfinished and (more := next(chunks, None)) is not None:
                text, end = text[start:] + more, 0
                continue
            if start < len(text):
                raise _invalid_json_error(error, start, line, where) from None
            if in_array:
                raise FullpipeError(f"{where}: the array has no ]; the file may have been cut short.") from None
            return
        except (ValueError, RecursionError) as error:
            raise FullpipeError(f"{where}: {error}; mend or remove the row.") from None
        if end - start > rows.MAX_RECORD_CHARACTERS:
            raise rows.too_large_error(where)
        line += text.count("\n", start, end)
        yield from _unwrap_rows(where, record)


def is_row(record: object) -> bool:
    """Returns whether a record has the columns of a supported layout."""
    return isinstance(record, dict) and bool(rows.matching_layouts(map(normalize_name, record)))


def _unwrap_rows(where: str, record: Any) -> list[tuple[str, Any]]:
    """Returns (location, record) for the record itself, or for each row in a wrapper such as {"data": [...]}."""
    # The word "conversations" names a wrapper's rows as well as a ShareGPT row's turns, which have a speaker.
    if isinstance(record, dict) and not is_row({key: 0 for key in record if normalize_name(key) != "conversations"}):
        lists = [value for value in record.values() if isinstance(value, list) and any(map(is_row, value))]
        if len(lists) == 1 and not (is_row(record) and _has_turns(record)):
            return [(f"{where}, row {number}", row) for number, row in enumerate(lists[0], 1)]
    return [(where, record)]


def _has_turns(record: dict[str, Any]) -> bool:
    items = [item for value in record.values() if isinstance(value, list) for item in value if isinstance(item, dict)]
    return any(normalize_name(key) in ("role", "from") for item in items for key in item)


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs) and (lost := [key for key, value in pairs if value != record[key]]):
        raise ValueError(f"{lost[0]} is given twice")
    return record


def _invalid_json_error(error: json.JSONDecodeError, start: int, line: int, where: str) -> FullpipeError:
    below, near = error.doc.count("\n", start, error.pos), error.doc[max(start, error.pos - 20) : error.pos + 20]
    cause = error.msg.removesuffix(" at").removesuffix(" starting") + (f" on line {line + below}" if below else "")
    return FullpipeError(f"{where}: not valid JSON: {cause}, near {near!r}; mend the row.")
