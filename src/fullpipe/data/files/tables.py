"""Streams the records of CSV and TSV files."""

import csv
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from fullpipe.data import rows
from fullpipe.data.fields import normalize_name
from fullpipe.errors import FullpipeError

_DELIMITERS = "\x1f,;\t|"  # the first is in no text, so that a table of one column keeps its commas
_TITLE_LINES = 50


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    spaced: bool  # typed with a space after each delimiter


def table_records(chunks: Iterator[str], path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields (location, record) for each row in the chunks of a table's text, skipping any title above the header."""
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_RECORD_CHARACTERS))
    lines = _split_lines(chunks, path)
    top = list(islice(lines, _TITLE_LINES))
    if len(top) < _TITLE_LINES and not "".join(top).strip():
        return
    above, (names, delimiter, spaced) = _find_header(top, path)
    named = max(index for index, name in enumerate(names, 1) if name)
    # Spaces keep a repeated name apart in a record, so that `parse_row` can refuse it if the column matters.
    keys = [name + " " * names[:index].count(name) for index, name in enumerate(names)]
    fence = ["```"] if any(line.startswith("```") for line in top[:above]) else None  # pasted from Markdown
    reader = csv.reader(chain(top[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = above + 1
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", above + reader.line_num + 1
            repeated = len(names) > 1 and list(map(normalize_name, cells)) == names
            if repeated or cells == fence or not "".join(cells).strip().strip(",;\x1a"):
                continue
            too_few = rows.matching_layouts(names[: len(cells)]) != rows.matching_layouts(names)
            if too_few or "".join(cells[named:]).strip():
                raise FullpipeError(
                    f"{where}: the row has {len(cells)} cell(s) where the header on line {above} names {named}; "
                    f"put quotes around a cell that holds {delimiter!r} or a line break."
                )
            yield where, dict(zip(keys, cells, strict=False))
    except csv.Error as error:
        where = f"{path}, line {line}"
        if "field limit" in str(error):
            raise rows.too_large_error(where) from None
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise FullpipeError(f'{where}: {cause}; put the cell in quotes and write each " in it as "".') from None


def _find_header(top: list[str], path: Path) -> tuple[int, _Header]:
    """Returns the line number and contents of the first line that names the columns of a supported layout."""
    filled = [(number, line.strip("\n")) for number, line in enumerate(top, 1) if line.strip().strip(_DELIMITERS)]
    for (number, line), (_, below) in pairwise([*filled, (0, "")]):
        if (header := _parse_header(line)) and not _is_title(line, header, below):
            return number, header
    number, line = filled[0] if filled else (1, "")
    raise FullpipeError(
        f"{path}, line {number}: no header names the columns {rows.EXPECTED_COLUMNS}; "
        f"the file starts with {line[:100]!r}. Add a header, or rename the columns."
    )


def _is_title(line: str, header: _Header, below: str) -> bool:
    """Returns whether a line that names a column, such as "Text, cleaned", is only a title above the real header."""
    if not (other := _parse_header(below)):
        return False
    prose = not line.islower() and (header.spaced or len(header.names) == 1)
    fits = len(_column_names(below, header.delimiter)) == len(header.names)
    return not fits or (prose and len(other.names) > 1 and not other.spaced)


def _column_names(line: str, delimiter: str) -> list[str]:
    return list(map(normalize_name, next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))))


def _parse_header(line: str) -> _Header | None:
    """Returns the line as a header, by the delimiter that gives the most columns, or None if it names no layout."""
    found = [
        _Header(names, delimiter, 0 < line.count(f"{delimiter} ") == line.count(delimiter))
        for delimiter in _DELIMITERS
        if rows.matching_layouts(names := _column_names(line, delimiter))
    ]
    return max(found, key=lambda header: len(header.names), default=None)


def _split_lines(chunks: Iterator[str], path: Path) -> Iterator[str]:
    rest, number = "", 1
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > rows.MAX_RECORD_CHARACTERS:
            raise rows.too_large_error(f"{path}, line {number}")
    yield rest
