"""Merges a training job's TOML file with its flags."""

import shlex
from os.path import lexists
from pathlib import Path
from typing import Any, get_args

from fullpipe.cli.foreign_flags import equivalent_flag
from fullpipe.cli.options import JOB_FLAGS, LISTS, given_flags, parse_partition, parse_recompute
from fullpipe.cli.planned import train_options
from fullpipe.config import SELECTIVE
from fullpipe.declaring import flag
from fullpipe.errors import FullpipeError
from fullpipe.schedule.families.custom import is_custom
from fullpipe.settings import did_you_mean, read_toml_settings
from fullpipe.text import expand_user
from fullpipe.training.options import MUTUALLY_EXCLUSIVE, TrainOptions, migrate_tensorboard_option

VERSION = 1

_KEYS = ("version", *(name for name in JOB_FLAGS if name != "job"))
_COUNTS = ("partition", "recompute_blocks")
_PATH_OR_NAME = ("model", "data", "eval_data", "chat_template")
_WANTED = {
    bool: "true or false, without quotes",
    int: "a whole number, without quotes",
    float: "a number, without quotes",
    str: "text in quotes",
    Path: "a path in quotes",
}


def given_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the job file's keys, overridden by the flags. A flag also displaces its rival: --epochs drops `steps`."""
    given = given_flags(flags)
    from_file = read_job(given.pop("job")) if "job" in given else {}
    for pair in (*MUTUALLY_EXCLUSIVE, ("recompute", "recompute_blocks")):
        if any(given.get(name) for name in pair):
            from_file = {name: value for name, value in from_file.items() if name not in pair}
    return given_flags(from_file | given)


def job_options(given: dict[str, Any], command: str = "") -> TrainOptions:
    """Returns the checked options for what `given_options` gave. `command` is recorded with the run."""
    fields: dict[str, Any] = dict(given, partition=parse_partition(given.get("partition")))
    fields |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    if (blocks := fields.pop("recompute_blocks", None)) is not None:
        fields["recompute"] = parse_recompute(given.get("recompute", False), blocks)
    return train_options(fields.pop("plan", None), **fields, given=frozenset(fields), command=command)


def command_line(flags: dict[str, Any]) -> str:
    words = ["fullpipe", "train"]
    for name, value in given_flags(flags).items():
        for each in value if isinstance(value, list) else [value]:
            words += [flag(name if each else f"no_{name}")] if isinstance(each, bool) else [flag(name), str(each)]
    return shlex.join(words)


def read_job(path: Path) -> dict[str, Any]:
    """Reads a job file, and returns its options as their flags would give them."""
    table = read_toml_settings(path, _KEYS, former=["tensorboard"], hint=_hint)
    _checked_value(path, "tensorboard", table.get("tensorboard", False), bool)
    table = migrate_tensorboard_option(table)
    if str(table.get("recompute")).lower() == SELECTIVE and "recompute_blocks" not in table:
        table["recompute_blocks"] = table.pop("recompute")
    version = _checked_value(path, "version", table.pop("version", VERSION), int)
    if version != VERSION:
        raise FullpipeError(
            f"{path} has version = {version!r}, but this fullpipe reads version = {VERSION}; "
            "correct it, or upgrade fullpipe."
        )
    return {key: _resolve_path(key, _checked_value(path, key, value), path.parent) for key, value in table.items()}


def _hint(key: str) -> str | None:
    """Returns advice for an unknown key that is another tool's name for one of ours."""
    ours = equivalent_flag(key, _KEYS)
    return ours and f"use the key of {ours}"


def _checked_value(path: Path, key: str, value: Any, kind: Any = None) -> Any:
    """Returns a key's value as its flag would give it. Raises FullpipeError if it has the wrong type."""
    kind = kind or JOB_FLAGS[key].kind
    if kind == list[str]:
        return [
            _checked_value(path, key, each, str) for each in (value if isinstance(value, list) and value else [value])
        ]
    if key in _COUNTS and not isinstance(value, str):
        counts = value if isinstance(value, list) else [value]
        if counts and all(type(count) is int or count == SELECTIVE for count in counts):
            return ",".join(map(str, counts))
        wanted = "counts of blocks, such as [18, 12]"
    elif key in ("betas", *LISTS) and isinstance(value, list) and value:
        return ",".join(map(str, value))
    elif choices := get_args(kind):
        if (choice := str(value).strip().lower()) in choices:
            return choice
        wanted = f"one of {', '.join(choices)}{did_you_mean(str(value), choices)}"
    elif kind in (str, Path):
        if isinstance(value, str) and value.strip() and value.isprintable():
            return value
        wanted = f"{_WANTED[kind]}; single quotes keep a backslash as it is"
    elif type(value) is kind or (kind is float and type(value) is int and abs(value) < 2**63):
        return kind(value)
    else:
        wanted = _WANTED[kind]
    raise FullpipeError(f"{path}: {key} = {value!r} is not valid; use {wanted}.")


def _resolve_path(key: str, value: Any, folder: Path) -> Any:
    """Returns a key's value with a relative path taken from the job file's folder. Hub names stay as they are."""
    if key == "model" and (value.startswith("~") or lexists(folder / value)):
        # A saved adapter names its base, and must not show more of the path than the user gave.
        return value if value.startswith("~") else str(folder / value)
    folder = folder.absolute()
    if isinstance(value, list):
        return [_resolve_path(key, each, folder) for each in value]
    if JOB_FLAGS[key].kind is Path:
        return folder / expand_user(value)
    if key == "schedule" and is_custom(value):
        return str(folder / expand_user(value))
    if key in _PATH_OR_NAME and (value.startswith((".", "~")) or lexists(folder / value) or lexists(value)):
        return str(folder / expand_user(value))
    return value
