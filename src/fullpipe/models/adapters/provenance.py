"""What an adapter records of the base that it was trained on, and how that base is found again."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.digests import weights_differ
from fullpipe.models.loading.files import CONFIG, ModelFiles, NameOrFolder

ADAPTER_FILE = "adapter_model.safetensors"
_KEY = "fullpipe_base"  # in that file's metadata, since peft warns of keys that it does not know in its config


@dataclass(frozen=True)
class Provenance:
    """An adapter's base. What an adapter does not record is None, as all is in one that peft wrote."""

    name: str | None = None  # the hub name or the path, spelled as the user gave it
    digest: str | None = None  # of its weights
    quantize: str | None = None  # "nf4" or "none"
    dtype: str | None = None  # in which it was read before it was quantised

    @classmethod
    def of_fields(cls, stored: Mapping[str, Any]) -> "Provenance":
        return cls(**{one.name: stored[one.name] for one in fields(cls) if isinstance(stored.get(one.name), str)})

    @classmethod
    def of_adapter(cls, adapter: NameOrFolder) -> "Provenance":
        """A damaged file records nothing here, and is refused where its tensors are read."""
        faults = FullpipeError, OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError
        with suppress(*faults), safe_open(ModelFiles(adapter).fetch(ADAPTER_FILE) or "", "pt") as file:
            return cls.of_fields(json.loads(file.metadata()[_KEY]))
        return cls()

    def to_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}


def find_local_base(adapter: NameOrFolder, config: Mapping[str, Any], advice: str) -> str | None:
    """The folder that an adapter was trained on, with the same weights. None if it records no local base.

    A relative path is tried from the working directory, then from each folder above the adapter, and never on the hub.
    `config` is the adapter's. If the user has put another base there, the record does not apply to that one.
    """
    base = Provenance.of_adapter(adapter)
    if not (base.name and base.digest) or base.name != config.get("base_model_name_or_path") or config.get("revision"):
        return None
    path, own = Path(base.name).expanduser(), Path(adapter).expanduser()
    places = dict.fromkeys([path, *(above / path for above in (*own.absolute().parents, *own.resolve().parents))])
    found = {place: weights_differ(str(place), base.digest) for place in places if (place / CONFIG).is_file()}
    # A folder without weights is enough for planning, and is refused where they are read.
    for wanted in (False, None):
        if place := next((place for place, differs in found.items() if differs is wanted), None):
            return base.name if place == path else str(place)
    if found:
        raise FullpipeError(f"{next(iter(found))} has other weights than {adapter} was trained on; {advice}")
    raise FullpipeError(f"{adapter} is an adapter whose base, {base.name!r}, is not found; {advice}")
