"""Reads text files in any Unicode encoding and with any line ending."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fullpipe.errors import FullpipeError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CHUNK = 1 << 20  # characters
_LINE_END = re.compile(r"\r(?:\r?\n)?")  # \r\r\n is CRLF written through Windows' text mode
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")


def _escape(error: Any) -> tuple[str, int]:
    """Handles a decoding error like surrogateescape, but for any byte, so that the bad byte's line can be counted."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("fullpipe.escape", _escape)


def expand_user(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path's own raises on an unknown user


def read_text(path: Path) -> str:
    """Returns the file's text, without byte-order marks and with \\n ending its lines. An empty file is an error."""
    with open_bytes(path) as file:
        text = "".join(decode_chunks(file, path))
    if not text.strip():
        raise FullpipeError(f"{path} is empty; give a file with text in it.")
    return text


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file for binary reading, and turns an OSError into a FullpipeError."""
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise FullpipeError(f"the file {path} does not exist; give the path of a text file.") from None
    except IsADirectoryError:
        raise FullpipeError(f"{path} is a folder; give the path of one text file.") from None
    except OSError as error:
        raise FullpipeError(f"cannot read {path}: {error.strerror}.") from None


def decode_chunks(file: Any, path: Path) -> Iterator[str]:
    """Yields the text that `read_text` would return, in chunks, from a binary file, and closes the file at its end."""
    import chardet  # here, so that `make test-gpu` runs on a machine that has only torch and transformers

    raw, line = io.BufferedReader(file, 4096), 1
    encoding = chardet.detect(raw.peek(), include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"
    with io.TextIOWrapper(raw, encoding, "fullpipe.escape", newline="") as stream:
        while text := stream.read(_CHUNK):
            while text.endswith("\r") and (more := stream.read(1)):
                text += more
            text = _LINE_END.sub("\n", text.replace("\ufeff", ""))  # files joined with `cat` have marks in the middle
            if bad := _NOT_TEXT.search(text):
                line += text.count("\n", 0, bad.start())
                raise FullpipeError(
                    f"{path}, line {line}: byte {ord(bad[0]) & 0xFF:#04x} is not valid {encoding.upper()} text; "
                    "the file is binary, damaged or in another encoding, so save its text as UTF-8."
                )
            line += text.count("\n")
            yield text
