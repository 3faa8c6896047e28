"""Makes all ranks read a model from the same commit, although its branch may move and their caches may differ."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.sources import pin_revisions, pinned_commits, resolve_quantize
from fullpipe.options import PipelineOptions

Options = TypeVar("Options", bound=PipelineOptions)


def pin_commit_on_all_ranks(options: Options, mesh: Mesh, recorded: Mapping[str, str] | None = None) -> Options:
    """Returns the options with their model pinned to the commit that rank 0 resolves. Collective.

    Rank 0 asks the hub only for repositories whose commit is not `recorded`.
    """
    model, revision, trusted = options.model, options.revision, options.trust_remote_code
    with mesh.sync_errors():
        if mesh.rank == 0:
            model = pin_revisions(model, revision, trusted, recorded)
    revisions, commits = zip(*mesh.all_gather_object((repr(revision), pinned_commits(model))), strict=True)
    if len(set(revisions)) > 1:
        given = " and ".join(dict.fromkeys(revisions))
        raise FullpipeError(f"the ranks were given different revisions, {given}; give each the same.")
    with mesh.sync_errors():
        if mesh.rank > 0:
            model = pin_revisions(model, revision, trusted, commits[0])
        quantize = resolve_quantize(model, options.quantize)
    return replace(options, model=model, revision=None, quantize=quantize)
