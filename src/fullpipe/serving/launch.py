"""Launching the ranks that generate or serve. What can be refused without torch is refused before any starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from fullpipe.extras import require_extra
from fullpipe.formatting import pluralize
from fullpipe.launch.launcher import joined_world_size, launch
from fullpipe.launch.preflight import announce, check_layout, check_model_path, first_line
from fullpipe.progress import importing
from fullpipe.serving.http.address import bind_socket, resolve_address
from fullpipe.serving.options import GenerateOptions, ModelOptions, ServeOptions
from fullpipe.serving.prompts import Prompt
from fullpipe.unsupported import check_features


def run_generate(model: ModelOptions, options: GenerateOptions, prompts: list[Prompt]) -> None:
    _check_model(model)
    announce(first_line(f"answering {pluralize(len(prompts), 'prompt')} with {_describe(model)}"))
    launch(partial(_generate_on_rank, model, options, prompts), model.ranks)


def run_serve(model: ModelOptions, options: ServeOptions) -> None:
    require_extra("serve", "serving", "fastapi", "uvicorn", "llguidance")
    _check_model(model)
    if joined_world_size() is None:
        bind_socket(options).close()
    elif os.environ["RANK"] == "0":  # only its machine listens, so only that needs the key
        resolve_address(options)
    announce(first_line(f"starting a server for {_describe(model)}"))
    launch(partial(_serve_on_rank, model, options), model.ranks, graceful=True)


def _check_model(model: ModelOptions) -> None:
    check_features({**model.features, "inference": True})
    check_model_path(model.model)
    check_model_path(model.adapter)
    check_layout(model, "1f1b")


def _describe(model: ModelOptions) -> str:
    return f"{model.model} on {pluralize(model.ranks, 'rank')}"


def _generate_on_rank(model: ModelOptions, options: GenerateOptions, prompts: list[Prompt]) -> None:
    with _exclusive_stdout() as out:
        with importing():
            from fullpipe.serving.offline import generate
        generate(model, options, prompts, out)


def _serve_on_rank(model: ModelOptions, options: ServeOptions) -> None:
    with importing():
        from fullpipe.serving.server import serve
    serve(model, options)


@contextmanager
def _exclusive_stdout() -> Iterator[BinaryIO]:
    """Yields the real stdout, and redirects all other output to stderr, that of native libraries too."""
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        yield out
    finally:
        sys.stdout.flush()
        os.dup2(out.fileno(), 1)
        with suppress(OSError):  # a failed write has been dealt with
            out.close()
