"""Checkpoints as files: which are whole, which is the newest, and which may go. Needs no torch.

A checkpoint is a folder with one safetensors file for each rank, the metadata, and a manifest that lists their sizes
and checksums. The manifest comes last and goes first, so a folder without one does not count.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fullpipe.errors import FullpipeError

FORMAT = 1
MANIFEST = "fullpipe-manifest.json"

_STEP = re.compile(r"step-(\d+)")
_OURS = re.compile(r"fullpipe-(\d+(\.b)?\.safetensors|metadata(\.b)?\.json|manifest\.part)")


class InvalidCheckpointError(FullpipeError):
    """A checkpoint is incomplete or damaged."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is not a whole checkpoint: {reason}; use an earlier one.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.reason)


def step_path(folder: Path, step: int) -> Path:
    return Path(folder) / f"step-{step:08d}"


def find_newest_valid(folder: Path, without: Path | None = None) -> tuple[Path | None, list[str]]:
    """The newest checkpoint that verifies, and a line for each newer one that was passed over."""
    passed: list[str] = []
    for path in _newest_first(Path(folder)):
        if path == without:
            continue
        if (reason := invalid_reason(path)) is None:
            return path, passed
        passed.append(f"{path} was passed over: {reason}")
    return None, passed


def locate(path: Path) -> tuple[Path, list[str]]:
    """`path` if it is meant as a checkpoint, still unverified, or else the newest whole one of a run's folder."""
    advice = "pass a checkpoint, a run's folder or its checkpoints folder"
    if not path.is_dir():
        raise FullpipeError(f"{path} {'is a file' if path.exists() else 'does not exist'}; {advice}.")
    if (path / MANIFEST).exists() or _own_files(path):
        return path, []
    newest, passed = find_newest_valid(path / "checkpoints" if (path / "checkpoints").is_dir() else path)
    if newest is None:
        raise FullpipeError(f"{path} holds no whole checkpoint{f' ({passed[0]})' if passed else ''}; {advice}.")
    return newest, passed


def read_extra(path: str | os.PathLike[str]) -> dict[str, Any]:
    extra: dict[str, Any] = read_metadata(locate(Path(path).expanduser())[0])["extra"]
    return extra


def read_metadata(path: Path) -> dict[str, Any]:
    manifest = read_manifest(path)
    _verify_file(path, manifest["metadata"], manifest)
    try:
        metadata: dict[str, Any] = json.loads((path / manifest["metadata"]).read_bytes())
        named = {chunk["file"] for tensor in metadata["tensors"].values() for chunk in tensor["chunks"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidCheckpointError(path, f"{manifest['metadata']} cannot be read") from error
    if not named <= manifest["files"].keys():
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
        sound = all(_OURS.fullmatch(name) and {"size", "sha256"} <= entry.keys() for name, entry in files.items())
        if sound and manifest["metadata"] in files:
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


def verify(path: Path, part: int = 0, parts: int = 1) -> None:
    """Check every file against the manifest, or one of `parts` shares of the files."""
    manifest = read_manifest(path)
    for name in sorted(manifest["files"])[part::parts]:
        _verify_file(path, name, manifest)


def invalid_reason(path: Path) -> str | None:
    """Why a checkpoint does not count, if it does not. A newer format is an error."""
    try:
        verify(path)
    except InvalidCheckpointError as error:
        return error.reason
    return None


def prune(folder: Path, keep: int, spared: Path | None = None) -> None:
    """Keep the newest `keep` whole checkpoints, and `spared`. What is newer than them all may be a save under way."""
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
                _remove(path)
            except OSError as error:
                raise FullpipeError(f"cannot remove {path} ({error.strerror}); check its permissions.") from error


def prepare_for_save(path: Path, overwrite: bool) -> str:
    """Make `path` ready for a save. Returns a mark for the new files' names that the old checkpoint's do not have."""
    if path.exists() and not path.is_dir():
        raise FullpipeError(f"{path} is a file; save the checkpoint to a folder.")
    if _is_newer_format(path):
        raise FullpipeError(f"{path} holds a checkpoint of a newer format; use another folder or upgrade fullpipe.")
    if not overwrite and invalid_reason(path) is None:
        raise FullpipeError(f"{path} already holds a checkpoint; use another folder or pass overwrite=True.")
    path.mkdir(parents=True, exist_ok=True)
    remove_unlisted_files(path)
    listed = _listed(path)
    if not listed:
        (path / MANIFEST).unlink(missing_ok=True)
    return ".b" if "fullpipe-metadata.json" in listed else ""


def write_file(file: Path, blocks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Write through to the disk. Returns the file's entry in the manifest."""
    digest = hashlib.sha256()
    with file.open("wb") as stream:
        for block in blocks:
            stream.write(block)
            digest.update(block)
        stream.flush()
        os.fsync(stream.fileno())
        return {"size": stream.tell(), "sha256": digest.hexdigest()}


def commit(path: Path, mark: str, metadata: dict[str, Any], files: dict[str, Any]) -> None:
    """Make the ranks' files count. One rename puts them in the place of a checkpoint that was there."""
    if unseen := [name for name in files if not (path / name).is_file()]:
        raise FullpipeError(f"rank 0 does not see {path / unseen[0]}; save to a folder that all ranks share.")
    name, draft = f"fullpipe-metadata{mark}.json", path / "fullpipe-manifest.part"
    files = files | {name: write_file(path / name, [json.dumps(metadata, separators=(",", ":")).encode()])}
    write_file(draft, [json.dumps({"format": FORMAT, "metadata": name, "files": files}, indent=1).encode()])
    _sync(path)
    draft.replace(path / MANIFEST)
    _sync(path)
    _sync(path.parent)


def remove_unlisted_files(path: Path) -> None:
    """Remove those of our files that the manifest does not list."""
    listed = _listed(path)
    for file in _own_files(path):
        if file.name not in listed:
            file.unlink(missing_ok=True)


def _listed(path: Path) -> set[str]:
    try:
        return set(read_manifest(path)["files"])
    except InvalidCheckpointError:
        return set()


def _is_newer_format(path: Path) -> bool:
    try:
        _listed(path)
    except FullpipeError:
        return True
    return False


def _verify_file(path: Path, name: str, manifest: dict[str, Any]) -> None:
    entry = manifest["files"][name]
    try:
        if (size := (path / name).stat().st_size) != entry["size"]:
            raise InvalidCheckpointError(path, f"{name} has {size} bytes instead of {entry['size']}")
        with (path / name).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
    except OSError as error:
        raise InvalidCheckpointError(path, f"{name} cannot be read ({error.strerror})") from error
    if digest.hexdigest() != entry["sha256"]:
        raise InvalidCheckpointError(path, f"{name} does not match its checksum")


def _newest_first(folder: Path) -> list[Path]:
    try:
        paths = list(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise FullpipeError(f"cannot read {folder} ({error.strerror}); check its permissions.") from error
    steps = [(int(match[1]), path) for path in paths if (match := _STEP.fullmatch(path.name)) and path.is_dir()]
    return [path for _, path in sorted(steps, reverse=True)]


def _own_files(path: Path) -> list[Path]:
    return [file for file in path.iterdir() if _OURS.fullmatch(file.name)]


def _remove(path: Path) -> None:
    (path / MANIFEST).unlink(missing_ok=True)
    _sync(path)
    remove_unlisted_files(path)
    with suppress(OSError):  # someone else's files are in it
        path.rmdir()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
