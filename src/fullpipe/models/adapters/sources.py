"""Resolves a model as the user names it: an adapter's base model, and the commit of each hub name involved."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError, safe_open

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.digests import weights_differ
from fullpipe.models.loading.files import (
    CONFIG_NAME,
    SAFETENSORS_NAMES,
    ModelFiles,
    PinnedSource,
    is_trusted,
    read_json,
)
from fullpipe.models.loading.source import ADAPTER_CONFIG_NAME, pin_source

ADAPTER_FILE = "adapter_model.safetensors"
_METADATA_KEY = "fullpipe_base"  # in that file's metadata, since peft warns of keys that it does not know in its config


@dataclass(frozen=True)
class Provenance:
    """What an adapter records about the base model that it was trained on. An adapter from peft has only Nones."""

    name: str | None = None  # the hub name or the path, spelled as the user gave it
    digest: str | None = None  # of the base's weights
    quantize: str | None = None  # "nf4" or "none"
    dtype: str | None = None  # in which the base was read before it was quantized

    @classmethod
    def from_fields(cls, stored: Mapping[str, Any]) -> "Provenance":
        """Returns the record in stored fields, ignoring unknown keys and values that are not strings."""
        return cls(**{name: stored[name] for name in asdict(cls()) if isinstance(stored.get(name), str)})

    @classmethod
    def from_adapter(cls, adapter: str) -> "Provenance":
        """Reads the record in an adapter's file. A damaged file gives an empty record, and is refused on loading."""
        errors = FullpipeError, OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError
        with suppress(*errors), safe_open(ModelFiles(adapter).fetch(ADAPTER_FILE) or "", "pt") as file:
            return cls.from_fields(json.loads(file.metadata()[_METADATA_KEY]))
        return cls()

    def to_metadata(self) -> dict[str, str]:
        return {_METADATA_KEY: json.dumps(asdict(self))}


def _find_local_base(adapter: str, config: Mapping[str, Any], advice: str) -> str | None:
    """Returns the local folder that an adapter was trained on, or None if the adapter records no local base.

    A relative path is tried from the working directory, then from each folder above the adapter, and never on the hub.
    Raises FullpipeError if no such folder has the recorded weights. `config` is the adapter's; if the user has named
    another base in it, the record does not apply.
    """
    base = Provenance.from_adapter(adapter)
    if not (base.name and base.digest) or base.name != config.get("base_model_name_or_path") or config.get("revision"):
        return None
    path, adapter_path = Path(base.name).expanduser(), Path(adapter).expanduser()
    parents = *adapter_path.absolute().parents, *adapter_path.resolve().parents
    folders = dict.fromkeys([path, *(parent / path for parent in parents)])
    found = {folder: weights_differ(str(folder), base.digest) for folder in folders if (folder / CONFIG_NAME).is_file()}
    # A folder without weights is enough for planning, and is refused where they are read.
    for verdict in (False, None):
        if candidate := next((folder for folder, differs in found.items() if differs is verdict), None):
            return base.name if candidate == path else str(candidate)
    if found:
        raise FullpipeError(f"{next(iter(found))} has other weights than {adapter} was trained on; {advice}")
    raise FullpipeError(f"{adapter} is an adapter whose base, {base.name!r}, is not found; {advice}")


@dataclass(frozen=True)
class AdapterSource:
    """An adapted model, given as the hub names or folders of its base model and its adapter."""

    base: str
    adapter: str


def absolute_source(source: str | os.PathLike[str]) -> str:
    """Returns a local path as an absolute one, and a hub name unchanged."""
    path = Path(source).expanduser()
    is_local = source and path.exists()
    return PinnedSource(str(path.resolve()), None, is_trusted(source)) if is_local else os.fspath(source)


def resolve_base_model(model: object, advice: str = "", commits: Mapping[str, str] | None = None) -> str | None:
    """Returns the base model of an adapter's folder or hub name, or None if `model` is anything else.

    A base on the hub is pinned to its entry in `commits`, or else to the revision that the adapter names. If the base
    is not found, the FullpipeError ends with `advice`.
    """
    if isinstance(model, PinnedSource) and model.base:
        return model.base
    if (path := find_adapter_config(model)) is None:
        return None
    fields = read_json(path)
    base, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    advice = advice or (
        f"give its place with `fullpipe export {model} --base FOLDER --out NEW` or as base_model_name_or_path in "
        f"{path}, or generate with --model BASE --adapter {model}"
    )
    if local := _find_local_base(cast(str, model), fields, advice):
        return pin_source(local, None, is_trusted(model))
    with suppress(FullpipeError):
        if isinstance(base, str) and base:
            revision = None if ModelFiles(base).folder else (commits or {}).get(base, revision)
            pinned = pin_source(base, revision, is_trusted(model))
            if ModelFiles(pinned).fetch(CONFIG_NAME):
                return pinned
    at = f" at revision {revision}" if revision else ""
    raise FullpipeError(f"{model} is an adapter whose base, {base!r}{at}, is not found; {advice}")


def base_revision(adapter: str, base: str) -> str | None:
    """Returns the revision of `base` that an adapter was trained on, if the adapter names that model on the hub."""
    fields = read_json(path) if (path := ModelFiles(adapter).try_fetch(ADAPTER_CONFIG_NAME)) else {}
    named = fields.get("base_model_name_or_path") == base and not Path(base).expanduser().exists()
    return fields.get("revision") if named else None


def find_adapter_config(model: object) -> Path | None:
    """Returns the path of adapter_config.json if `model` is a folder or hub name that holds only an adapter."""
    if not isinstance(model, str | os.PathLike):
        return None
    if not Path(model).expanduser().is_dir() and "/" not in os.fspath(model):
        return None  # an adapter on the hub has an owner, so a built-in config's name needs no request
    try:
        files = ModelFiles(model)
    except FullpipeError:
        return None
    with suppress(FullpipeError):  # offline, the cache cannot tell that a file is absent
        if files.first_existing(SAFETENSORS_NAMES):
            return None
    return files.try_fetch(ADAPTER_CONFIG_NAME)


def has_tokenizer(adapter: str) -> bool:
    files = ModelFiles(adapter)
    with suppress(FullpipeError):  # offline, the cache cannot tell that a file is absent
        return files.first_existing(["tokenizer_config.json"]) is not None
    return False


def as_adapter_source(model: Any) -> Any:
    """Returns an adapter's folder or hub name as an `AdapterSource`, and any other model unchanged."""
    return AdapterSource(base, os.fspath(model)) if (base := resolve_base_model(model)) else model


def pin_revisions(model: Any, revision: str | None, trusted: bool, commits: Mapping[str, str] | None = None) -> Any:
    """Returns `model` with each hub name in it pinned to a commit: its own, an adapter's, and that adapter's base's.

    `commits` holds those that another rank, or the run being resumed, has already chosen. They override `revision`.
    """
    commits = commits or {}
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise FullpipeError(f"revision={revision!r} names no branch, tag or commit; use one such as 'main'.")
    if not isinstance(trusted, bool):
        raise FullpipeError(f"trust_remote_code={trusted!r} is neither True nor False; pass one of them.")
    if isinstance(model, AdapterSource):
        adapter = pin_source(model.adapter, commits.get(model.adapter), trusted)
        revision = commits.get(model.base) or revision or base_revision(adapter, model.base)
        return AdapterSource(pin_revisions(model.base, revision, trusted, commits), adapter)
    if not isinstance(model, str | os.PathLike):
        if revision is not None:
            raise FullpipeError(
                f"revision={revision!r} is for a model on the hub, but a {type(model).__name__} was passed; "
                "pass the hub name, or leave the revision out."
            )
        return model
    if isinstance(model, PinnedSource):
        return model
    source = pin_source(model, commits.get(os.fspath(model), revision), trusted)
    source.base = resolve_base_model(source, commits=commits)
    return source


def pinned_commits(model: object) -> dict[str, str]:
    """Returns the commit of each hub name in a result of `pin_revisions`."""
    parts = (model.base, model.adapter) if isinstance(model, AdapterSource) else (model, getattr(model, "base", None))
    return {str(part): part.commit for part in parts if isinstance(part, PinnedSource) and part.commit}


def resolve_quantize(model: object, requested: str | None) -> str | None:
    """Returns the `quantize` option for a pinned model. By default an adapter's base is quantized as in training."""
    is_adapter = isinstance(model, PinnedSource) and model.base
    adapter: Any = model.adapter if isinstance(model, AdapterSource) else model if is_adapter else None
    return "nf4" if requested is None and adapter and Provenance.from_adapter(adapter).quantize == "nf4" else requested
