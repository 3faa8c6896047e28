"""Reads the rows of a data file in any supported format."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase
from itertools import chain
from pathlib import Path
from typing import Any

from fullpipe.data.files.arrow import arrow_records
from fullpipe.data.files.json_files import is_row, json_records
from fullpipe.data.files.sources import format_of
from fullpipe.data.files.tables import table_records
from fullpipe.data.rows import TextRow, parse_row
from fullpipe.errors import FullpipeError
from fullpipe.text import decode_chunks, open_bytes

_JSON_START = re.compile(r"""[\s\[]*\{\s*["'][^\n]{0,200}?["']\s*:""")
_MAX_WHITESPACE = 1 << 20


def read_rows(
    path: Path, report: Callable[[int], None] = lambda position: None, parse: Callable[[object, str], Any] = parse_row
) -> Iterator[Any]:
    """Yields the rows that `parse` makes of a file's records. Consume each row before taking the next.

    `report` is called with the number of bytes read so far. Only the default `parse` accepts a plain text file.
    """
    kind = format_of(path) or "text"
    with open_bytes(path) as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        if kind in ("parquet", "arrow"):
            records = arrow_records(file, path, kind, lambda: report(raw.tell()))
        else:
            chunks = _read_chunks(file, path, lambda: report(raw.tell()))
            first = next(chunks, "")
            chunks = chain([first], chunks)
            if kind == "text" and not _is_json(first):
                if parse is not parse_row:
                    raise FullpipeError(f"{path} is plain text, which has no columns; give JSON, CSV or Parquet rows.")
                yield TextRow(str(path), _strip_chunks(chunks), whole_file=True)
                return
            records = (table_records if kind in ("csv", "tsv") else json_records)(chunks, path)
        yield from filter(None, (parse(record, where) for where, record in records))


def _is_json(start: str) -> bool:
    """Returns whether a text file that begins so holds JSON rows, even broken ones, and not one object and prose."""
    if not _JSON_START.match(start):
        return False
    try:
        start = start.lstrip()
        first, end = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):
        return True
    return is_row(first) or start[end:].lstrip(", \t\n\x1a")[:1] in ("", "{") or isinstance(first, list)


def _read_chunks(file: BufferedIOBase, path: Path, report: Callable[[], None]) -> Iterator[str]:
    line = 1
    try:
        for chunk in decode_chunks(file, path):
            report()
            line += chunk.count("\n")
            yield chunk
    except (OSError, zlib.error, EOFError) as error:
        cause = getattr(error, "strerror", None) or f"the gzip data is broken ({error}); get it again"
        raise FullpipeError(f"{path}, line {line} or later: {cause}.") from None


def _strip_chunks(chunks: Iterator[str]) -> Iterator[str]:
    """Yields the text without leading empty lines or trailing whitespace, which editors add and remove unasked."""
    held, started = "", False
    for chunk in chunks:
        text = held + chunk
        body = text.rstrip()
        if started and len(text) - len(body) > _MAX_WHITESPACE:
            body = text
        held = text[len(body) :][-_MAX_WHITESPACE:]
        if body:
            yield body if started else body[body.rfind("\n", 0, len(body) - len(body.lstrip())) + 1 :]
            started = True
