"""Resolves what `--data` names: files, or a dataset on the hub."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fullpipe.errors import FullpipeError
from fullpipe.extras import require_extra
from fullpipe.text import expand_user

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_GZIP_SUFFIXES = (".gz", ".gzip")
_ARCHIVES = (".zip", ".zst", ".bz2", ".xz", ".tar", ".tgz", ".7z")
_UNSUPPORTED_SUFFIXES = (*_ARCHIVES, ".xls", ".xlsx", ".ods", ".doc", ".docx", ".pdf")
_METADATA_FILES = r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json"
_HUB_NAME = r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?(?:@([\w.-]+))?"


class HubDataset(NamedTuple):
    name: str
    config: str | None
    split: str


def locate_data(source: str) -> list[Path] | HubDataset:
    """Returns the readable files or the hub dataset that `source` names. Reads no data and makes no request."""
    if not source.strip():
        raise FullpipeError("the data's name is empty; give a file, a folder or a hub name such as owner/name.")
    path = expand_user(source)
    try:
        if not path.exists():
            return _parse_hub_name(source, path)
        files = list(filter(format_of, walk_folder(path))) if path.is_dir() else [path]
        if not files:
            raise FullpipeError(f"the folder {path} holds no data; its files must end in {', '.join(_FORMATS)}.")
        for file in files:
            _check_file(file)
    except OSError as error:
        raise FullpipeError(f"cannot read {error.filename or source}: {error.strerror}.") from None
    return files


def format_of(path: Path) -> str | None:
    """Returns a file's data format by its extension, such as "json" for rows.jsonl.gz, or None if it is unknown."""
    return _FORMATS.get(_extension(path))


def _extension(path: Path) -> str:
    extensions = [part.strip() for part in path.name.lower().split(".")[1:]]
    kept = [f".{part}" for part in extensions if f".{part}" not in _GZIP_SUFFIXES]
    # Notepad saves rows.jsonl as rows.jsonl.txt.
    if kept[-1:] == [".txt"] and len(kept) > 1 and kept[-2] in _FORMATS:
        kept.pop()
    return kept[-1] if kept else ""


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise FullpipeError(f"{path} is not a regular file; data is read more than once, so save it to a file.")
    if _extension(path) in _UNSUPPORTED_SUFFIXES:
        raise FullpipeError(
            f"{path} is a {_extension(path)} file, which is not read; "
            "unpack it or save it as text, JSON Lines, JSON, CSV, TSV or Parquet, plain or with gzip."
        )
    if format_of(path) in ("parquet", "arrow"):
        require_extra("data", f"reading {path}", "pyarrow")
    path.open("rb").close()


def walk_folder(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files under a folder in order of name, except hidden ones and metadata such as a README."""
    if folder.resolve() in ancestors:
        return
    for path in sorted(folder.iterdir(), key=lambda path: (path.name.lower(), path.name)):
        if path.name.startswith((".", "~$", "__MACOSX")) or re.fullmatch(_METADATA_FILES, path.name.lower()):
            continue
        yield from walk_folder(path, (*ancestors, folder.resolve())) if path.is_dir() else [path]


def _parse_hub_name(source: str, path: Path) -> HubDataset:
    """Returns the hub dataset for a `source` that is no local path, or raises FullpipeError if it looks like one."""
    match = re.fullmatch(_HUB_NAME, source.removeprefix("hf:"))
    has_suffix = _extension(path) in (*_FORMATS, *_UNSUPPORTED_SUFFIXES) or source.lower().endswith(_GZIP_SUFFIXES)
    local = has_suffix or path.parent.is_dir()
    if match and (source.startswith("hf:") or not local):
        require_extra("data", f"reading {source}, which is no local path, from the hub", "datasets")
        return HubDataset(match[1], match[2], match[3] or "train")
    names = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    near = difflib.get_close_matches(path.name, names, n=1)
    advice = f"did you mean {path.parent / near[0]}? Give" if near else "give"
    hub = f"hf:{source} for the hub's data set" if match else "a hub name such as owner/name[:config][@split]"
    raise FullpipeError(f"the data {source} does not exist; {advice} a file, a folder or {hub}.")
