import subprocess
import sys
from pathlib import Path

import pytest

from fullpipe import extras
from fullpipe.data.files.sources import HubDataset, locate_data
from fullpipe.errors import FullpipeError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/books/B.TXT", "data/a.jsonl.gz", "data/README.md", "data/.b.txt", "data/c.png", "a.xlsx"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_a_folder_gives_its_data_files_in_order():
    assert locate_data("data") == [Path("data/a.jsonl.gz"), Path("data/books/B.TXT")]


def test_hub_names():
    assert locate_data("owner/name") == HubDataset("owner/name", None, "train")
    assert locate_data("owner/name-v1.5:en@test") == HubDataset("owner/name-v1.5", "en", "test")
    assert locate_data("hf:data/name") == HubDataset("data/name", None, "train")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/boks", "did you mean data/books"),
        ("dta/a.jsonl", "does not exist"),
        ("./dta/books", "does not exist"),
        ("books", "does not exist"),
        ("", "empty"),
        ("a.xlsx", "save it as"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(FullpipeError, match=message):
        locate_data(source)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda package: None)
    Path("a.parquet").touch()
    locate_data("data")
    for source in ("a.parquet", "owner/name"):
        with pytest.raises(FullpipeError, match=r"pip install '.\[data\]'"):
            locate_data(source)


def test_checking_needs_no_torch():
    code = "import sys, fullpipe.data.files.sources as s; s.locate_data('a/b')"
    code += "; print({'torch', 'datasets'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
