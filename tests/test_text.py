import gzip
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.text import decode_chunks, read_text

TEXT = "“Café” au lait, 5 €\n\n    and a second line 🙂\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(mark, encoding) for mark in ("", "\ufeff") for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
    + [("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")],
)
def test_every_way_of_saving_reads_the_same(tmp_path, mark, encoding, newline):
    path = tmp_path / "book.txt"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "line 1: byte 0x89 .* binary"),
        (gzip.compress(b"text", mtime=0), "line 1: .* binary"),
        ("one\r\ncafé au lait".encode("cp1252"), "line 2: byte 0xe9 is not valid UTF-8"),
        (b"a\0 stray NUL in UTF-8", "line 1: byte 0x00"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* UTF-16"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    path = tmp_path / "book.txt"
    path.write_bytes(content)
    with pytest.raises(FullpipeError, match=f"book.txt.*{message}"):
        read_text(path)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(FullpipeError, match="is a folder"):
        read_text(tmp_path)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), st.sampled_from([1, 999]))
def test_utf_8_is_never_taken_for_another_encoding(text, repeats):
    assert "".join(decode_chunks(BytesIO(text.encode() * repeats), Path("a"))) == text * repeats


def test_joined_files_lose_their_marks(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.encode("utf-8-sig") * 2)
    assert read_text(tmp_path / "a.txt") == TEXT * 2
