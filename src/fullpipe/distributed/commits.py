"""All ranks read a model from the same commit, although its branch may move and their caches may differ."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.sources import commits_in, pin, quantize_for
from fullpipe.options import PipelineOptions

Options = TypeVar("Options", bound=PipelineOptions)


def pin_together(options: Options, mesh: Mesh, recorded: Mapping[str, str] | None = None) -> Options:
    """Collective. Rank 0 asks the hub for what is not `recorded`. The options' model then carries its revision."""
    model, revision, trusted = options.model, options.revision, options.trust_remote_code
    with mesh.together():
        if mesh.rank == 0:
            model = pin(model, revision, trusted, recorded)
    revisions, commits = zip(*mesh.gather((repr(revision), commits_in(model))), strict=True)
    if len(set(revisions)) > 1:
        given = " and ".join(dict.fromkeys(revisions))
        raise FullpipeError(f"the ranks were given different revisions, {given}; give each the same.")
    with mesh.together():
        if mesh.rank > 0:
            model = pin(model, revision, trusted, commits[0])
        quantize = quantize_for(model, options.quantize)
    return replace(options, model=model, revision=None, quantize=quantize)
