"""Checking and writing the output files that a command's flags name."""

import os
from collections.abc import Mapping
from pathlib import Path

from fullpipe.errors import FullpipeError


def check_outputs(paths: Mapping[str, Path], force: bool) -> None:
    """Raises FullpipeError, before any work is done, if a path cannot be written. `paths` is keyed by flag."""
    claimed: dict[str, str] = {}
    for flag, path in paths.items():
        try:
            problem = _why_unwritable(path, force)
        except OSError as error:
            problem = f"cannot be written: {error.strerror}"
        other_flag = flag if problem else claimed.setdefault(os.path.realpath(path), flag)
        if other_flag != flag:
            problem = f"is also the file for {other_flag}; give each its own"
        if problem:
            raise FullpipeError(f"{flag} {path} {problem}.")


def write_output(path: Path, text: str, force: bool) -> None:
    try:
        with path.open("w" if force else "x", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
    except OSError as error:
        raise FullpipeError(f"cannot write {path}: {error.strerror}.") from None


def _why_unwritable(path: Path, force: bool) -> str | None:
    if path.is_dir():
        return "is a folder; give the name of a file"
    if not path.parent.is_dir():
        return f"cannot be written, because there is no folder {path.parent}; create it first"
    if os.path.lexists(path) and not force:
        return "already exists; choose another name, or add --force to replace it"
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        return "cannot be written: permission denied; choose another place"
    return None
