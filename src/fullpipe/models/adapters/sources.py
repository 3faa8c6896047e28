"""What an adapter records of the base that it was trained on, and how that base is found again."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError, safe_open

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.digests import weights_differ
from fullpipe.models.loading.files import (
    CONFIG_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    ModelFiles,
    NameOrFolder,
    PinnedSource,
    is_trusted,
    read_json,
)
from fullpipe.models.loading.source import ADAPTER_CONFIG_NAME, pin_source

ADAPTER_FILE = "adapter_model.safetensors"
_METADATA_KEY = "fullpipe_base"  # in that file's metadata, since peft warns of keys that it does not know in its config


@dataclass(frozen=True)
class Provenance:
    """An adapter's base. What an adapter does not record is None, as all is in one that peft wrote."""

    name: str | None = None  # the hub name or the path, spelled as the user gave it
    digest: str | None = None  # of its weights
    quantize: str | None = None  # "nf4" or "none"
    dtype: str | None = None  # in which it was read before it was quantised

    @classmethod
    def from_fields(cls, stored: Mapping[str, Any]) -> "Provenance":
        return cls(**{one.name: stored[one.name] for one in fields(cls) if isinstance(stored.get(one.name), str)})

    @classmethod
    def from_adapter(cls, adapter: NameOrFolder) -> "Provenance":
        """A damaged file records nothing here, and is refused where its tensors are read."""
        faults = FullpipeError, OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError
        with suppress(*faults), safe_open(ModelFiles(adapter).fetch(ADAPTER_FILE) or "", "pt") as file:
            return cls.from_fields(json.loads(file.metadata()[_METADATA_KEY]))
        return cls()

    def to_metadata(self) -> dict[str, str]:
        return {_METADATA_KEY: json.dumps(asdict(self))}


def find_local_base(adapter: NameOrFolder, config: Mapping[str, Any], advice: str) -> str | None:
    """The folder that an adapter was trained on, with the same weights. None if it records no local base.

    A relative path is tried from the working directory, then from each folder above the adapter, and never on the hub.
    `config` is the adapter's. If the user has put another base there, the record does not apply to that one.
    """
    base = Provenance.from_adapter(adapter)
    if not (base.name and base.digest) or base.name != config.get("base_model_name_or_path") or config.get("revision"):
        return None
    path, own = Path(base.name).expanduser(), Path(adapter).expanduser()
    places = dict.fromkeys([path, *(above / path for above in (*own.absolute().parents, *own.resolve().parents))])
    found = {place: weights_differ(str(place), base.digest) for place in places if (place / CONFIG_NAME).is_file()}
    # A folder without weights is enough for planning, and is refused where they are read.
    for wanted in (False, None):
        if place := next((place for place, differs in found.items() if differs is wanted), None):
            return base.name if place == path else str(place)
    if found:
        raise FullpipeError(f"{next(iter(found))} has other weights than {adapter} was trained on; {advice}")
    raise FullpipeError(f"{adapter} is an adapter whose base, {base.name!r}, is not found; {advice}")


@dataclass(frozen=True)
class AdapterSource:
    """A model, as the hub names or folders of its base and its adapter."""

    base: str
    adapter: str


def absolute_source(source: str | os.PathLike[str]) -> str:
    """A hub name as it is, and a folder as a path that holds in any working directory."""
    path = Path(source).expanduser()
    return (
        PinnedSource(str(path.resolve()), None, is_trusted(source)) if source and path.exists() else os.fspath(source)
    )


def resolve_base_model(
    model: object, advice: str | None = None, commits: Mapping[str, str] | None = None
) -> str | None:
    """The base that `model` names, if it is a folder or a hub name that holds only an adapter.

    One on the hub is pinned to its entry in `commits`, or else to the revision that the adapter names.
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
    if local := find_local_base(cast(str, model), fields, advice):
        return pin_source(local, None, is_trusted(model))
    with suppress(FullpipeError):
        if isinstance(base, str) and base:
            revision = None if ModelFiles(base).folder else (commits or {}).get(base, revision)
            if ModelFiles(found := pin_source(base, revision, is_trusted(model))).fetch("config.json"):
                return found
    at = f" at revision {revision}" if revision else ""
    raise FullpipeError(f"{model} is an adapter whose base, {base!r}{at}, is not found; {advice}")


def base_revision(adapter: str, base: str) -> str | None:
    """The revision of `base` that an adapter was trained on, if it names that model on the hub."""
    fields = read_json(path) if (path := ModelFiles(adapter).try_fetch(ADAPTER_CONFIG_NAME)) else {}
    named = fields.get("base_model_name_or_path") == base and not Path(base).expanduser().exists()
    return fields.get("revision") if named else None


def find_adapter_config(model: object) -> Path | None:
    """The adapter's config, if `model` is a folder or a hub name that holds only an adapter."""
    if not isinstance(model, str | os.PathLike):
        return None
    if not Path(model).expanduser().is_dir() and "/" not in os.fspath(model):
        return None  # an adapter on the hub has an owner, so a shipped shape asks no server
    try:
        files = ModelFiles(model)
    except FullpipeError:
        return None
    with suppress(FullpipeError):  # offline, the cache cannot tell that a file is absent
        if files.first_existing((WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
            return None
    return files.try_fetch(ADAPTER_CONFIG_NAME)


def has_tokenizer(adapter: str) -> bool:
    files = ModelFiles(adapter)
    with suppress(FullpipeError):  # offline, the cache cannot tell that a file is absent
        return files.first_existing(["tokenizer_config.json"]) is not None
    return False


def as_adapter_source(model: Any) -> Any:
    """An adapter's folder or hub name as `AdapterSource`, and any other model as it is."""
    return AdapterSource(base, os.fspath(model)) if (base := resolve_base_model(model)) else model


def pin_revisions(model: Any, revision: str | None, trusted: bool, commits: Mapping[str, str] | None = None) -> Any:
    """`commits` are those that another rank, or the run so far, has settled on. They come before any revision."""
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
    """The commit of each hub name in what `pin` gave."""
    parts = (model.base, model.adapter) if isinstance(model, AdapterSource) else (model, getattr(model, "base", None))
    return {str(part): part.commit for part in parts if isinstance(part, PinnedSource) and part.commit}


def resolve_quantize(model: object, asked: str | None) -> str | None:
    """The `quantize` option for what `pin` gave. By default an adapter's base is held as it was in training."""
    is_adapter = isinstance(model, PinnedSource) and model.base
    adapter: Any = model.adapter if isinstance(model, AdapterSource) else model if is_adapter else None
    if asked is None and adapter and Provenance.from_adapter(adapter).quantize == "nf4":
        return "nf4"
    return asked
