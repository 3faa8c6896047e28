"""Fetches the files of a model from a folder or from the hub."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from fullpipe.errors import FullpipeError, translate_errors
from fullpipe.models.library_output import download_progress

NameOrFolder = str | os.PathLike[str]

CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
WEIGHTS_NAME = "model.safetensors"
WEIGHTS_INDEX_NAME = "model.safetensors.index.json"
SAFETENSORS_NAMES = (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
PICKLED_WEIGHTS_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class PinnedSource(str):
    """A hub name or path that also carries the commit to read and whether the user trusts the model's code."""

    commit: str | None
    trusted: bool
    base: str | None = None  # an adapter's base model, once that is pinned too

    def __new__(cls, name: str, commit: str | None = None, trusted: bool = False) -> "PinnedSource":
        pinned = super().__new__(cls, name)
        pinned.commit, pinned.trusted = commit, trusted
        return pinned


def commit_of(source: object) -> str | None:
    return source.commit if isinstance(source, PinnedSource) else None


def is_trusted(source: object) -> bool:
    """Returns whether the user gave trust_remote_code for `source`."""
    return isinstance(source, PinnedSource) and source.trusted


def read_json(path: Path) -> dict[str, Any]:
    try:
        with translate_errors(f"{path} is not valid JSON", "mend it or download it again.", ValueError):
            content = json.loads(path.read_bytes())
    except OSError as error:
        raise FullpipeError(f"cannot read {path} ({error.strerror}); check the file and its permissions.") from error
    if not isinstance(content, dict):
        raise FullpipeError(f"{path} does not hold a JSON object; mend it or download it again.")
    return content


class ModelFiles:
    """The files of one model, fetched one by one. All that come from the hub are of the same commit."""

    def __init__(self, name_or_folder: NameOrFolder) -> None:
        self.name = os.fspath(name_or_folder)
        path = Path(self.name).expanduser()
        self.folder = path if self.name and path.is_dir() else None
        self.commit = commit_of(self.name)
        if path.is_file():
            raise FullpipeError(f"{self.name} is a file; pass the model's folder, such as {path.parent}.")
        is_path = not isinstance(name_or_folder, str) or path.is_absolute() or self.name.startswith(".")
        if self.folder is None and is_path:
            raise FullpipeError(f"the folder {self.name} does not exist; pass a model's folder or a hub name.")

    def fetch(self, filename: str) -> Path | None:
        """Returns the local path of a file, downloading it if need be, or None if the model has no such file."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        with self._hub_errors(), download_progress(f"downloading {self.name}/{filename}") as kwargs:
            try:
                path = Path(hub.hf_hub_download(self.name, filename, revision=self.commit, **kwargs))
            except errors.RemoteEntryNotFoundError:
                return None
        self.commit = path.parents[filename.count("/")].name
        return path

    def try_fetch(self, filename: str) -> Path | None:
        """Returns `fetch`'s path, or None on any error. Offline, a missing file looks like one never downloaded."""
        with suppress(FullpipeError):
            return self.fetch(filename)
        return None

    def first_existing(self, filenames: Sequence[str]) -> str | None:
        """Returns one of these files that the model has, preferring earlier and cached ones. Downloads nothing."""
        if self.folder is not None:
            return next((name for name in filenames if (self.folder / name).is_file()), None)
        with self._hub_errors():
            cached = {name: hub.try_to_load_from_cache(self.name, name, revision=self.commit) for name in filenames}
            found = next((name for name, path in cached.items() if isinstance(path, str)), None)
            # The cache also remembers files that do not exist: only None means that it does not know.
            unknown = (name for name, path in cached.items() if path is None)
            return found or next((name for name in unknown if self._exists_on_hub(name)), None)

    def remote_keys(self, filename: str) -> list[str] | None:
        """Returns the keys of a safetensors file on the hub, or None if it is local or its header cannot be fetched."""
        if self.folder is None and not hub.try_to_load_from_cache(self.name, filename, revision=self.commit):
            with suppress(FullpipeError), self._hub_errors():
                return list(hub.parse_safetensors_file_metadata(self.name, filename, revision=self.commit).tensors)
        return None

    def list_files(self) -> list[str]:
        """Returns the relative paths of all the model's files, those in subfolders too."""
        if self.folder is not None:
            return _list_folder(self.folder)
        with self._hub_errors():
            return hub.list_repo_files(self.name, revision=self.commit)

    def list_cached_files(self) -> list[str]:
        config = self.fetch(CONFIG_NAME)
        return _list_folder(config.parent) if config else []

    def _exists_on_hub(self, filename: str) -> bool:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.name, filename, revision=self.commit))
        except errors.RemoteEntryNotFoundError:
            return False
        return True

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise FullpipeError(f"{self.name} is gated; ask for access on its page and run `hf auth login`.") from error
        except errors.RevisionNotFoundError as error:
            raise FullpipeError(
                f"{self.name} has no revision {self.commit!r}; use a branch, a tag or a commit from its page."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FullpipeError(
                f"{self.name!r} is neither a folder nor a model on the hub; check the spelling, "
                "or run `hf auth login` if it is private."
            ) from error
        # The hub's client lets through the errors of its HTTP library, which differs between releases.
        except Exception as error:
            at = f" at revision {self.commit}" if self.commit else ""
            raise FullpipeError(
                f"{self.name!r} is not a folder and could not be fetched from the hub{at} ({type(error).__name__}); "
                "check the spelling, the connection and HF_HUB_OFFLINE, or pass a local folder."
            ) from error


def _list_folder(folder: Path) -> list[str]:
    names: list[str] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += (Path(parent, name).relative_to(folder).as_posix() for name in files)
    return names
