"""A model as the user names it, with the commit of each hub name in it settled: its own, an adapter's, its base's."""

import os
from collections.abc import Mapping
from typing import Any

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.provenance import Provenance
from fullpipe.models.adapters.saved import Adapted, base_revision, named_base
from fullpipe.models.loading.files import Pinned
from fullpipe.models.loading.source import pin_source


def pin(model: Any, revision: str | None, trusted: bool, commits: Mapping[str, str] | None = None) -> Any:
    """`commits` are those that another rank, or the run so far, has settled on. They come before any revision."""
    commits = commits or {}
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise FullpipeError(f"revision={revision!r} names no branch, tag or commit; use one such as 'main'.")
    if not isinstance(trusted, bool):
        raise FullpipeError(f"trust_remote_code={trusted!r} is neither True nor False; pass one of them.")
    if isinstance(model, Adapted):
        adapter = pin_source(model.adapter, commits.get(model.adapter), trusted)
        revision = commits.get(model.base) or revision or base_revision(adapter, model.base)
        return Adapted(pin(model.base, revision, trusted, commits), adapter)
    if not isinstance(model, str | os.PathLike):
        if revision is not None:
            raise FullpipeError(
                f"revision={revision!r} is for a model on the hub, but a {type(model).__name__} was passed; "
                "pass the hub name, or leave the revision out."
            )
        return model
    if isinstance(model, Pinned):
        return model
    source = pin_source(model, commits.get(os.fspath(model), revision), trusted)
    source.base = named_base(source, commits=commits)
    return source


def commits_in(model: object) -> dict[str, str]:
    """The commit of each hub name in what `pin` gave."""
    parts = (model.base, model.adapter) if isinstance(model, Adapted) else (model, getattr(model, "base", None))
    return {str(part): part.commit for part in parts if isinstance(part, Pinned) and part.commit}


def quantize_for(model: object, asked: str | None) -> str | None:
    """The `quantize` option for what `pin` gave. By default an adapter's base is held as it was in training."""
    is_adapter = isinstance(model, Pinned) and model.base
    adapter: Any = model.adapter if isinstance(model, Adapted) else model if is_adapter else None
    if asked is None and adapter and Provenance.of_adapter(adapter).quantize == "nf4":
        return "nf4"
    return asked
