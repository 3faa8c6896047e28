"""Cache folders that the first process to need them builds, and that are verified whenever they are opened."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from fullpipe.errors import FullpipeError
from fullpipe.settings import cache_home

_VERSION = "v4"  # raise it whenever the same input would give other files
_MANIFEST = "manifest.json"
_HEAD_START_SECONDS = 3.0


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_or_build(root: Path | None, key: object, build: Callable[[Path], Any]) -> tuple[Path, dict[str, Any]]:
    """Returns the cache folder for `key` and its manifest, after calling `build(folder)` if it is missing or damaged.

    The manifest has the "facts" that `build` returned, and the digests of the folder's "files".
    """
    root = root or cache_home() / "data"
    folder = root / _VERSION / _json_sha256(key)[:32]
    try:
        if manifest := _read_verified_manifest(folder):
            return folder, manifest
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock")
        # The node's first rank gets a moment to take the lock, since only that rank can show progress.
        deadline = time.monotonic() + _HEAD_START_SECONDS * (os.environ.get("LOCAL_RANK", "0") != "0")
        while time.monotonic() < deadline and not (lock.exists() or folder.exists()):
            time.sleep(0.005)
        with FileLock(lock):
            return folder, _read_verified_manifest(folder) or _build(folder, build)
    except OSError as error:
        raise FullpipeError(
            f"cannot write the data cache in {root}: {error.strerror}; make room, or set XDG_CACHE_HOME elsewhere."
        ) from None


def _json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _read_verified_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest: dict[str, Any] = json.loads((folder / _MANIFEST).read_bytes())
        intact = manifest["seal"] == _json_sha256([manifest["facts"], manifest["files"]])
        intact = intact and all(file_sha256(folder / name) == digest for name, digest in manifest["files"].items())
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return manifest if intact else None


def _build(folder: Path, build: Callable[[Path], Any]) -> dict[str, Any]:
    """Builds the folder under a temporary name, renames it into place, and returns its manifest."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir()
    try:
        facts = build(partial)
        files = {path.name: file_sha256(path) for path in partial.iterdir()}
        manifest = {"facts": facts, "files": files, "seal": _json_sha256([facts, files])}
        (partial / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest
