"""A checkpoint's files: validating, finding, committing and pruning them. This module needs no torch.

A checkpoint is a folder with one safetensors file for each rank, the metadata, and a manifest that lists their sizes
and checksums. The manifest is written last and removed first, so a folder without one is not a valid checkpoint.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from fullpipe.errors import FullpipeError

FORMAT = 2
MANIFEST = "fullpipe-manifest.json"

# The checksums guard against damage, not forgery. Format 1 has SHA-256, which takes longer than reading the file.
_CHECKSUM = "xxh3_128"
_HASHES: dict[str, Callable[[], Any]] = {_CHECKSUM: xxhash.xxh3_128, "sha256": hashlib.sha256}
_STEP_FOLDER = re.compile(r"step-(\d+)")
_CHECKPOINT_FILE = re.compile(r"fullpipe-(\d+(\.b)?\.safetensors|metadata(\.b)?\.json|manifest\.part)")


class InvalidCheckpointError(FullpipeError):
    """The error for a checkpoint that is incomplete or corrupt."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is not a whole checkpoint: {reason}; use an earlier one.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.reason)


def step_path(folder: Path, step: int) -> Path:
    return Path(folder) / f"step-{step:08d}"


def find_newest_valid(folder: Path, without: Path | None = None) -> tuple[Path | None, list[str]]:
    """Returns the newest valid checkpoint other than `without`, and a warning for each newer one that was skipped."""
    skipped: list[str] = []
    for path in _newest_first(Path(folder)):
        if path == without:
            continue
        if (reason := invalid_reason(path)) is None:
            return path, skipped
        skipped.append(f"{path} was passed over: {reason}")
    return None, skipped


def locate(path: Path) -> tuple[Path, list[str]]:
    """Returns `path`, unverified, if it is a checkpoint, or else a run's newest valid one; and any warnings."""
    advice = "pass a checkpoint, a run's folder or its checkpoints folder"
    if not path.is_dir():
        raise FullpipeError(f"{path} {'is a file' if path.exists() else 'does not exist'}; {advice}.")
    if (path / MANIFEST).exists() or _checkpoint_files(path):
        return path, []
    newest, skipped = find_newest_valid(path / "checkpoints" if (path / "checkpoints").is_dir() else path)
    if newest is None:
        raise FullpipeError(f"{path} holds no whole checkpoint{f' ({skipped[0]})' if skipped else ''}; {advice}.")
    return newest, skipped


def read_extra(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the `extra` that was saved with a checkpoint, or with a run's newest valid one."""
    extra: dict[str, Any] = read_metadata(locate(Path(path).expanduser())[0])["extra"]
    return extra


def read_metadata(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's metadata, after verifying that file alone against the manifest."""
    manifest = read_manifest(path)
    _verify_file(path, manifest["metadata"], manifest)
    try:
        metadata: dict[str, Any] = json.loads((path / manifest["metadata"]).read_bytes())
        referenced = {chunk["file"] for tensor in metadata["tensors"].values() for chunk in tensor["chunks"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidCheckpointError(path, f"{manifest['metadata']} cannot be read") from error
    if not referenced <= manifest["files"].keys():
        raise InvalidCheckpointError(path, f"{manifest['metadata']} names files that the manifest does not list")
    return metadata


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise FullpipeError(
                f"{path} has checkpoint format {manifest['format']}, but this fullpipe reads up to format {FORMAT}; "
                "upgrade fullpipe."
            )
        files = manifest["files"]
        has_checksums = all("size" in entry and entry.keys() & _HASHES.keys() for entry in files.values())
        if has_checksums and all(map(_CHECKPOINT_FILE.fullmatch, files)) and manifest["metadata"] in files:
            return manifest
    except FullpipeError:
        raise
    except FileNotFoundError:
        raise InvalidCheckpointError(path, "it has no manifest, so its save never finished") from None
    except OSError as error:
        raise InvalidCheckpointError(path, f"its manifest cannot be read ({error.strerror})") from error
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InvalidCheckpointError(path, "its manifest is damaged")


def verify(path: Path, rank: int = 0, world_size: int = 1) -> None:
    """Raises InvalidCheckpointError if a file's size or checksum is wrong. Ranks may divide the files among them."""
    manifest = read_manifest(path)
    for name in sorted(manifest["files"])[rank::world_size]:
        _verify_file(path, name, manifest)


def invalid_reason(path: Path) -> str | None:
    """Returns why a checkpoint is invalid, or None if it is valid. A newer format raises FullpipeError."""
    try:
        verify(path)
    except InvalidCheckpointError as error:
        return error.reason
    return None


def prune(folder: Path, keep: int, spared: Path | None = None) -> None:
    """Removes old checkpoints but `spared` and `keep` valid ones. Those newer than all valid ones may be mid-save."""
    if keep < 1:
        raise FullpipeError(f"keep={keep} would leave no checkpoint; keep 1 or more.")
    kept = 0
    for path in _newest_first(Path(folder)):
        if path.is_symlink() or _is_newer_format(path):
            continue
        if kept < keep and invalid_reason(path) is None:
            kept += 1
        elif kept and path != spared:
            try:
                (path / MANIFEST).unlink(missing_ok=True)
                _fsync_folder(path)
                remove_unlisted_files(path)
            except OSError as error:
                raise FullpipeError(f"cannot remove {path} ({error.strerror}); check its permissions.") from error
            with suppress(OSError):  # someone else's files are in it
                path.rmdir()


def prepare_for_save(path: Path, overwrite: bool) -> str:
    """Creates and cleans the folder, and returns a file name suffix that differs from that of a checkpoint in it."""
    if path.exists() and not path.is_dir():
        raise FullpipeError(f"{path} is a file; save the checkpoint to a folder.")
    if _is_newer_format(path):
        raise FullpipeError(f"{path} holds a checkpoint of a newer format; use another folder or upgrade fullpipe.")
    if not overwrite and invalid_reason(path) is None:
        raise FullpipeError(f"{path} already holds a checkpoint; use another folder or pass overwrite=True.")
    path.mkdir(parents=True, exist_ok=True)
    remove_unlisted_files(path)
    listed = _manifest_files(path)
    if not listed:
        (path / MANIFEST).unlink(missing_ok=True)
    return ".b" if "fullpipe-metadata.json" in listed else ""


def write_file(file: Path, blocks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Writes and fsyncs a file, and returns its size and checksum as an entry for the manifest."""
    digest = _HASHES[_CHECKSUM]()
    with file.open("wb") as stream:
        for block in blocks:
            stream.write(block)
            digest.update(block)
        stream.flush()
        os.fsync(stream.fileno())
        return {"size": stream.tell(), _CHECKSUM: digest.hexdigest()}


def commit(path: Path, suffix: str, metadata: dict[str, Any], files: dict[str, Any]) -> None:
    """Writes the metadata and the manifest. One atomic rename makes the new files replace any old checkpoint."""
    if missing := [name for name in files if not (path / name).is_file()]:
        raise FullpipeError(f"rank 0 does not see {path / missing[0]}; save to a folder that all ranks share.")
    name, draft = f"fullpipe-metadata{suffix}.json", path / "fullpipe-manifest.part"
    files = files | {name: write_file(path / name, [json.dumps(metadata, separators=(",", ":")).encode()])}
    write_file(draft, [json.dumps({"format": FORMAT, "metadata": name, "files": files}, indent=1).encode()])
    _fsync_folder(path)
    draft.replace(path / MANIFEST)
    _fsync_folder(path)
    _fsync_folder(path.parent)


def remove_unlisted_files(path: Path) -> None:
    """Removes the checkpoint files in the folder that its manifest does not list. Other files stay."""
    listed = _manifest_files(path)
    for file in _checkpoint_files(path):
        if file.name not in listed:
            file.unlink(missing_ok=True)


def _manifest_files(path: Path) -> set[str]:
    try:
        return set(read_manifest(path)["files"])
    except InvalidCheckpointError:
        return set()


def _is_newer_format(path: Path) -> bool:
    try:
        _manifest_files(path)
    except FullpipeError:
        return True
    return False


def _verify_file(path: Path, name: str, manifest: dict[str, Any]) -> None:
    entry = manifest["files"][name]
    kind = next(kind for kind in _HASHES if kind in entry)
    try:
        if (size := (path / name).stat().st_size) != entry["size"]:
            raise InvalidCheckpointError(path, f"{name} has {size} bytes instead of {entry['size']}")
        with (path / name).open("rb") as stream:
            digest = hashlib.file_digest(stream, _HASHES[kind])
    except OSError as error:
        raise InvalidCheckpointError(path, f"{name} cannot be read ({error.strerror})") from error
    if digest.hexdigest() != entry[kind]:
        raise InvalidCheckpointError(path, f"{name} does not match its checksum")


def _newest_first(folder: Path) -> list[Path]:
    try:
        paths = list(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise FullpipeError(f"cannot read {folder} ({error.strerror}); check its permissions.") from error
    steps = [(int(match[1]), path) for path in paths if (match := _STEP_FOLDER.fullmatch(path.name)) and path.is_dir()]
    return [path for _, path in sorted(steps, reverse=True)]


def _checkpoint_files(path: Path) -> list[Path]:
    return [file for file in path.iterdir() if _CHECKPOINT_FILE.fullmatch(file.name)]


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot sync a folder
        os.fsync(descriptor)
    os.close(descriptor)
